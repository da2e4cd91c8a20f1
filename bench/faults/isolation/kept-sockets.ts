// A NAT forgets a tunnel whose sockets are in use.
import type { Relay } from '../../../test/fixtures/relay.js';
import { startHttp } from '../../../test/fixtures/targets.js';
import { now, sleep } from '../../rig/time.js';
import { describe, observe } from '../outcome.js';
import type { Timed } from './load.js';
import type { Stage } from './stage.js';
import { allServed } from './trial.js';
import type { Trial } from './trial.js';

const KEPT_SOCKETS = 4;
const BATCH_MS = 40;
/** What "at once" means. */
const AT_ONCE_MS = 50;

interface WarmAgent {
  relay: Relay;
  /** Starts as many requests as there are kept sockets, this many times. */
  requests: (batches: number) => Promise<Timed[]>;
}

async function warmAgent(stage: Stage): Promise<WarmAgent> {
  const [relay, web] = [await stage.relay(), await stage.own(startHttp())];
  // Only the fault may end a kept socket.
  Object.assign(web.server, { keepAliveTimeout: 0 });
  await stage.open(stage.route(relay, { targetPort: web.port }));
  const requests = (batches: number, cutoffMs = stage.setting.cutoffMs): Promise<Timed[]> =>
    stage.worker.call('httpRequests', web.port, { batches, size: KEPT_SOCKETS, everyMs: BATCH_MS, cutoffMs });
  await requests(1, 30_000);
  const kept = await stage.worker.call('socketsInAgent');
  if (kept !== KEPT_SOCKETS) throw new Error(`the agent kept ${kept} sockets before the fault`);
  return { relay, requests };
}

export const quietAgent: Trial = {
  title: `a keep-alive agent with ${KEPT_SOCKETS} sockets, quiet for 1.5 s, then its tunnel is forgotten`,
  target: 'no request fails; the slowest under 1.5 s',
  async run(stage) {
    const { relay, requests } = await warmAgent(stage);
    await sleep(1500);
    relay.forget();
    stage.onlyWaitsAfter(stage.scaled(1500));
    return allServed(await requests(1), 1500);
  },
};

export const busyAgent: Trial = {
  title: `the same under ${(KEPT_SOCKETS * 1000) / BATCH_MS} requests a second, counted from 1 s after the fault`,
  target: `each that starts 1 s or more after the fault is served in under ${AT_ONCE_MS} ms`,
  async run(stage) {
    const { relay, requests } = await warmAgent(stage);
    const [beforeMs, afterMs] = [stage.scaled(500), 1000 + stage.scaled(2000)];
    // The next cell starts a process, which must not delay the last requests.
    stage.onlyWaitsAfter(beforeMs + afterMs + 4 * AT_ONCE_MS);
    const [all, faultAt] = await Promise.all([
      requests((beforeMs + afterMs) / BATCH_MS),
      sleep(beforeMs).then(() => {
        relay.forget();
        return now();
      }),
    ]);
    const isLater = ({ dueAt }: Timed): boolean => dueAt >= faultAt + 1000;
    const result = allServed(all.filter(isLater), AT_ONCE_MS);
    const lost = all.filter((request) => !isLater(request) && request.kind !== 'ok').length;
    return { ...result, text: `${result.text}; ${lost} earlier not served` };
  },
};

function queryTrial(title: string, limitMs: number, impatient: boolean): Trial {
  return {
    title,
    target: `an error within ${limitMs / 1000} s`,
    async run(stage) {
      const relay = await stage.relay();
      await stage.open(stage.route(relay, { impatient }));
      await stage.worker.call('keepSocket');
      await sleep(200);
      relay.forget();
      stage.onlyWaitsAfter(stage.scaled(1000));
      const outcome = await observe(stage.worker.call('query'), stage.setting.cutoffMs);
      return { ...outcome, text: describe(outcome), met: outcome.kind === 'error' && outcome.ms <= limitMs };
    },
  };
}

export const query: Trial = queryTrial('a query on an open socket of a forgotten tunnel', 12_000, false);
export const impatientQuery: Trial = queryTrial('the same with `replacedMs: 500`', 2500, true);
