// Pauses a pool's process at each point of a tunnel's life, all at once, each in a process of its own.
import { existsSync } from 'node:fs';
import { join } from 'node:path';
import { tempDir } from '../../test/fixtures/processes.js';
import type { Relay } from '../../test/fixtures/relay.js';
import { nextEvent, until } from '../../test/fixtures/waits.js';
import type { Verdict } from '../report/tables.js';
import { Crash } from '../rig/child.js';
import type { Child } from '../rig/child.js';
import { ignore, LOOPBACK } from '../rig/sockets.js';
import { sleep } from '../rig/time.js';
import type { Scenario, Stage } from './stage.js';
import type { Pause, Setup, Worker } from './worker.js';

/** Longer than the longest default deadline of a key login, which is a dial's 30 s. */
const PAUSE_MS = 35_000;

interface Scene {
  worker: Child<Worker>;
  relay: Relay;
  setup: Setup;
  pause: Pause;
  quick: boolean;
}

/** Brings a tunnel to a point, and gives the caller's work that is in flight there. */
type Point = (scene: Scene) => Promise<{ work: Promise<void>; pausesItself?: boolean }>;

/** Its rejection is read only after the pause. */
function inFlight(work: Promise<void>): { work: Promise<void> } {
  work.catch(ignore);
  return { work };
}

function inLookup(point: 'resolve' | 'connect'): Point {
  return async ({ worker, relay, setup, pause }) => {
    const hosts = [`localhost:${relay.port}`];
    const starting = worker.call('start', { ...setup, hosts, pauseAt: { ...pause, point } });
    return Promise.resolve({ ...inFlight(starting.then(() => worker.call('request'))), pausesItself: true });
  };
}

function inAttempt(phase: 'version' | 'handshake' | 'auth'): Point {
  return async ({ worker, relay, setup }) => {
    relay.link.stallAt = phase;
    const stalled = nextEvent(relay, 'stall');
    await worker.call('start', setup);
    const flight = inFlight(worker.call('request'));
    await stalled;
    // Lets the client read what ended the phase before.
    await sleep(200);
    return flight;
  };
}

async function establish({ worker, setup }: Scene, more: Partial<Setup> = {}): Promise<void> {
  await worker.call('start', { ...setup, ...more });
  await worker.call('request');
  await sleep(200);
}

/** Waits until the client has sent something, and holds back the answer. */
async function unanswered(relay: Relay): Promise<void> {
  const [connection] = relay.connections;
  if (!connection) throw new Error('the pool has not connected');
  const before = connection.up.received;
  connection.down.hold();
  await until(() => connection.up.received > before, 'the client to send', 60_000);
}

const POINTS: Record<string, Point> = {
  resolve: inLookup('resolve'),
  connect: inLookup('connect'),
  version: inAttempt('version'),
  handshake: inAttempt('handshake'),
  auth: inAttempt('auth'),
  async idle(scene) {
    await establish(scene);
    return { work: Promise.resolve() };
  },
  async channel(scene) {
    await establish(scene);
    const sent = unanswered(scene.relay);
    const flight = inFlight(scene.worker.call('request'));
    await sent;
    return flight;
  },
  async stream(scene) {
    await establish(scene);
    await scene.worker.call('startDownload', 2 ** 23, 1000);
    return inFlight(scene.worker.call('finishDownload'));
  },
  async keepalive(scene) {
    await establish(scene, scene.quick ? { keepalive: { intervalMs: 500 } } : {});
    await unanswered(scene.relay);
    return { work: Promise.resolve() };
  },
  async probe(scene) {
    await establish(scene, { probeIntervalMs: 1000 });
    await unanswered(scene.relay);
    return { work: Promise.resolve() };
  },
};

/** Gives what went wrong, if anything did. */
async function harmOf(stage: Stage, worker: Child<Worker>, point: Point, pause: Pause): Promise<string[]> {
  const relay = await stage.host(LOOPBACK);
  const setup = await stage.setup([relay.address]);
  const { work, pausesItself } = await point({ worker, relay, setup, pause, quick: stage.quick });
  if (!pausesItself) worker.call('pause', pause).catch(ignore);
  await until(() => existsSync(pause.markerFile), 'the pause to begin');
  await sleep(100);
  relay.resume();
  await sleep(pause.ms);
  process.kill(worker.pid, 'SIGCONT');

  const harm: string[] = [];
  try {
    await work;
    await sleep(1000);
    await worker.call('request');
  } catch (error) {
    if (error instanceof Crash) throw error;
    harm.push((error as Error).message.replace(/\n.*/s, ''));
  }
  if (relay.connections.length > 1) harm.push('a second tunnel');
  return [...(await worker.call('blame')), ...harm];
}

export const pauses: Scenario = async (stage) => {
  const ms = stage.quick ? 500 : PAUSE_MS;
  const kinds = ['SIGSTOP', 'blocked loop'] as const;
  const points = Object.entries(POINTS);
  // All processes start before any tunnel does, so that their start-up delays none.
  const workers = await Promise.all(kinds.flatMap(() => points.map(() => stage.worker())));
  let turn = 0;
  return Promise.all(
    kinds.map(async (kind): Promise<Verdict> => {
      const harms = await Promise.all(
        points.map(async ([name, point]) => {
          const worker = workers[turn] as Child<Worker>;
          await sleep(turn++ * 100);
          const harm = await harmOf(stage, worker, point, {
            kind,
            ms,
            markerFile: join(tempDir(), 'paused'),
          });
          return harm.length ? [`${name} (${harm.join('; ')})`] : [];
        }),
      );
      const harmed = harms.flat();
      return {
        what: `${kind} for ${ms / 1000} s at each of ${points.length} points: evictions and failed calls`,
        measured: harmed.join(', ') || 'none',
        target: 'none',
        met: harmed.length === 0,
      };
    }),
  );
};
