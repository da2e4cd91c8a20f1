// The life of the command: resolve, listen, connect, wait for a signal, drain.
import { once, setMaxListeners } from 'node:events';
import { isatty } from 'node:tty';
import type { Endpoint } from '../core/address.js';
import { messageOf } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { createPool, type BoundListener, type TunnelPool } from '../index.js';
import type { Arguments } from './args/arguments.js';
import { outlastsRefusal, writePidFile } from './autossh-environment.js';
import { awaitFirstAttempts } from './background/first-attempts.js';
import { openListener } from './forwards/bind.js';
import { explainStrayWords, resolveDestinations, type Destination } from './destinations.js';
import { planForwards } from './forwards/forward-plan.js';
import { openLocalForward } from './forwards/local-forward.js';
import { logPool } from './output/pool-log.js';
import { RemoteForward } from './forwards/remote-forward.js';
import { report } from './output/report.js';
import { serveStatus, statusHandler } from './output/status-server.js';
import type { Ask } from './output/terminal.js';
import { ignoreSignal } from './program.js';

const DRAIN_MS = 5000;
/** For the last bytes of sockets that ended just as the drain did. */
const FLUSH_MS = 250;

interface Running {
  pool: TunnelPool;
  forwards: Set<BoundListener>;
  /** These outlive the drain, to say that it is under way. */
  statusServers: Set<BoundListener>;
}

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
    report.info(`${name}: open connections have ${formatMs(DRAIN_MS)} to end`);
  };
  const onHangUp = (name: NodeJS.Signals): void => {
    // On its way out, Node aborts if it cannot restore a terminal that has gone.
    process.once('exit', () => process.removeAllListeners(name).kill(process.pid, name));
    if (!signal.aborted) onSignal(name);
  };
  process.on('SIGTERM', onSignal).on('SIGINT', onSignal);
  // Node undoes nohup, which shows only in that it takes stderr off the terminal.
  process.on('SIGHUP', isatty(2) ? onHangUp : ignoreSignal);

  // The pool starts empty, so that a busy port is found before anything logs in.
  const running: Running = {
    pool: createPool({ hosts: [], tunnels: args.tunnels }),
    forwards: new Set(),
    statusServers: new Set(),
  };
  try {
    const remote = await start(args, await resolveDestinations(args, ask, signal), running, signal);
    // In the background nobody would hear of an exit, and nothing would start the command again.
    let hasDetached = false;
    const mayGiveUp = (): boolean => !hasDetached && !outlastsRefusal();
    // Rejects if the command should give up, which may be after something else has thrown.
    const ended = Promise.race([
      stopped,
      Promise.all(remote.map((each) => each.open(signal, mayGiveUp))).then(() => stopped),
    ]);
    ended.catch(() => undefined);
    if (detach) await Promise.race([ended, awaitFirstAttempts(running.pool, remote)]);
    signal.throwIfAborted();
    // Only now, so that a second copy which fails to start leaves the first one's file alone.
    writePidFile();
    detach?.();
    hasDetached = detach !== undefined;
    await ended;
  } catch (error) {
    if (!signal.aborted) throw error;
  } finally {
    const drainMs = signal.aborted ? DRAIN_MS : 0;
    stop.abort();
    await drain(running, drainMs);
  }
  return 0;
}

async function start(
  args: Arguments,
  destinations: Destination[],
  { pool, forwards, statusServers }: Running,
  signal: AbortSignal,
): Promise<RemoteForward[]> {
  const plan = planForwards(args, destinations);
  if (plan.length === 0) report.warn('nothing is forwarded. Add -L, -R, -D or --http-connect');
  const remote = new Map(
    plan
      .filter(({ side }) => side === 'remote')
      .map((forward) => [new RemoteForward(pool, forward, args.insecureOpenProxy, forwards), forward.label]),
  );
  for (const forward of plan) {
    if (forward.side === 'local') await openLocalForward(pool, forward, args, forwards);
  }

  const [destination] = destinations;
  if (args.status && destination) {
    const handler = await statusHandler(pool, () => {
      if (signal.aborted) return 'shutting down';
      if (!pool.status().some(({ state }) => state === 'ready')) return 'no destination is connected';
      const [, label] = [...remote].find(([forward]) => !forward.isServed) ?? [];
      return label === undefined ? undefined : `no destination listens for ${label}`;
    });
    const listen = (at: Endpoint): Promise<BoundListener> => serveStatus(handler, at);
    const address = await openListener(
      { label: '--status', at: args.status, settings: destination.settings, listen },
      statusServers,
    );
    report.info(`listening on ${address}: status`);
  }

  signal.throwIfAborted();
  logPool(pool);
  explainStrayWords(pool, destinations);
  pool.update(destinations.map(({ host }) => host));
  for (const { state, lastError } of pool.status()) {
    if (state === 'closed' && lastError) throw lastError;
  }
  for (const { name } of destinations) report.info(`${name}: connecting`);
  return [...remote.keys()];
}

async function drain({ pool, forwards, statusServers }: Running, drainMs: number): Promise<void> {
  const endsAt = performance.now() + drainMs;
  // Listeners first: a client that was just accepted still needs the pool to dial.
  await Promise.allSettled([...forwards].map((listener) => listener.close({ drainMs })));
  await pool
    .close({ drainMs: Math.max(FLUSH_MS, endsAt - performance.now()) })
    .catch((error: unknown) => report.alert(messageOf(error)));
  await Promise.allSettled([...statusServers].map((server) => server.close()));
}
