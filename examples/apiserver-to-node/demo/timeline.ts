import type { TunnelPool } from 'tunnelpool';

let startedAt: number | undefined;

export function print(node: string, text: string): void {
  startedAt ??= performance.now();
  console.log(`${((performance.now() - startedAt) / 1000).toFixed(2).padStart(6)} s  ${node}  ${text}`);
}

/** Prints each tunnel that comes up or fails. A failure that repeats is printed once. */
export function printEvents(pool: TunnelPool): void {
  const lastFailure = new Map<string, string>();
  pool.on('state', ({ host, to, error, retryInMs }) => {
    if (to === 'ready') {
      lastFailure.delete(host);
      print(host, 'tunnel ready');
    } else if (error && error.reason !== 'closed' && lastFailure.get(host) !== error.message) {
      lastFailure.set(host, error.message);
      const retry = retryInMs === undefined ? '' : `, retry in ${Math.round(retryInMs)} ms`;
      print(host, `${error.reason}${retry}: ${error.message}`);
    }
  });
}
