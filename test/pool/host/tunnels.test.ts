// A host of several tunnels, seen from a relay before a real sshd.
import { once } from 'node:events';
import { connect } from 'node:net';
import t from 'tap';
import { startSecurityKeyAgent } from '../../fixtures/key-agents.js';
import { freePort } from '../../fixtures/listen.js';
import { startRaceScene } from '../../fixtures/pools.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own } from '../../fixtures/scene.js';
import { startCrampedSshd, startMuteHost } from '../../fixtures/sick-hosts.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, roundTrip, seededStream, startSink, startSource } from '../../fixtures/targets.js';
import { nextEvent, record, until, within } from '../../fixtures/waits.js';

const { sshd, echo, relayed, ask, readyPool } = await startRaceScene(t);
const [source, sink] = [await own(t, startSource(Infinity)), await own(t, startSink())];
/** Bulk traffic fills this link at little cost. */
const SLOW = { bytesPerSecond: 1_500_000 };
const ignore = () => {};

const tunnelsOf = (pool) => pool.status()[0].tunnels;
const reaches = (pool, count) => until(() => tunnelsOf(pool) === count, `${count} tunnels`);
const live = (relay) => relay.connections.filter(({ isClientClosed }) => !isClientClosed);
const download = async (pool) => (await pool.dial(source.address)).on('error', ignore).resume();
function echoed(socket) {
  // A socket may be asked many times, and needs only one listener.
  socket.off('error', ignore).on('error', ignore).write('x');
  return within(once(socket, 'data'), 'an echo');
}

async function poolWith(t, relay, tunnels, options) {
  const pool = await readyPool(t, { a: relay }, { tunnels, ...options });
  await reaches(pool, tunnels.min ?? 1);
  return pool;
}

/** Waits until a download has gone on for long enough that the pool must have seen it as bulk, many times over. */
async function outlast(relay) {
  const { down } = relay.connections[0];
  const from = down.delivered;
  await until(() => down.delivered - from > SLOW.bytesPerSecond, 'a second of the download');
}

t.test('a host keeps tunnels.min, spreads its sockets, and stays ready when one is lost', async (t) => {
  const relay = await relayed(t);
  const pool = await poolWith(t, relay, { min: 3 });
  const states = record(pool, 'state');
  const sockets = await Promise.all(Array.from({ length: 6 }, () => pool.dial(echo.address)));
  const errors = [];
  for (const socket of sockets) socket.on('error', (error) => errors.push(error));
  relay.connections[1].reset();
  await until(() => errors.length === 2 && relay.connections.length === 4 && tunnelsOf(pool) === 3);
  isError(t, errors[0], { reason: 'lost' });
  await Promise.all(sockets.filter((socket) => !socket.destroyed).map((socket) => echoed(socket)));
  t.strictSame([errors.length, pool.status()[0].sockets, states], [2, 4, []]);

  const down = nextEvent(pool, 'state', { to: 'backoff' });
  relay.reset();
  await down;
  await reaches(pool, 3);
  t.equal(live(relay).length, 3, 'after an outage it has all three again');
});

t.test('light traffic opens no second tunnel, nor does a target that is down', async (t) => {
  const relay = await relayed(t);
  const pool = await poolWith(t, relay, {});
  const kept = await Promise.all(Array.from({ length: 100 }, () => pool.dial(echo.address)));
  for (let round = 0; round < 10; round++)
    await Promise.all([...kept.map((socket) => echoed(socket)), ask(pool)]);
  await roundTrip(await pool.dial(echo.address), 'x'.repeat(50_000));
  await fails(t, pool.dial(`127.0.0.1:${await freePort()}`), { reason: 'target-unreachable' });
  await ask(pool);
  t.equal(relay.connections.length, 1);
});

for (const direction of ['download', 'upload']) {
  t.test(
    `beside a bulk ${direction} a spare tunnel takes the dials, and closes when that is over`,
    async (t) => {
      const relay = await relayed(t, SLOW);
      const pool = await poolWith(t, relay, { idleMs: 200 });
      const bulk =
        direction === 'download'
          ? await download(pool)
          : seededStream(Infinity).pipe(await pool.dial(sink.address));
      await reaches(pool, 2);
      const [busy, spare] = relay.connections;
      const lane = busy[direction === 'download' ? 'down' : 'up'];
      const from = lane.delivered;
      await until(() => lane.delivered - from > SLOW.bytesPerSecond / 2, 'more than idleMs');
      t.same([relay.connections.length, spare.isClientClosed], [2, false], 'the spare is kept');

      const small = await Promise.all([1, 2, 3].map(() => pool.dial(echo.address)));
      busy.hold();
      await Promise.all(small.map((socket) => echoed(socket)));
      busy.resume();
      for (const socket of [bulk, ...small]) socket.destroy();
      await until(() => tunnelsOf(pool) === 1 && live(relay).length === 1);
      t.equal(await ask(pool), 'a');
    },
  );
}

