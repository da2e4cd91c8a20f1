// Which addresses belong to the public internet, by IANA's special-purpose registries, and which to one machine.
import { BlockList, isIP, isIPv4 } from 'node:net';
import { canonicalHost, type Endpoint } from './address.js';

type Subnet = readonly [network: string, prefix: number];

const SPECIAL_IPV4: Subnet[] = [
  ['0.0.0.0', 8], // "this network"; a connection to 0.0.0.0 reaches this machine
  ['10.0.0.0', 8], // private
  ['100.64.0.0', 10], // carrier-grade NAT
  ['127.0.0.0', 8], // loopback
  ['168.63.129.16', 32], // not in the registries: on Azure, a machine's own platform services
  ['169.254.0.0', 16], // link-local, where clouds serve their metadata
  ['172.16.0.0', 12], // private
  ['192.0.0.0', 24], // protocol assignments
  ['192.0.2.0', 24], // documentation
  ['192.88.99.0', 24], // 6to4 relays
  ['192.168.0.0', 16], // private
  ['198.18.0.0', 15], // benchmarking
  ['198.51.100.0', 24], // documentation
  ['203.0.113.0', 24], // documentation
  ['224.0.0.0', 4], // multicast
  ['240.0.0.0', 4], // reserved, and broadcast
];

/** A gateway passes these on to the IPv4 address in their last 32 bits. */
const NAT64 = '64:ff9b::';

function listOf(family: 'ipv4' | 'ipv6', subnets: Subnet[]): BlockList {
  const list = new BlockList();
  for (const [network, prefix] of subnets) list.addSubnet(network, prefix, family);
  return list;
}

const NOT_PUBLIC_IPV4 = listOf('ipv4', SPECIAL_IPV4);

/** Loopback, link-local, unique local, multicast and IPv4-compatible addresses all lie outside these. */
const GLOBAL_IPV6 = listOf('ipv6', [
  ['2000::', 3],
  [NAT64, 96],
]);

const NOT_PUBLIC_IPV6 = listOf('ipv6', [
  ['2001::', 23], // protocol assignments, with Teredo
  ['2001:db8::', 32], // documentation
  ['2002::', 16], // 6to4
  ['3fff::', 20], // documentation
  ...SPECIAL_IPV4.map(([network, prefix]): Subnet => [NAT64 + network, 96 + prefix]),
]);

/** One spelling for each IP address: IPv6 is short, in lower case and without a zone, and a mapped address is IPv4. */
export function canonicalAddress(address: string): string {
  return canonicalHost(address.replace(/%.*/, '')).replace(/^::ffff:(?=\d+\.)/, '');
}

/**
 * Whether this is an IP address of the public internet. A name is not, nor is any other text that `net.isIP` refuses.
 * It fits `allowAddress`.
 */
export function isPublicAddress(address: string): boolean {
  if (typeof address !== 'string' || isIP(address) === 0) return false;
  const canonical = canonicalAddress(address);
  if (isIPv4(canonical)) return !NOT_PUBLIC_IPV4.check(canonical, 'ipv4');
  return GLOBAL_IPV6.check(canonical, 'ipv6') && !NOT_PUBLIC_IPV6.check(canonical, 'ipv6');
}

/** A system's resolver reads "127.1" and "0x7f000001" as IPv4 addresses, and so does URL. Other text stays as it is. */
export function withDottedIPv4(host: string): string {
  const isNumeric = /^\d[\da-fx.]*$/.test(host) && !isIPv4(host) && URL.canParse(`http://${host}`);
  return isNumeric ? new URL(`http://${host}`).hostname : host;
}

const LOOPBACK_NAME =
  /^(?:(?:.+\.)?localhost|localhost[46]?(?:\.localdomain[46]?)?|ip6-(?:localhost|loopback))$/;

/**
 * Whether each machine takes this target to mean itself: a unix socket, `localhost`, a loopback address, or the
 * unspecified address, to which a connection also stays on the machine.
 */
export function isHostLocal(target: Endpoint): boolean {
  if ('path' in target) return true;
  const host = canonicalAddress(target.host);
  if (host.includes(':')) return host === '::1' || host === '::';
  const name = withDottedIPv4(host);
  return isIPv4(name) ? name.startsWith('127.') || name === '0.0.0.0' : LOOPBACK_NAME.test(name);
}
