// A server that ignores every global request, as some devices do. sshd cannot be made to.
import { Socket } from 'node:net';
import t from 'tap';
import { connect, createPool } from 'tunnelpool';
import { startRelay } from '../fixtures/relay.js';
import { cut, fails, NEVER_MS, own } from '../fixtures/scene.js';
import { nextMessage, startScriptedHost } from '../fixtures/scripted-host.js';
import { digestOf, readText, roundTrip, seededDigest, seededStream } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const GLOBAL_REQUEST = 80;
const CHANNEL_OPEN = 90;
const device = await own(t, startScriptedHost({ ignores: [GLOBAL_REQUEST] }));
/** The device echoes, and connects to nothing. */
const TARGET = '127.0.0.1:7';

for (const keepalive of [false, { intervalMs: 50, timeoutMs: 2000 }]) {
  t.test(
    `with keepalive ${JSON.stringify(keepalive)}, a pool keeps its sockets, and reconnects`,
    async (t) => {
      const options = { ...device.options, keepalive, hedgeMs: NEVER_MS };
      const pool = createPool({ ...options, hosts: [device.address] });
      t.teardown(() => cut(pool));
      const idle = await pool.dial(TARGET);
      const busy = await pool.dial(TARGET);
      t.strictSame(await digestOf(seededStream(3_000_000).pipe(busy)), seededDigest(3_000_000));
      for (let knocks = 0; keepalive && knocks < 3; knocks++) await nextMessage(device.peer, CHANNEL_OPEN);
      t.equal(await roundTrip(idle), 'hello');
      await within(pool.reconnect(device.address), 'the reconnect');
      t.equal(await roundTrip(await pool.dial(TARGET)), 'hello');
      await within(pool.close(), 'the close');
    },
  );
}

t.test('a ping that you ask for is answered in another way', async (t) => {
  const tunnel = await connect(device.address, device.options);
  t.teardown(() => cut(tunnel));
  await roundTrip(await tunnel.dial(TARGET));
  t.type(await tunnel.ping(), 'number');
});

t.test('a socket fails once the link to it is dead', async (t) => {
  const relay = await own(t, startRelay(device));
  const keepalive = { intervalMs: 50, timeoutMs: 1000 };
  const tunnel = await connect(relay.address, { ...device.options, keepalive });
  t.teardown(() => cut(tunnel));
  const socket = await tunnel.dial(TARGET);
  relay.blackHole();
  await fails(t, readText(socket), { reason: 'lost', phase: 'keepalive' });
});

t.test('with keepalive false, TCP probes the link', async (t) => {
  const calls = t.capture(Socket.prototype, 'setKeepAlive');
  const tunnel = await connect(device.address, { ...device.options, keepalive: false });
  t.teardown(() => cut(tunnel));
  t.match(calls(), [{ args: [true, 300_000] }]);
});

t.test('resume needs keepalive', async (t) => {
  const pool = createPool({ ...device.options, hosts: [device.address], keepalive: false, resume: true });
  t.teardown(() => cut(pool));
  t.match(pool.status()[0].lastError, { reason: 'config', option: 'resume', message: /needs keepalive/ });
});