t.test('it grows while every tunnel is busy, and stops at tunnels.max', async (t) => {
  const relay = await relayed(t, SLOW);
  const pool = await poolWith(t, relay, { max: 3 });
  for (const count of [2, 3]) {
    await download(pool);
    await reaches(pool, count);
  }
  await download(pool);
  await until(() => relay.connections[2].down.delivered > SLOW.bytesPerSecond);
  t.same([tunnelsOf(pool), relay.connections.length], [3, 3]);
});

t.test('workers whose transfers end together do not all move to the same quiet tunnel', async (t) => {
  const relay = await relayed(t, { bytesPerSecond: 4_000_000, delayMs: 20 });
  const pool = await poolWith(t, relay, { max: 2 });
  const first = await Promise.all([1, 2, 3, 4].map(() => download(pool)));
  await until(() => tunnelsOf(pool) === 2 && first.every(({ bytesRead }) => bytesRead > 600_000));
  const carried = () => relay.connections[1].up.received;
  const sent = [];
  const next = await Promise.all(first.map((socket) => socket.destroy() && pool.dial(echo.address)));
  for (const socket of next) {
    const before = carried();
    socket.on('error', ignore).write(Buffer.alloc(4000));
    await within(once(socket, 'data'), 'an echo');
    sent.push(carried() - before >= 4000);
  }
  t.same([sent.includes(true), sent.includes(false)], [true, true], 'each tunnel has some');
});

t.test('an extra tunnel that logs in and forwards nothing fails no dial, and is given up', async (t) => {
  const useless = [
    await own(t, startSshd({ flavour: 'openssh', config: ['AllowTcpForwarding no'] })),
    await own(t, startMuteHost(sshd)),
  ];
  for (const { port } of useless) {
    const backend = { host: sshd.host, port: sshd.port };
    const relay = await own(t, startRelay(backend));
    relay.once('connection', () => (backend.port = port));
    const pool = await poolWith(t, relay, { min: 2 });
    for (let count = 0; count < 6; count++) await echoed(await within(pool.dial(echo.address), 'a dial'));
    await within(relay.connections[1].clientClosed, 'its end');
    t.same([tunnelsOf(pool), relay.connections.length], [1, 2]);
  }
});

t.test('a reset just after an extra tunnel has joined does not stop the next', async (t) => {
  const relay = await relayed(t, SLOW);
  const pool = await poolWith(t, relay, {});
  await download(pool);
  await reaches(pool, 2);
  relay.connections[0].reset();
  await reaches(pool, 1);
  await download(pool);
  await reaches(pool, 2);
  t.equal(relay.connections.length, 3);
});

t.test('an extra attempt that hangs does not hold up a replacement', async (t) => {
  const relay = await relayed(t);
  relay.once('connection', () => (relay.link.stallAt = 'handshake'));
  const stalled = once(relay, 'stall');
  const deadlines = { handshakeMs: NEVER_MS, dialMs: NEVER_MS };
  const pool = await readyPool(t, { a: relay }, { tunnels: { min: 2 }, deadlines });
  await stalled;
  relay.link.stallAt = undefined;
  relay.forget();
  t.equal(await ask(pool), 'a');
});

t.test('a missing unix socket is no sign of a full tunnel', async (t) => {
  const relay = await relayed(t);
  const pool = await poolWith(t, relay, {});
  await Promise.all(Array.from({ length: 20 }, () => pool.dial(echo.address)));
  await fails(t, pool.dial(`${sshd.dir}/missing.sock`), { reason: 'target-unreachable' });
  t.equal(relay.connections.length, 1);
});

t.test('a probe that finds one tunnel full does not evict a host that has room', async (t) => {
  let passed = 0;
  const probe = async ({ dialer }) => void (await dialer.dial(echo.address), passed++);
  const healthCheck = { probe, intervalMs: 10, failures: 1 };
  const pool = await poolWith(t, await own(t, startCrampedSshd()), {}, { healthCheck });
  const states = record(pool, 'state');
  for (let count = 0; count < 25; count++) (await pool.dial(echo.address)).on('error', ignore);
  const before = passed;
  await until(() => passed > before + 10 || states.length > 0);
  t.same(states, []);
});

