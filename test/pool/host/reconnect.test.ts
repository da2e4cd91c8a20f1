import { once } from 'node:events';
import net from 'node:net';
import t from 'tap';
import { makeKey } from '../../fixtures/keys.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, NEVER_MS, own, poolOf, statesOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, record, until } from '../../fixtures/waits.js';

const [newKey, strangeKey] = [makeKey(), makeKey()];
const sshd = await own(t, startSshd({ authorizedKeys: [newKey.publicKey] }));
const echo = await own(t, startEcho());

async function scene(t, options = {}) {
  const relay = await own(t, startRelay(sshd));
  const host = { name: 'a', host: relay.address };
  const pool = poolOf(t, sshd, { hosts: [host], ...options });
  return { relay, pool, rotate: ({ privateKey }) => pool.update([{ ...host, auth: { privateKey } }]) };
}

const openCount = (relay) => relay.connections.filter((each) => !each.isClientClosed).length;

t.test('a new key takes over under load, with no failed dial and no change of state', async (t) => {
  const { relay, pool, rotate } = await scene(t, { tunnels: { min: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  const [states, dials] = [record(pool, 'state'), record(pool, 'dial')];
  let running = true;
  const lane = async () => {
    while (running)
      if ((await roundTrip(await pool.dial(echo.address))) !== 'hello') t.fail('a wrong answer');
  };
  const lanes = Promise.all([lane(), lane(), lane()]);
  rotate(newKey);
  await pool.reconnect('a', { drainMs: NEVER_MS });
  await Promise.all(relay.connections.slice(0, 2).map((each) => each.clientClosed));
  await until(() => pool.status()[0].tunnels === 2);
  running = false;
  await lanes;
  t.ok(sshd.log().includes(newKey.fingerprint));
  t.same([states, dials.filter(({ error }) => error), pool.status()[0].lastError], [[], [], undefined]);
  t.equal(openCount(relay), 2);
});

t.test('old sockets get drainMs, and listeners move', async (t) => {
  const { pool } = await scene(t);
  const [ending, staying] = [await pool.dial(echo.address), await pool.dial(echo.address)];
  const { address } = await pool.host('a').listen('127.0.0.1:0', (socket) => socket.end('heard'));
  const moved = nextEvent(pool, 'listener', { listening: false }).then(() =>
    nextEvent(pool, 'listener', { listening: true }),
  );
  const patient = pool.reconnect('a', { drainMs: NEVER_MS });
  await moved;
  t.equal(await readText(net.connect(address)), 'heard');
  t.equal(await roundTrip(ending), 'hello');
  const [[error]] = await Promise.all([once(staying, 'error'), pool.reconnect('a', { drainMs: 0 }), patient]);
  isError(t, error, { reason: 'closed' }, /reconnect/);
});

t.test('a login that fails leaves the old tunnel in use', async (t) => {
  const { pool, relay, rotate } = await scene(t);
  await pool.ready();
  rotate(strangeKey);
  await fails(t, pool.reconnect('a'), { reason: 'auth' });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  t.same([statesOf(pool), relay.connections.length], [{ a: 'ready' }, 2]);
});

t.test('a host whose key is no longer trusted loses its old tunnel', async (t) => {
  let trusted = true;
  const { pool, relay } = await scene(t, { hostKeys: { verify: () => trusted } });
  await pool.ready();
  trusted = false;
  await fails(t, pool.reconnect('a'), { reason: 'host-key-unknown' });
  await relay.connections[0].clientClosed;
  await fails(t, pool.dial(echo.address), { reason: 'no-host', retryable: false });
  trusted = true;
  await pool.reconnect('a');
  t.same(statesOf(pool), { a: 'ready' }, 'and needs no wait once it is trusted again');
});

t.test('an attempt that began before the call does not count', async (t) => {
  let give;
  const first = new Promise((resolve) => (give = resolve));
  let asked = 0;
  const { pool, relay } = await scene(t, { auth: () => (asked++ === 0 ? first : sshd.options.auth) });
  await until(() => asked === 1);
  const done = pool.reconnect('a');
  give(sshd.options.auth);
  await done;
  await relay.connections[0].clientClosed;
  t.same([asked, openCount(relay)], [2, 1]);
});

t.test('it says what is wrong with a name, and ends with its pool', async (t) => {
  const pool = poolOf(t, sshd, { hosts: [sshd.address, 'not a host'], auth: () => new Promise(() => {}) });
  await fails(t, pool.reconnect('b'), { reason: 'no-host', retryable: false }, /no host named "b"/);
  await fails(t, pool.reconnect('not a host'), { reason: 'config' });
  await fails(t, pool.reconnect(sshd.address, { drainMs: -1 }), { reason: 'config', option: 'drainMs' });
  await Promise.all([fails(t, pool.reconnect(sshd.address), { reason: 'closed' }), pool.close()]);
  await fails(t, pool.reconnect(sshd.address), { reason: 'closed' });
});
