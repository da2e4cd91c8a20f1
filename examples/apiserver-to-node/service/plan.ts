import { isIP, SocketAddress } from 'node:net';
import type { HostStatus } from 'tunnelpool';
import type { Nodes } from './node-watch.js';

/** What a set of nodes means for the pool. Each map but `owners` is keyed by the node's name. */
export interface Plan {
  sshAddresses: Map<string, string>;
  /** Why a node gets no tunnel. */
  unusable: Map<string, string>;
  /** The node that each address belongs to. The apiserver may dial another than SSH goes to. */
  owners: Map<string, string>;
}

export function planFor(nodes: Nodes, addressTypes: readonly string[]): Plan {
  const plan: Plan = { sshAddresses: new Map(), unusable: new Map(), owners: new Map() };
  for (const [name, addresses] of nodes) {
    const usable = addresses.filter(({ type, address }) => isUsable(type, address));
    const [best] = addressTypes.flatMap((wanted) => usable.filter(({ type }) => type === wanted));
    if (!best) {
      plan.unusable.set(name, `no usable ${addressTypes.join(' or ')} in ${JSON.stringify(addresses)}`);
      continue;
    }
    plan.sshAddresses.set(name, best.address);
    for (const { address } of usable) plan.owners.set(canonical(address), name);
  }
  // A node can list any address. Only the one that SSH goes to is proved, by its host key.
  for (const [name, address] of plan.sshAddresses) plan.owners.set(canonical(address), name);
  return plan;
}

/** Each node takes these to mean itself, so no node can stand in for another. */
const HOST_LOCAL = /^((.+\.)?localhost\.?|(::ffff:)?(127(\.\d+)+|0\.0\.0\.0)|::1?)$/;

/** The target's own node first, then the least busy. The pool takes the first of them that is ready. */
export function rank(
  target: string,
  hosts: readonly HostStatus[],
  { owners }: Plan,
  cannotForward: (node: string) => boolean,
): string[] {
  const owner = owners.get(canonical(target));
  if (owner === undefined && HOST_LOCAL.test(canonical(target))) return [];
  const cost = ({ name, sockets }: HostStatus): number => (name === owner ? -1 : sockets);
  // These keep their order: an sshd that forbids the probe's port may well allow the kubelet's.
  const doubt = ({ name }: HostStatus): number => Number(cannotForward(name));
  return hosts.toSorted((a, b) => doubt(a) - doubt(b) || cost(a) - cost(b)).map(({ name }) => name);
}

/** The apiserver stores any text as an address. */
function isUsable(type: string, address: string): boolean {
  if (!type.endsWith('IP')) return /^[a-z0-9][a-z0-9.-]{0,252}$/i.test(address);
  // A zone names an interface of the node, not of this machine.
  if (address.includes('%')) return false;
  return isIP(address) !== 0 && !['0.0.0.0', '::'].includes(canonical(address));
}

function canonical(host: string): string {
  return isIP(host) === 6 ? new SocketAddress({ address: host, family: 'ipv6' }).address : host.toLowerCase();
}
