// When carriers are opened. The backoff is out of reach here, so that each login has another cause.
import { once } from 'node:events';
import t from 'tap';
import { startKeeperHost } from '../fixtures/keepers.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const sshd = await own(t, startKeeperHost());
const echo = await own(t, startEcho());
const PATIENT = { backoff: { initialMs: NEVER_MS, maxMs: NEVER_MS }, deadlines: { versionMs: NEVER_MS } };
t.jobs = 3;

for (const outage of ['reset', 'hold']) {
  t.test(
    `an outage that ends before forMs cuts nothing, though a carrier met a ${outage} in it`,
    async (t) => {
      const relay = await own(t, startRelay(sshd));
      const pool = poolOf(t, sshd, { hosts: [relay.address], resume: { forMs: 8000 }, ...PATIENT });
      const socket = await pool.dial(echo.address);
      const next = once(relay, 'connection');
      relay.once('connection', (connection) => connection[outage]());
      relay.reset();
      await next;
      t.same([await roundTrip(socket), relay.connections.length], ['hello', 3]);
    },
  );
}

t.test('tunnels that keep losing their carriers in turn obey the backoff', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address], resume: true, tunnels: { min: 2 }, ...PATIENT });
  await until(() => pool.status()[0].tunnels === 2);
  pool.on('pause', ({ paused }) => paused || relay.connections.at(-1).reset());
  relay.reset();
  await until(() => pool.status()[0].resumes >= 2 && pool.status()[0].paused === 2);
  await fails(t, pool.dial(echo.address, { timeoutMs: 1000 }), { reason: 'no-host' });
  t.equal(relay.connections.length, 4);
});