t.test('a host that allows one connection is asked for a second once, and serves as before', async (t) => {
  for (const tunnels of [{}, { min: 3 }]) {
    const backend = { host: sshd.host, port: sshd.port };
    const [relay, closedPort] = [await own(t, startRelay(backend, SLOW)), await freePort()];
    relay.once('connection', () => (backend.port = closedPort));
    const pool = await readyPool(t, { a: relay }, { tunnels });
    const [states, failed] = [
      record(pool, 'state'),
      nextEvent(pool, 'attempt', ({ error }) => Boolean(error)),
    ];
    const bulk = await download(pool);
    await failed;
    await outlast(relay);
    bulk.destroy();
    t.equal(await ask(pool), 'a');
    t.has(pool.status()[0], { state: 'ready', tunnels: 1, failures: 0, lastError: undefined });
    t.same([relay.connections.length, states], [2, []]);
  }
});

t.test('a login that needed a person is repeated only for tunnels.min', async (t) => {
  const agent = await own(t, startSecurityKeyAgent());
  const settings = { flavour: 'openssh', password: 'secret', keyboardInteractive: true };
  const server = await own(t, startSshd({ ...settings, authorizedKeys: [agent.publicKey] }));
  const logins = {
    'a password function': { auth: { password: () => 'secret' } },
    'a prompt': { auth: { keyboardInteractive: () => ['secret'] } },
    'a hardware key': { auth: { agent: agent.address } },
    'a prompt at the jump host': {
      jump: [{ host: server.address, auth: { keyboardInteractive: () => ['secret'] } }],
    },
  };
  const connections = await Promise.all(
    Object.entries(logins).map(async ([name, options]) => {
      const relay = await own(t, startRelay(server, SLOW));
      const pool = await poolWith(t, relay, {}, options);
      const bulk = await download(pool);
      await outlast(relay);
      await outlast(relay);
      bulk.destroy();
      return [name, relay.connections.length];
    }),
  );
  t.same(
    connections,
    Object.keys(logins).map((name) => [name, 1]),
  );
  t.equal(tunnelsOf(await poolWith(t, server, { min: 2 }, logins['a prompt'])), 2);
  const relay = await own(t, startRelay(server, SLOW));
  const pool = await poolWith(t, relay, {}, { auth: { password: 'secret' } });
  await download(pool);
  await reaches(pool, 2);
});

t.test('a host carries more sockets than one sshd has descriptors', async (t) => {
  const cramped = await own(t, startCrampedSshd());
  const oneByOne = await poolWith(t, cramped, {});
  const sockets = [];
  for (let count = 0; count < 40; count++) sockets.push(await oneByOne.dial(echo.address));
  const atOnce = await poolWith(t, cramped, {});
  sockets.push(...(await Promise.all(Array.from({ length: 40 }, () => atOnce.dial(echo.address)))));
  await Promise.all(sockets.map((socket) => echoed(socket)));
  t.ok(tunnelsOf(oneByOne) > 1 && tunnelsOf(atOnce) > 1);

  const more = await Promise.allSettled(Array.from({ length: 60 }, () => atOnce.dial(echo.address)));
  isError(t, more.at(-1).reason, { reason: 'target-unreachable' }, /descriptors/);
  t.equal(tunnelsOf(atOnce), 4, 'only when tunnels.max is full does a dial fail');
});

t.test('a dial that waits for room gets its refusal if no tunnel can be added', async (t) => {
  const cramped = await own(t, startCrampedSshd());
  const backend = { host: cramped.host, port: cramped.port };
  const pool = await poolWith(t, await own(t, startRelay(backend)), {});
  backend.port = await freePort();
  const results = await within(
    Promise.allSettled(Array.from({ length: 30 }, () => pool.dial(echo.address))),
    'the dials',
  );
  isError(t, results.at(-1).reason, { reason: 'target-unreachable' }, /descriptors/);
  t.has(pool.status()[0], { state: 'ready', tunnels: 1 });
});

t.test('socketsPerHost counts over all tunnels', async (t) => {
  const pool = await poolWith(t, sshd, { min: 2 }, { limits: { socketsPerHost: 3 } });
  await Promise.all([1, 2, 3].map(() => pool.dial(echo.address)));
  await fails(t, pool.dial(echo.address, { timeoutMs: 100 }), { reason: 'timeout' }, /socketsPerHost/);
});

