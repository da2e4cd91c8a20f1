import { formatMs } from '../../core/text.js';
import { TunnelError, type TunnelPool } from '../../index.js';
import { report } from './report.js';

/** One line for each change of a host's state, and for each dial that fails. */
export function logPool(pool: TunnelPool): void {
  /** By host, the reasons that it has been refused for since it was last ready. */
  const refusals = new Map<string, string[]>();
  pool.on('state', ({ host, to, error, retryInMs }) => {
    const wait = retryInMs === undefined ? '' : `, next attempt in ${formatMs(retryInMs)}`;
    const cause = error && error.reason !== 'closed' ? `: ${error.withoutHostName}` : '';
    const known = refusals.get(host) ?? [];
    const isNewRefusal = to === 'backoff' && error?.retryable === false && !known.includes(error.reason);
    if (isNewRefusal) refusals.set(host, [...known, error.reason]);
    if (to === 'ready') refusals.delete(host);
    report[isNewRefusal ? 'alert' : 'info'](`${host}: ${to}${wait}${cause}`);
  });
  pool.on('attempt', ({ host, phasesMs, error }) => {
    // No change of state reports this failure.
    if (error && pool.status().some(({ name, state }) => name === host && state === 'ready')) {
      report.info(`${host}: could not open another connection: ${error.withoutHostName}`);
    }
    const phases = Object.entries(phasesMs).map(([phase, ms]) => `${phase} ${formatMs(ms)}`);
    if (phases.length > 0) report.detail(`${host}: attempt took ${phases.join(', ')}`);
  });
  pool.on('pause', ({ host, error }) =>
    report.info(error ? `${host}: paused: ${error.withoutHostName}` : `${host}: resumed`),
  );
  pool.on('dial', ({ target, host, ms, error }) => {
    if (!error) report.detail(`${host ?? 'pool'}: dialled ${target} in ${formatMs(ms)}`);
    else if (error instanceof TunnelError) report.info(`dial to ${target} failed: ${error.message}`);
    // A signal's reason: nobody wants the socket any more.
    else report.detail(`dial to ${target} was given up: ${error.message}`);
  });
}
