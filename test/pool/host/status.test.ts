import t from 'tap';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf, statesOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall } from '../../fixtures/stalls.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, record, rejection, until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const refusing = `127.0.0.1:${await freePort()}`;

t.test('a host is named by its string, its name, or host:port', async (t) => {
  const text = `${sshd.username}@${sshd.address}`;
  const pool = poolOf(t, sshd, {
    hosts: [text, ...named({ mine: sshd }), { host: sshd.host, port: sshd.port }],
  });
  t.strictSame(statesOf(pool), { [text]: 'connecting', mine: 'connecting', [sshd.address]: 'connecting' });
});

t.test('status counts sockets and gives the round trip', async (t) => {
  const relay = await own(t, startRelay(sshd, { delayMs: 10 }));
  const pool = poolOf(t, sshd, { hosts: [relay.address], keepalive: { intervalMs: 50 } });
  const startedAt = new Date();
  const sockets = [await pool.dial(echo.address), await pool.dial(echo.address)];
  const [status] = pool.status();
  t.hasStrict(status, { state: 'ready', sockets: 2, failures: 0 });
  t.ok(status.since >= startedAt && status.since <= new Date());
  t.equal(status.retryAt, undefined);
  t.ok((await until(() => pool.status()[0].rttMs)) >= 19);
  await roundTrip(sockets[0]);
  sockets[1].destroy();
  await until(() => pool.status()[0].sockets === 0);
  t.equal(status.sockets, 2, 'a status is a snapshot');
});

t.test('status says why a host is down and when it is retried', async (t) => {
  const pool = poolOf(t, sshd, { hosts: [refusing], backoff: { initialMs: 20_000, jitter: 0 } });
  await nextEvent(pool, 'state', { to: 'backoff' });
  const [status] = pool.status();
  t.hasStrict(status, { state: 'backoff', failures: 1, sockets: 0 });
  isError(t, status.lastError, { code: 'ECONNREFUSED', host: refusing });
  t.ok(Math.abs(status.retryAt - status.since - 20_000) < 1000);
});

t.test("state events tell a host's whole life, with no gap", async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }) });
  const changes = record(pool, 'state');
  await pool.ready();
  relay.reset();
  await nextEvent(pool, 'state', { from: 'backoff' });
  await pool.ready();
  await pool.close();
  await until(() => changes.at(-1).to === 'closed');
  t.strictSame(
    changes.map(({ host, from, to }) => `${host}: ${from} > ${to}`),
    [
      'a: connecting > ready',
      'a: ready > backoff',
      'a: backoff > connecting',
      'a: connecting > ready',
      'a: ready > draining',
      'a: draining > closed',
    ],
  );
  isError(t, changes[1].error, { reason: 'lost', host: 'a' });
});

t.test('an attempt event has the phases that it went through', async (t) => {
  const stuck = await own(t, startStall('silent-kex'));
  const pool = poolOf(t, sshd, {
    hosts: [...named({ good: sshd }), { ...named({ stuck })[0], deadlines: { handshakeMs: 100 } }],
  });
  const [good, bad] = await Promise.all(
    ['good', 'stuck'].map((host) => nextEvent(pool, 'attempt', { host })),
  );
  t.equal(good.error, undefined);
  t.hasProps(good.phasesMs, ['connect', 'version', 'handshake', 'auth']);
  isError(t, bad.error, { reason: 'timeout', phase: 'handshake', host: 'stuck' });
  t.hasProps(bad.phasesMs, ['connect', 'version']);
  t.equal(bad.phasesMs.auth, undefined);
});

t.test('each dial has one event', async (t) => {
  const pool = poolOf(t, sshd, { hosts: named({ a: sshd }) });
  const dials = record(pool, 'dial');
  await roundTrip(await pool.dial({ host: echo.host, port: echo.port }));
  await roundTrip(await pool.host('a').dial(echo.address));
  const error = await rejection(pool.dial(refusing));
  await until(() => dials.length >= 3);
  t.strictSame(
    dials.map(({ target, host, error }) => [target, host, error]),
    [
      [echo.address, 'a', undefined],
      [echo.address, 'a', undefined],
      [refusing, 'a', error],
    ],
  );
  t.ok(dials.every(({ ms }) => ms > 0));
});

t.test('once fires once, and off removes', async (t) => {
  const pool = poolOf(t, sshd);
  const heard = [];
  const removed = () => heard.push('removed');
  pool
    .once('dial', () => heard.push('once'))
    .on('dial', removed)
    .off('dial', removed);
  pool.once('dial', removed).off('dial', removed);
  for (let i = 0; i < 2; i++) await roundTrip(await pool.dial(echo.address));
  t.strictSame(heard, ['once']);
});

t.test('ready waits for count hosts, and names those that are missing', async (t) => {
  const relay = await own(t, startRelay(sshd, { stallAt: 'version' }));
  const pool = poolOf(t, sshd, { hosts: named({ good: sshd, late: relay }), deadlines: { dialMs: 200 } });
  await pool.ready({ timeoutMs: NEVER_MS });
  await fails(t, pool.ready({ count: 2 }), { reason: 'no-host' }, /late/);
  const controller = new AbortController();
  const aborted = rejection(pool.ready({ count: 2, signal: controller.signal }));
  controller.abort('enough');
  t.equal(await aborted, 'enough');
  relay.resume();
  await pool.ready({ count: 2, timeoutMs: NEVER_MS });
  t.strictSame(statesOf(pool), { good: 'ready', late: 'ready' });
});

t.test('ready fails at once on a refused login', async (t) => {
  const pool = poolOf(t, sshd, { auth: { privateKey: makeKey().privateKey } });
  await fails(t, pool.ready({ timeoutMs: NEVER_MS }), { reason: 'no-host', retryable: false });
});
