import net from 'node:net';
import t from 'tap';
import { retriesElsewhere } from '../../fixtures/barriers.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf, statesOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, record, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const relayed = (t, link?) => own(t, startRelay(sshd, link));

t.test('adds the new, drains the gone, and leaves the rest alone', async (t) => {
  const [kept, gone, added] = [await relayed(t), await relayed(t), await relayed(t)];
  const pool = poolOf(t, sshd, { hosts: named({ kept, gone }), drainMs: NEVER_MS });
  await pool.ready({ count: 2 });
  const socket = await pool.host('gone').dial(echo.address);
  const changes = record(pool, 'state');
  pool.update(named({ added, kept }));
  t.strictSame(changes, [], 'events come after the call has returned');
  await pool.ready({ count: 2 });
  t.strictSame(statesOf(pool), { kept: 'ready', gone: 'draining', added: 'ready' });
  for (let i = 0; i < 6; i++) t.not((await pool.dial(echo.address)).on('error', () => {}).via, 'gone');
  const closed = nextEvent(pool, 'state', { host: 'gone', to: 'closed' });
  t.equal(await roundTrip(socket), 'hello');
  await closed;
  await within(gone.connections[0].clientClosed, 'the close');
  t.strictSame(statesOf(pool), { kept: 'ready', added: 'ready' });
  t.equal(kept.connections.length, 1);
});

t.test("a removed host's sockets are cut after drainMs", async (t) => {
  const pool = poolOf(t, sshd, { drainMs: 100 });
  const socket = await pool.dial(echo.address);
  pool.update([]);
  await fails(t, readText(socket), { reason: 'closed' });
  await until(() => pool.status().length === 0);
});

t.test('removing a host ends its attempt, and it never comes back', async (t) => {
  const relay = await relayed(t, { stallAt: 'auth' });
  const pool = poolOf(t, sshd, { hosts: [relay.address], deadlines: { authMs: NEVER_MS } });
  const connection = await nextEvent(relay, 'stall');
  pool.update([]);
  relay.resume();
  await within(connection.clientClosed, 'the close');
  await retriesElsewhere(t, sshd);
  t.strictSame([pool.status(), relay.connections.length], [[], 1]);
});

t.test('a changed address replaces the host, and its Remote follows', async (t) => {
  const [before, after] = [await relayed(t), await relayed(t)];
  const pool = poolOf(t, sshd, { hosts: named({ a: before }), drainMs: NEVER_MS });
  const remote = pool.host('a');
  const old = await remote.dial(echo.address);
  const listener = await remote.listen(`127.0.0.1:${await freePort()}`, (socket) => socket.pipe(socket));
  pool.update(named({ a: after }));
  t.equal(await roundTrip(await remote.dial(echo.address)), 'hello');
  t.equal(after.connections.length, 1);
  t.equal(await roundTrip(old), 'hello');
  await within(before.connections[0].clientClosed, 'the close');
  t.equal(await until(() => roundTrip(net.connect(listener.address)).catch(() => '')), 'hello');
  t.strictSame(
    pool.status().map(({ state }) => state),
    ['ready'],
  );
});

t.test('a changed user replaces the host', async (t) => {
  const [host] = named({ a: sshd });
  const pool = poolOf(t, sshd, { hosts: [host] });
  await pool.ready();
  pool.update([{ ...host, username: 'nobody-here' }]);
  await fails(t, pool.dial(echo.address), { reason: 'no-host' }, /nobody-here/);
});

t.test('other changes keep the tunnel, and apply from the next attempt', async (t) => {
  const relay = await relayed(t);
  const [host] = named({ a: relay });
  const pool = poolOf(t, sshd, { hosts: [host] });
  await pool.ready();
  const asked = [];
  pool.update([{ ...host, auth: ({ host }) => (asked.push(host), sshd.options.auth) }]);
  await roundTrip(await pool.dial(echo.address));
  t.strictSame([asked, relay.connections.length], [[], 1]);
  relay.reset();
  await nextEvent(pool, 'state', { to: 'ready' });
  t.strictSame(asked, ['a']);
});

t.test('a host that is added again while it drains gets one new tunnel', async (t) => {
  const relay = await relayed(t);
  const pool = poolOf(t, sshd, { hosts: [relay.address], drainMs: NEVER_MS });
  const old = await pool.dial(echo.address);
  pool.update([]);
  pool.update([relay.address]);
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  t.equal(await roundTrip(old), 'hello');
  await until(() => relay.connections.filter((connection) => !connection.isClientClosed).length === 1);
  await until(() => pool.status().length === 1);
  t.equal(pool.status()[0].state, 'ready');
});

t.test('a bad entry fails alone, and an update can mend it', async (t) => {
  const pool = poolOf(t, sshd, {
    hosts: ['no such:host:', null, { name: 'typo', host: sshd.host, prot: 22 }, sshd.address],
  });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  const bad = pool.status().filter(({ state }) => state === 'closed');
  t.equal(bad.length, 3);
  for (const { lastError } of bad) isError(t, lastError, { reason: 'config' });
  t.match(bad.find(({ name }) => name === 'typo').lastError.message, /prot/);
  pool.update([...named({ typo: sshd }), sshd.address]);
  await pool.ready({ count: 2 });
  t.strictSame(statesOf(pool), { typo: 'ready', [sshd.address]: 'ready' });
});

t.test('a host that is listed twice gets one tunnel', async (t) => {
  const relay = await relayed(t);
  const pool = poolOf(t, sshd, { hosts: [relay.address, relay.address] });
  await roundTrip(await pool.dial(echo.address));
  t.equal(relay.connections.length, 1);
});

t.test('an update that is no list throws, and changes nothing', async (t) => {
  const pool = poolOf(t, sshd);
  await pool.ready();
  for (const hosts of [undefined, null, sshd.address])
    t.throws(() => pool.update(hosts), { reason: 'config' });
  t.strictSame(statesOf(pool), { [sshd.address]: 'ready' });
});

t.test(
  'an encrypted key is opened outside update, and a wrong passphrase closes its entry alone',
  async (t) => {
    const key = makeKey({ passphrase: 'right' });
    sshd.authorize(key.publicKey);
    const entry = (name, passphrase) => ({
      name,
      host: sshd.address,
      auth: { privateKey: key.privateKey, passphrase },
    });
    const pool = poolOf(t, sshd, { hosts: [] });
    const changes = record(pool, 'state');
    pool.update([entry('good', 'right'), entry('bad', 'wrong')]);
    t.strictSame(statesOf(pool), { good: 'connecting', bad: 'connecting' });
    await fails(
      t,
      pool.host('bad').dial(echo.address),
      { reason: 'no-host', retryable: false },
      /passphrase is wrong/,
    );
    await pool.ready();
    t.strictSame(statesOf(pool), { good: 'ready', bad: 'closed' });
    const ofBad = changes.filter(({ host }) => host === 'bad');
    t.strictSame(
      ofBad.map(({ to, error }) => [to, error.reason]),
      [['closed', 'config']],
    );
    pool.update([entry('bad', 'right')]);
    t.equal(await roundTrip(await pool.host('bad').dial(echo.address)), 'hello');
  },
);
