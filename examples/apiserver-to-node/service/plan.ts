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
    for (const { address } of usable) plan.owners.set(canonical(address), name);
    const [best] = addressTypes.flatMap((wanted) => usable.filter(({ type }) => type === wanted));
    if (best) plan.sshAddresses.set(name, best.address);
    else plan.unusable.set(name, `no usable ${addressTypes.join(' or ')} in ${JSON.stringify(addresses)}`);
  }
  return plan;
}

/** The target's own node first, then the least busy. The pool takes the first of them that is ready. */
export function rank(
  target: string,
  hosts: readonly HostStatus[],
  { owners }: Plan,
  cannotForward: (node: string) => boolean,
): string[] {
  const owner = owners.get(canonical(target));
  const cost = ({ name, sockets }: HostStatus): number => {
    if (cannotForward(name)) return Number.MAX_SAFE_INTEGER;
    return name === owner ? -1 : sockets;
  };
  return hosts.toSorted((a, b) => cost(a) - cost(b)).map(({ name }) => name);
}

/** The apiserver stores any text as an address. */
function isUsable(type: string, address: string): boolean {
  if (!type.endsWith('IP')) return /^[a-z0-9][a-z0-9.-]{0,252}$/i.test(address);
  return isIP(address) !== 0 && !['0.0.0.0', '::'].includes(canonical(address));
}

function canonical(host: string): string {
  return isIP(host) === 6 ? new SocketAddress({ address: host, family: 'ipv6' }).address : host.toLowerCase();
}
