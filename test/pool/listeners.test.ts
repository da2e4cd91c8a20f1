import net from 'node:net';
import t from 'tap';
import { startRelay } from '../fixtures/relay.js';
import { named, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { nextEvent, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const echoBack = (socket) => socket.on('error', () => {}).pipe(socket);
const ask = ({ address }) => roundTrip(net.connect(address)).catch(() => '');

async function scene(t, options = {}) {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }), ...options });
  return { relay, pool, listener: await pool.host('a').listen('127.0.0.1:0', echoBack) };
}

t.test('a port that the host chose stays the same across a reconnect', async (t) => {
  const { relay, pool, listener } = await scene(t);
  const address = { ...listener.address };
  relay.reset();
  await nextEvent(pool, 'state', { from: 'backoff' });
  t.equal(await until(() => ask({ address })), 'hello');
  t.strictSame(listener.address, address);
});

t.test('it keeps asking for a port that a dead connection still holds', async (t) => {
  const { relay, pool, listener } = await scene(t, { keepalive: { intervalMs: 100, timeoutMs: 700 } });
  const from = sshd.log().length;
  relay.forget();
  await until(() => /Address already in use/.test(sshd.log().slice(from)));
  t.equal(pool.status()[0].state, 'ready');
  relay.connections[0].reset();
  t.equal(await until(() => ask(listener)), 'hello');
});

t.test('it moves to the tunnel that replaced a silent one', async (t) => {
  const { relay, pool, listener } = await scene(t);
  relay.forget();
  await roundTrip(await pool.dial(echo.address));
  relay.connections[0].reset();
  t.equal(await until(() => ask(listener)), 'hello');
});

t.test('one that is closed during an outage does not come back', async (t) => {
  const { relay, pool, listener } = await scene(t);
  relay.reset();
  await nextEvent(pool, 'state', { from: 'ready' });
  await within(listener.close(), 'close');
  await pool.host('a').exec('true');
  t.equal(await ask(listener), '');
});

t.test('close ends on a black hole', async (t) => {
  const { relay, listener } = await scene(t, {
    keepalive: { intervalMs: NEVER_MS },
    deadlines: { dialMs: NEVER_MS },
  });
  relay.blackHole();
  await t.resolves(within(listener.close({ drainMs: 100 }), 'close', 4000));
});

t.test("the pool's close frees the port", async (t) => {
  const { pool, listener } = await scene(t);
  t.equal(await ask(listener), 'hello');
  await within(pool.close({ drainMs: NEVER_MS }), 'close');
  await until(async () => (await ask(listener)) === '');
});
