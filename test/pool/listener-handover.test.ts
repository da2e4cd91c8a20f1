// One address that passes from one remote listener to another, or from one tunnel to another.
import { connect } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { tempDir } from '../fixtures/processes.js';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { isError, named, NEVER_MS, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText, roundTrip, startEcho } from '../fixtures/targets.js';
import { nextEvent, record, until } from '../fixtures/waits.js';

const sshd = await own(t, startSshd({ flavour: 'openssh', config: ['StreamLocalBindUnlink yes'] }));
const echo = await own(t, startEcho());

const says = (text) => (socket) =>
  socket
    .on('error', () => {})
    .resume()
    .end(text);
const ask = (address) => readText(connect(address)).catch((error) => error.code);
const isListening = (port) =>
  new Promise((resolve) => {
    const socket = connect(port, '127.0.0.1', () => resolve(socket.destroy()));
    socket.on('error', () => resolve(false));
  });
const newPath = () => join(tempDir(), 'socket');

async function scene(t, options = {}) {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }), hedgeMs: NEVER_MS, ...options });
  return { relay, pool, host: pool.host('a'), events: record(pool, 'listener') };
}

const remotes = {
  tunnel: (t) => tunnelTo(t, sshd),
  pool: async (t) => (await scene(t)).host,
};

for (const [kind, remoteOf] of Object.entries(remotes)) {
  t.test(`${kind}: closing an old listener leaves a newer one at its path`, async (t) => {
    const [remote, path] = [await remoteOf(t), newPath()];
    let old = await remote.listen(path, says('first'));
    for (const name of ['second', 'third', 'fourth']) {
      const newer = await remote.listen(path, says(name));
      await old.close();
      t.equal(await ask(path), name);
      old = newer;
    }
    await old.close();
    await until(async () => (await ask(path)) === 'ECONNREFUSED', 'the host to let go of the path');
  });

  t.test(`${kind}: and one that has only been asked for`, async (t) => {
    const [remote, path] = [await remoteOf(t), newPath()];
    // sshd cancels the first listener in its table. This one leaves a gap there, which the newer one fills.
    const gap = await remote.listen(newPath(), says('gap'));
    const old = await remote.listen(path, says('old'));
    await gap.close();
    const newer = remote.listen(path, says('newer'));
    await new Promise((resolve) => process.nextTick(resolve));
    await Promise.all([old.close(), newer]);
    t.equal(await ask(path), 'newer');
  });

  t.test(`${kind}: the older listener serves again once the newer one is closed`, async (t) => {
    const [remote, path] = [await remoteOf(t), newPath()];
    await remote.listen(path, says('old'));
    await (await remote.listen(path, says('newer'))).close();
    await t.resolves(until(async () => (await ask(path)) === 'old'));
  });
}

t.test('an old listener is told, and does not take the path back when its own tunnel is lost', async (t) => {
  const { relay, pool, host, events } = await scene(t, { tunnels: { min: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  const path = newPath();
  const old = await host.listen(path, says('old'));
  // This makes the first tunnel the busier one, so the next listener gets the second.
  const busy = (await pool.dial(echo.address)).on('error', () => {});
  await host.listen(path, says('newer'));
  const told = events.findLast(({ address }) => address === old.address);
  isError(t, told.error, { reason: 'target-prohibited', host: 'a' }, /another listener/);

  relay.connections[0].reset();
  await new Promise((resolve) => busy.on('close', resolve));
  await roundTrip(await pool.dial(echo.address));
  t.equal(await ask(path), 'newer');
  await old.close();
  t.equal(await ask(path), 'newer');
});

/** Reconnects, and holds up the old tunnel until the new one has had time to ask for the port. */
async function reconnectPast({ relay, pool }, socket) {
  const fresh = nextEvent(pool, 'attempt');
  const reconnected = pool.reconnect('a', { drainMs: NEVER_MS });
  await fresh;
  await new Promise(setImmediate);
  // The host has answered any request to listen by the time that it answers this.
  await roundTrip(await pool.dial(echo.address));
  relay.resume();
  await roundTrip(socket);
  await reconnected;
}

t.test('after reconnect, a listener asks for its port once the old tunnel has let go', async (t) => {
  const here = await scene(t);
  const { address } = await here.host.listen(0, says('hello'));
  const socket = await here.pool.dial(echo.address);
  here.relay.connections[0].up.hold();
  await reconnectPast(here, socket);
  await until(() => here.events.at(-1).listening);
  t.strictSame(
    here.events.map(({ error }) => error?.reason ?? 'granted'),
    ['granted', 'closed', 'granted'],
  );
  t.equal(await ask(address), 'hello');
});

t.test('so does one whose first grant was on its way', async (t) => {
  const here = await scene(t);
  const socket = await here.pool.dial(echo.address);
  const [old] = here.relay.connections;
  old.down.hold();
  const port = await freePort();
  const listening = here.host.listen(port, says('hello'));
  await until(() => isListening(port));
  const [{ address }] = await Promise.all([listening, reconnectPast(here, socket)]);
  t.equal(await ask(address), 'hello');
});

t.test('an old tunnel that never answers does not keep a listener from its path', async (t) => {
  const keepalive = { intervalMs: NEVER_MS, timeoutMs: NEVER_MS };
  const { relay, pool, host } = await scene(t, { keepalive });
  const path = newPath();
  await host.listen(path, says('hello'));
  (await pool.dial(echo.address)).on('error', () => {});
  relay.forget();
  const granted = nextEvent(pool, 'listener', { listening: true });
  pool.reconnect('a', { drainMs: NEVER_MS }).catch(() => {});
  await granted;
  t.equal(await ask(path), 'hello');
});
