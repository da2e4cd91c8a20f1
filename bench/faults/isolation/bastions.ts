// A gateway under steady load loses one of its two bastions, by plan or by accident.
import type { Relay } from '../../../test/fixtures/relay.js';
import { startHttp } from '../../../test/fixtures/targets.js';
import { sleep } from '../../rig/time.js';
import { DRAIN_MS } from './fleet.js';
import type { Stage } from './stage.js';
import { allServed } from './trial.js';
import type { Trial } from './trial.js';

/** With these, twenty requests are under way at any time. */
const ANSWER_MS = 100;
const EVERY_MS = 5;
const LIMIT_MS = 2000;

function underLoad(fate: string, method: string, cause: (stage: Stage, relay: Relay) => unknown): Trial {
  return {
    title: `one bastion of two ${fate}, under ${1000 / EVERY_MS} ${method}s a second`,
    target: `no request fails; the slowest under ${LIMIT_MS / 1000} s`,
    async run(stage) {
      const relay = await stage.relay();
      const web = await stage.own(
        startHttp((_, response) => void setTimeout(() => response.end('done'), ANSWER_MS)),
      );
      const toWeb = { targetPort: web.port };
      await stage.open(stage.route(relay, toWeb), stage.route(await stage.relay(), toWeb));
      const [beforeMs, afterMs] = [stage.scaled(1000), stage.scaled(DRAIN_MS + 1000)];
      const { cutoffMs } = stage.setting;
      const schedule = { batches: (beforeMs + afterMs) / EVERY_MS, size: 1, everyMs: EVERY_MS, cutoffMs };
      stage.onlyWaitsAfter(beforeMs + afterMs + 2 * ANSWER_MS);
      const [requests] = await Promise.all([
        stage.worker.call('gatewayRequests', web.port, method, schedule),
        sleep(beforeMs).then(() => cause(stage, relay)),
      ]);
      return allServed(requests, LIMIT_MS);
    },
  };
}

export const removedBastion: Trial = underLoad('is removed', 'POST', ({ worker }) =>
  worker.call('removeFirst'),
);
export const rotatedBastion: Trial = underLoad('gets a new login', 'POST', ({ worker }) =>
  worker.call('rotateFirst'),
);
export const resetBastion: Trial = underLoad('is reset', 'GET', (_, relay) => relay.reset());
export const deadBastion: Trial = underLoad('dies', 'GET', (_, relay) => relay.blackHole());
