import { formatMs } from '../../core/text.js';
import { TunnelError, type TunnelPool } from '../../index.js';
import { report } from './report.js';

/** One line for each change of a host's state, for each tunnel that is lost, and for each dial that fails. */
export function logPool(pool: TunnelPool): void {
  /** By host, the reasons that it has been refused for since it was last ready. */
  const refusals = new Map<string, string[]>();
  pool.on('state', (event) => {
    const { host, to, error, retryInMs } = event;
    const wait = retryInMs === undefined ? '' : `, next attempt in ${formatMs(retryInMs)}`;
    const cause = error && error.reason !== 'closed' ? `: ${error.withoutHostName}` : '';
    const known = refusals.get(host) ?? [];
    const isNewRefusal = to === 'backoff' && error?.retryable === false && !known.includes(error.reason);
    if (isNewRefusal) refusals.set(host, [...known, error.reason]);
    if (to === 'ready') refusals.delete(host);
    report[isNewRefusal ? 'alert' : 'info'](`${host}: ${to}${wait}${cause}`, { event: 'state', ...event });
  });
  pool.on('attempt', ({ host, phasesMs, error }) => {
    // No change of state reports this failure.
    if (error && pool.status().some(({ name, state }) => name === host && state === 'ready')) {
      report.info(`${host}: could not open another connection: ${error.withoutHostName}`, {
        event: 'attempt',
        host,
        error,
      });
    }
    const phases = Object.entries(phasesMs).map(([phase, ms]) => `${phase} ${formatMs(ms)}`);
    if (phases.length > 0)
      report.detail(`${host}: attempt took ${phases.join(', ')}`, { event: 'attempt', host, phasesMs });
  });
  pool.on('tunnel', (event) => {
    const { host, open, error, sockets } = event;
    const cut = sockets === 0 ? '' : `, and cut ${sockets} ${sockets === 1 ? 'connection' : 'connections'}`;
    const cause = error ? `: ${error.withoutHostName}` : '';
    const line = `${host}: a tunnel ${open ? 'opened' : 'closed'}${cut}${cause}`;
    report[error || sockets > 0 ? 'info' : 'detail'](line, { event: 'tunnel', ...event });
  });
  pool.on('pause', (event) => {
    const what = event.error ? `paused: ${event.error.withoutHostName}` : 'resumed';
    report.info(`${event.host}: ${what}`, { event: 'pause', ...event });
  });
  pool.on('dial', (event) => {
    const { target, host, ms, error } = event;
    const fields = { event: 'dial', ...event };
    if (!error) report.detail(`${host ?? 'pool'}: dialled ${target} in ${formatMs(ms)}`, fields);
    else if (error instanceof TunnelError) report.info(`dial to ${target} failed: ${error.message}`, fields);
    // A signal's reason: nobody wants the socket any more.
    else report.detail(`dial to ${target} was given up: ${error.message}`, fields);
  });
}
