// A server that ignores every global request, as some devices do. sshd cannot be made to.
import t from 'tap';
import { connect, createPool } from 'tunnelpool';
import { cut, fails, NEVER_MS, own } from '../fixtures/scene.js';
import { startScriptedHost } from '../fixtures/scripted-host.js';
import { digestOf, roundTrip, seededDigest, seededStream } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const GLOBAL_REQUEST = 80;
const device = await own(t, startScriptedHost({ ignores: [GLOBAL_REQUEST] }));
/** The device echoes, and connects to nothing. */
const TARGET = '127.0.0.1:7';

for (const keepalive of [false, { intervalMs: 50, timeoutMs: 200 }]) {
  t.test(
    `with keepalive ${JSON.stringify(keepalive)}, a pool keeps its sockets, and reconnects`,
    async (t) => {
      const options = { ...device.options, keepalive, hedgeMs: NEVER_MS };
      const pool = createPool({ ...options, hosts: [device.address] });
      t.teardown(() => cut(pool));
      const idle = await pool.dial(TARGET);
      const busy = await pool.dial(TARGET);
      t.strictSame(await digestOf(seededStream(3_000_000).pipe(busy)), seededDigest(3_000_000));
      await new Promise((resolve) => setTimeout(resolve, 600));
      t.equal(await roundTrip(idle), 'hello');
      await within(pool.reconnect(device.address), 'the reconnect');
      t.equal(await roundTrip(await pool.dial(TARGET)), 'hello');
      await within(pool.close(), 'the close');
    },
  );
}

t.test('a ping that you ask for is still sent, and fails', async (t) => {
  const tunnel = await connect(device.address, { ...device.options, keepalive: { timeoutMs: 200 } });
  t.teardown(() => cut(tunnel));
  await roundTrip(await tunnel.dial(TARGET));
  await fails(t, tunnel.ping(), { reason: 'timeout', phase: 'keepalive' });
});

t.test('resume needs keepalive', async (t) => {
  const pool = createPool({ ...device.options, hosts: [device.address], keepalive: false, resume: true });
  t.teardown(() => cut(pool));
  t.match(pool.status()[0].lastError, { reason: 'config', option: 'resume', message: /needs keepalive/ });
});
