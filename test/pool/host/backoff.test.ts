import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { named, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { nextEvent, until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const refusing = `127.0.0.1:${await freePort()}`;

/** The waits that a pool announces, and those that it really makes. */
function watch(pool) {
  const waits = { announced: [], real: [] };
  let failedAt;
  pool.on('state', ({ from, to, retryInMs }) => {
    if (to === 'backoff') waits.announced.push(Math.round(retryInMs));
    if (to === 'backoff') failedAt = performance.now();
    if (from === 'backoff') waits.real.push(performance.now() - failedAt);
  });
  return waits;
}

t.test('the wait grows by factor, up to maxMs', async (t) => {
  const pool = poolOf(t, sshd, {
    hosts: [refusing],
    backoff: { initialMs: 40, factor: 3, maxMs: 400, jitter: 0 },
  });
  const { announced, real } = watch(pool);
  await until(() => real.length >= 5);
  t.strictSame(announced.slice(0, 5), [40, 120, 360, 400, 400]);
  t.ok(real[2] > 250 && real[3] > 250, `it did wait: ${real}`);
});

t.test('by default the wait starts near 250 ms, and hosts do not retry in step', async (t) => {
  const [host, port] = refusing.split(':');
  const hosts = Array.from({ length: 30 }, (_, i) => ({ name: `h${i}`, host, port: Number(port) }));
  const pool = poolOf(t, sshd, { hosts, backoff: undefined });
  const first = new Map();
  pool.on(
    'state',
    ({ host, to, retryInMs }) => to === 'backoff' && !first.has(host) && first.set(host, retryInMs),
  );
  await until(() => first.size === 30);
  t.strictSame(
    [...first.values()].filter((ms) => !(ms >= 200 && ms <= 300)),
    [],
  );
  t.ok(new Set(first.values()).size > 10);
});

t.test('a host that drops each tunnel at once follows the same schedule', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address], backoff: { initialMs: 20, jitter: 0 } });
  const { announced } = watch(pool);
  pool.on('state', ({ to }) => to === 'ready' && relay.reset());
  await until(() => announced.length >= 5);
  t.strictSame(announced.slice(0, 5), [20, 40, 80, 160, 320]);
});

t.test('the wait starts over after resetAfterMs of uptime', async (t) => {
  const server = await own(t, startSshd());
  await server.stop();
  const pool = poolOf(t, server, { backoff: { initialMs: 20, maxMs: 200, jitter: 0, resetAfterMs: 200 } });
  await nextEvent(pool, 'state', { retryInMs: 160 });
  await server.start();
  await pool.ready();
  await sleep(500);
  const lost = nextEvent(pool, 'state', { to: 'backoff' });
  await server.stop();
  t.equal((await lost).retryInMs, 20);
});

t.test(
  'after a refused login or host key the wait is 5 s at least, and the host is still retried',
  async (t) => {
    const key = makeKey();
    const server = await own(t, startSshd());
    const hosts = [
      { ...named({ login: server })[0], auth: { privateKey: key.privateKey } },
      { ...named({ hostKey: server })[0], hostKeys: pinnedHostKeys([key.publicKey]) },
    ];
    const pool = poolOf(t, server, { hosts, backoff: { initialMs: 10, maxMs: 20 } });
    const failures = await Promise.all(
      hosts.map(({ name }) => nextEvent(pool, 'state', { host: name, to: 'backoff' })),
    );
    for (const { host, retryInMs } of failures) t.ok(retryInMs >= 5000, `${host}: ${retryInMs}`);
    server.authorize(key.publicKey);
    await nextEvent(pool, 'state', { host: 'login', to: 'ready' });
  },
);
