import type { Resolver } from 'node:dns/promises';
import { isIP, type LookupFunction } from 'node:net';

/**
 * Node's own `dns.lookup` runs on a few shared threads and cannot be cancelled, so names that hang would delay
 * every tenant. A `Resolver` needs no thread. This always gives all addresses, as tunnelpool asks.
 */
export function lookupWith(resolver: Resolver): LookupFunction {
  return (hostname, _options, callback) => {
    void Promise.allSettled([resolver.resolve4(hostname), resolver.resolve6(hostname)]).then((answers) => {
      const found = answers.flatMap((answer) => (answer.status === 'fulfilled' ? answer.value : []));
      const addresses = found.map((address) => ({ address, family: isIP(address) }));
      const failure = answers.find((answer) => answer.status === 'rejected');
      callback(found.length === 0 && failure ? (failure.reason as Error) : null, addresses);
    });
  };
}
