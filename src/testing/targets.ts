// Where a dial through the test host may lead.
import dns from 'node:dns/promises';
import { canonicalHost, type Endpoint, formatAddress, parseAddress } from '../core/address.js';
import { wrongValue } from '../core/check.js';
import { isHostLocal } from '../core/ip-address.js';

/** Gives the addresses to try for what a client asks for, none if that is out of reach. It rejects a malformed one. */
export type Targets = (asked: Endpoint) => Promise<Endpoint[]>;

function keyOf(name: string, address: unknown): string {
  const endpoint = parseAddress(name, address);
  return formatAddress('path' in endpoint ? endpoint : { ...endpoint, host: canonicalHost(endpoint.host) });
}

/** It gives IP addresses, so that what is judged here is what is connected to. */
async function onLoopback(asked: Endpoint): Promise<Endpoint[]> {
  const endpoint = parseAddress('the target', asked);
  if ('path' in endpoint) return [];
  const found = await dns.lookup(endpoint.host, { all: true });
  return found.map(({ address }) => ({ host: address, port: endpoint.port })).filter(isHostLocal);
}

export function parseTargets(value: unknown): Targets {
  if (value === undefined) return onLoopback;
  // An array or a Map would pass for an object with no targets.
  if (typeof value !== 'object' || value === null || Symbol.iterator in value) {
    throw wrongValue('targets', 'a plain object, such as { "db:5432": "127.0.0.1:49152" }', value);
  }
  const table = new Map<string, Endpoint[]>();
  for (const [asked, real] of Object.entries(value)) {
    const key = keyOf('targets', asked);
    table.set(key, [parseAddress(`targets["${key}"]`, real)]);
  }
  return (asked) => Promise.resolve().then(() => table.get(keyOf('the target', asked)) ?? []);
}