t.test(
  'when a NAT forgets all its tunnels, a dial is served on a fresh one, and the sockets fail',
  async (t) => {
    const relay = await relayed(t);
    const keepalive = { intervalMs: NEVER_MS, timeoutMs: NEVER_MS, replacedMs: 300 };
    const pool = await poolWith(t, relay, { min: 4 }, { keepalive });
    const states = record(pool, 'state');
    const sockets = await Promise.all([1, 2, 3, 4].map(() => pool.dial(echo.address)));
    const lost = Promise.all(sockets.map((socket) => once(socket, 'error')));
    relay.forget();
    t.equal(await ask(pool), 'a');
    t.same(
      (await within(lost, 'the errors')).map(([{ reason }]) => reason),
      Array(4).fill('lost'),
    );
    await until(() => tunnelsOf(pool) === 4 && live(relay).length === 4);
    t.same([relay.connections.length, states], [8, []]);
  },
);

t.test(
  'when one tunnel is forgotten, another of the host takes its dials and shows it to be lost',
  async (t) => {
    const relay = await relayed(t, SLOW);
    const keepalive = { intervalMs: NEVER_MS, timeoutMs: NEVER_MS, replacedMs: 300 };
    const pool = await poolWith(t, relay, {}, { keepalive });
    const [kept, bulk] = [await pool.dial(echo.address), await download(pool)];
    await reaches(pool, 2);
    bulk.destroy();
    await echoed(kept);
    relay.connections[0].hold();
    kept.write('x');
    isError(t, (await within(once(kept, 'error'), 'the error'))[0], { reason: 'lost' }, /replacedMs/);
    t.same([await ask(pool), tunnelsOf(pool), relay.connections.length], ['a', 1, 2]);
  },
);

t.test('a remote listener outlives the loss of its tunnel, and keeps an extra one open', async (t) => {
  const relay = await relayed(t, SLOW);
  const pool = await poolWith(t, relay, { idleMs: 50 });
  const bulk = await download(pool);
  await reaches(pool, 2);
  const listener = await pool
    .host('a')
    .listen('127.0.0.1:0', (socket) => socket.on('error', ignore).end('hello'));
  const greeting = () => readText(connect(listener.address));
  bulk.destroy();
  await until(() => live(relay).length === 1);
  t.same([live(relay)[0] === relay.connections[1], await greeting()], [true, 'hello']);

  await download(pool);
  await reaches(pool, 2);
  const again = nextEvent(pool, 'listener', { listening: true });
  relay.connections[1].reset();
  await again;
  t.equal(await greeting(), 'hello');
});

t.test('a failed health check, a removal and close each drain every tunnel', async (t) => {
  let ill = false;
  const probe = async () => ill && Promise.reject(new Error('ill'));
  const endings = {
    unhealthy: () => (ill = true),
    removed: (pool) => pool.update([]),
    closed: (pool) => pool.close(),
  };
  for (const [name, end] of Object.entries(endings)) {
    ill = false;
    const relay = await relayed(t);
    const healthCheck = { probe, intervalMs: 20, failures: 1 };
    const pool = await poolWith(t, relay, { min: 3 }, { healthCheck, drainMs: NEVER_MS });
    const sockets = await Promise.all([1, 2, 3].map(() => pool.dial(echo.address)));
    const draining = nextEvent(pool, 'state', { to: 'draining' });
    end(pool);
    await draining;
    t.same(await Promise.all(sockets.map((socket) => roundTrip(socket, name))), [name, name, name]);
    await within(
      Promise.all(relay.connections.slice(0, 3).map(({ clientClosed }) => clientClosed)),
      'their end',
    );
  }
});

t.test('corrected credentials bring the missing tunnels at once', async (t) => {
  const server = await own(t, startSshd({ password: 'secret' }));
  const hosts = (auth) => named({ a: server }).map((host) => ({ ...host, auth }));
  const passwords = ['secret', 'wrong'];
  const pool = await readyPool(
    t,
    { a: server },
    { tunnels: { min: 2 }, hosts: hosts(() => ({ password: passwords.shift() })) },
  );
  await nextEvent(pool, 'attempt', ({ error }) => error?.reason === 'auth');
  t.has(pool.status()[0], { state: 'ready', tunnels: 1 });
  pool.update(hosts({ password: 'secret' }));
  await reaches(pool, 2);
});
