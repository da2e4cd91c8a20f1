import { BlockList, isIP, SocketAddress } from 'node:net';
import type { HostStatus } from 'tunnelpool';
import type { Nodes } from './node-watch.js';

/** What a set of nodes means for the pool. Each map but `owners` is keyed by the node's name. */
export interface Plan {
  sshAddresses: Map<string, string>;
  /** Why a node gets no tunnel. */
  unusable: Map<string, string>;
  /** The node that each address belongs to. The apiserver may dial another than SSH goes to. */
  owners: Map<string, string>;
  /** The nodes' podCIDRs, the narrowest first. */
  podRanges: { node: string; prefix: number; range: BlockList }[];
  /** The nodes that Kubernetes calls Ready. */
  ready: Set<string>;
}

export function planFor(nodes: Nodes, addressTypes: readonly string[]): Plan {
  const plan: Plan = {
    sshAddresses: new Map(),
    unusable: new Map(),
    owners: new Map(),
    podRanges: [],
    ready: new Set(),
  };
  for (const [name, { addresses, podCidrs, isReady }] of nodes) {
    const usable = addresses.filter(({ type, address }) => isUsable(type, address));
    const [best] = addressTypes.flatMap((wanted) => usable.filter(({ type }) => type === wanted));
    if (!best) {
      plan.unusable.set(name, `no usable ${addressTypes.join(' or ')} in ${JSON.stringify(addresses)}`);
      continue;
    }
    plan.sshAddresses.set(name, best.address);
    for (const { address } of usable) plan.owners.set(canonical(address), name);
    plan.podRanges.push(...podCidrs.flatMap((cidr) => podRange(name, cidr)));
    if (isReady) plan.ready.add(name);
  }
  plan.podRanges.sort((a, b) => b.prefix - a.prefix);
  // A node can list any address. Only the one that SSH goes to is proved, by its host key.
  for (const [name, address] of plan.sshAddresses) plan.owners.set(canonical(address), name);
  return plan;
}

/** Each node takes these to mean itself, so no node can stand in for another. */
const HOST_LOCAL = /^((.+\.)?localhost\.?|(::ffff:)?(127(\.\d+)+|0\.0\.0\.0)|::1?)$/;

/** The target's own node first, then the least busy of the Ready ones. The pool takes the first of them that is ready. */
export function rank(
  target: string,
  hosts: readonly HostStatus[],
  { owners, podRanges, ready }: Plan,
  cannotForward: (node: string) => boolean,
): string[] {
  const host = canonical(target);
  if (!owners.has(host) && HOST_LOCAL.test(host)) return [];
  const owner = owners.get(host) ?? nodeOfPod(host, podRanges);
  const standing = ({ name }: HostStatus): number => (name === owner ? 0 : ready.has(name) ? 1 : 2);
  // These keep their order: an sshd that forbids the probe's port may well allow the kubelet's.
  const doubt = ({ name }: HostStatus): number => Number(cannotForward(name));
  return hosts
    .toSorted((a, b) => doubt(a) - doubt(b) || standing(a) - standing(b) || a.sockets - b.sockets)
    .map(({ name }) => name);
}

function nodeOfPod(address: string, podRanges: Plan['podRanges']): string | undefined {
  if (isIP(address) === 0) return undefined;
  const pod = new SocketAddress({ address, family: familyOf(address) });
  return podRanges.find(({ range }) => range.check(pod))?.node;
}

function podRange(node: string, cidr: string): Plan['podRanges'] {
  const [address = '', bits] = cidr.split('/');
  const [prefix, range] = [Number(bits), new BlockList()];
  try {
    range.addSubnet(address, prefix, familyOf(address));
    return [{ node, prefix, range }];
  } catch {
    // The apiserver takes forms that Node does not, such as 010.0.0.0/24. Any node can carry those pods.
    return [];
  }
}

function familyOf(address: string): 'ipv4' | 'ipv6' {
  return isIP(address) === 6 ? 'ipv6' : 'ipv4';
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
