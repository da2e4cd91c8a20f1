// The life of the command: resolve, listen, connect, wait for a signal, drain.
import { once, setMaxListeners } from 'node:events';
import { isatty } from 'node:tty';
import { DEFAULT_DRAIN } from '../core/dialer.js';
import { messageOf } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { createPool, type BoundListener } from '../index.js';
import type { Arguments } from './args/arguments.js';
import { outlastsRefusal, writePidFile } from './autossh-environment.js';
import { awaitFirstAttempts } from './background/first-attempts.js';
import { explainStrayWords, resolveDestinations, type Destination } from './destinations.js';
import type { Running } from './forwards/forward-plan.js';
import { OpenForwards } from './forwards/open-forwards.js';
import { logPool } from './output/pool-log.js';
import { report } from './output/report.js';
import { serveStatus } from './output/status-server.js';
import type { Ask } from './output/terminal.js';
import { ignoreSignal } from './program.js';
import { promptsByReading } from './prompts.js';
import { Reloader } from './reload.js';

/** Under -f, `detach` is called once the start has succeeded. */
export async function run(args: Arguments, ask: Ask | undefined, detach?: () => void): Promise<number> {
  const stop = new AbortController();
  const { signal } = stop;
  setMaxListeners(0, signal);
  const stopped = once(signal, 'abort');
  const onSignal = (name: NodeJS.Signals): void => {
    // A second signal ends the wait. To exit instead would pass each cut connection as one that had ended.
    if (signal.aborted) return void drain(running, 0);
    stop.abort();
    report.info(`${name}: open connections have ${formatMs(args.drainMs ?? DEFAULT_DRAIN.ms)} to end`);
  };
  const onHangUp = (name: NodeJS.Signals): void => {
    // On its way out, Node aborts if it cannot restore a terminal that has gone.
    process.once('exit', () => process.removeAllListeners(name).kill(process.pid, name));
    if (!signal.aborted) onSignal(name);
  };
  const onReload = (name: NodeJS.Signals): void => {
    if (signal.aborted) {
      ignoreSignal(name);
      return;
    }
    report.info(`${name}: reading the configuration and the keys again`);
    reloader.request();
  };
  process.on('SIGTERM', onSignal).on('SIGINT', onSignal);
  // Node undoes nohup, which shows only in that it takes stderr off the terminal.
  process.on('SIGHUP', isatty(2) ? onHangUp : onReload);

  // The pool starts empty, so that a busy port is found before anything logs in.
  const pool = createPool({ hosts: [], tunnels: args.tunnels });
  const running: Running = { args, pool, signal, listeners: new Set() };
  pool.setMaxListeners(0);
  const forwards = new OpenForwards(running);
  const reloader = new Reloader(running);
  let status: BoundListener | undefined;
  let losses: string[];
  try {
    const prompts = promptsByReading(ask, signal, args.background);
    const read = (): Promise<Destination[]> => resolveDestinations(args, prompts(), signal);
    const destinations = await read();
    const plan = forwards.plan(destinations);
    if (plan.length === 0) report.warn('nothing is forwarded. Add -L, -R, -D or --http-connect');
    for (const forward of plan) await forwards.add(forward);
    const { remote } = forwards;
    if (args.status) status = await serveStatus(running, forwards, args.status, destinations);
    connect(running, destinations);
    let mayGiveUp = !outlastsRefusal();
    const granted = Promise.all(remote.map((each) => each.open(() => mayGiveUp)));
    // Rejects if the command should give up, which may be after something else has thrown.
    const ended = Promise.race([stopped, granted.then(() => stopped)]);
    ended.catch(() => undefined);
    if (detach) await Promise.race([ended, awaitFirstAttempts(pool, remote)]);
    signal.throwIfAborted();
    // Only now, so that a second copy which fails to start leaves the first one's file alone.
    writePidFile();
    detach?.();
    // In the background nobody would hear of an exit, and nothing would start the command again.
    if (detach) mayGiveUp = false;
    reloader.start({ destinations, forwards, read });
    await ended;
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    const drainMs = signal.aborted ? args.drainMs : 0;
    stop.abort();
    losses = await drain(running, drainMs);
    for (const loss of losses) report.alert(loss);
    // It outlives the drain, to say that this is under way.
    await status?.close();
  }
  return losses.length > 0 ? 1 : 0;
}

function connect({ pool, signal }: Running, destinations: Destination[]): void {
  signal.throwIfAborted();
  logPool(pool);
  explainStrayWords(pool, destinations);
  pool.update(destinations.map(({ host }) => host));
  for (const { state, lastError } of pool.status()) {
    if (state === 'closed' && lastError) throw lastError;
  }
  for (const { name } of destinations) report.info(`${name}: connecting`);
}

/**
 * Without a `drainMs`, what clients have written is passed on for as long as the hosts keep taking it. Gives a message
 * for each loss.
 */
async function drain({ pool, listeners }: Running, drainMs?: number): Promise<string[]> {
  const startedAt = performance.now();
  // Listeners first: a client that was just accepted still needs the pool to dial.
  const closed = await Promise.allSettled([...listeners].map((listener) => listener.close({ drainMs })));
  const leftMs = drainMs && Math.max(0, Math.round(drainMs - (performance.now() - startedAt)));
  closed.push(...(await Promise.allSettled([pool.close({ drainMs: leftMs })])));
  return closed.flatMap((each) => (each.status === 'rejected' ? messageOf(each.reason) : []));
}
