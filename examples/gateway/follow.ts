import dns from 'node:dns';
import { setTimeout } from 'node:timers/promises';
import type { HostOptions, TunnelPool } from 'tunnelpool';

/**
 * Keeps a host in the pool for each address of `entry.host`, until `signal` aborts. It replaces all other hosts, so start
 * the pool with `hosts: []`. Abort the signal before you close the pool.
 *
 * List each machine's host key under the DNS name, or use host certificates.
 */
export async function follow(
  pool: TunnelPool,
  entry: HostOptions,
  signal: AbortSignal,
  everyMs = 30_000,
): Promise<void> {
  const hostAt = (address: string): HostOptions => ({
    ...entry,
    name: address,
    lookup: (_name, options, done) => dns.lookup(address, options, done),
  });
  for (;;) {
    // While DNS fails, the pool keeps the hosts that it has.
    const found = await dns.promises.lookup(entry.host, { all: true }).catch(console.error);
    if (signal.aborted) return;
    if (found) pool.update([...new Set(found.map(({ address }) => address))].map(hostAt));
    if (await setTimeout(everyMs, false, { signal }).catch(() => true)) return;
  }
}
