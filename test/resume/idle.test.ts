// The host runs in this process, so the clock can stand still whenever a ping is on its way.
import { setImmediate as nextTurn } from 'node:timers/promises';
import FakeTimers from '@sinonjs/fake-timers';
import t from 'tap';
import { startTestHost } from 'tunnelpool/testing';
import { Pool } from '../../dist/pool/pool.js';
import { openTunnel } from '../../dist/ssh/attempt/attempt.js';
import { own } from '../fixtures/scene.js';

const [INTERVAL_MS, INTERVALS, STEP_MS] = [15_000, 4, 50];

t.test('the keepalives that a carrier carries do not set off pings of its own', async (t) => {
  const { host } = await own(t, startTestHost());
  const toFake = ['setTimeout', 'clearTimeout', 'setInterval', 'clearInterval', 'performance'];
  const clock = FakeTimers.install({ toFake });
  let [carrierPings, inFlight] = [0, 0];
  const openCounted = async (settings, options) => {
    const tunnel = await openTunnel(settings, options);
    const sendPing = tunnel.liveness.sendPing.bind(tunnel.liveness);
    tunnel.liveness.sendPing = (replied, idle) => {
      if (!tunnel.underlay) carrierPings++;
      inFlight++;
      sendPing((rttMs) => (inFlight--, replied?.(rttMs)), idle);
    };
    return tunnel;
  };
  const pool = new Pool({ hosts: [host], resume: true, keepalive: { intervalMs: INTERVAL_MS } }, openCounted);
  try {
    await pool.ready();
    for (let ms = 0; ms < INTERVALS * INTERVAL_MS; ms += STEP_MS) {
      clock.tick(STEP_MS);
      do await nextTurn();
      while (inFlight > 0);
    }
    t.has(pool.status(), [{ state: 'ready', resumes: 0 }]);
    t.ok(carrierPings > 0 && carrierPings <= 4 * INTERVALS, `${carrierPings} pings`);
  } finally {
    await pool.close({ drainMs: 0 });
    clock.uninstall();
  }
});
