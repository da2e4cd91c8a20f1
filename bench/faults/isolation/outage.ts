// sshd returns after so long that a client's backoff has grown to its limit.
import { once } from 'node:events';
import type { RelayConnection } from '../../../test/fixtures/relay.js';
import { ignore } from '../../rig/sockets.js';
import { sleep } from '../../rig/time.js';
import { describe, observe } from '../outcome.js';
import type { Trial } from './trial.js';

const OUTAGE_MS = 60_000;
/** sshd stays down no longer than this for a client that makes no attempt. */
const NEXT_ATTEMPT_MS = 30_000;
const LIMIT_MS = 8000;

export const longOutage: Trial = {
  title: 'sshd returns after a minute, while a dial waits',
  target: `served within ${LIMIT_MS / 1000} s`,
  async run(stage) {
    const sshd = await stage.sshd();
    const relay = await stage.relay(sshd);
    await stage.open(stage.route(relay));
    await stage.worker.call('requestUntilServed');
    await sshd.stop();
    stage.onlyWaitsAfter(0);
    await sleep(stage.scaled(OUTAGE_MS));

    // sshd returns just after a failed attempt, so that the client's whole wait counts, and luck does not.
    const failedAttempt = once(relay, 'connection').then(
      ([first]) => (first as RelayConnection).clientClosed,
    );
    const serving = stage.worker.call('requestUntilServed');
    await Promise.race([failedAttempt, serving.catch(ignore), sleep(stage.scaled(NEXT_ATTEMPT_MS))]);
    const [outcome] = await Promise.all([
      observe(serving, stage.setting.cutoffMs, 'never served'),
      sshd.start(),
    ]);
    const met = outcome.kind === 'ok' && outcome.ms <= LIMIT_MS && (await serving).failures === 0;
    return { ...outcome, text: outcome.kind === 'crashed' ? `**${outcome.text}**` : describe(outcome), met };
  },
};
