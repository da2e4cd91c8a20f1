import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, named, NEVER_MS, own, poolOf } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall, startSynDropper } from '../../fixtures/stalls.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';
import { rejection } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

t.test('past socketsPerHost dials wait, first come first served', async (t) => {
  const pool = poolOf(t, sshd, { limits: { socketsPerHost: 1 } });
  const first = await pool.dial(echo.address);
  const order = [];
  const waiting = [1, 2, 3, 4].map(async (n) => {
    const socket = await pool.dial(echo.address);
    order.push([n, pool.status()[0].sockets]);
    await roundTrip(socket);
  });
  await fails(
    t,
    pool.dial(echo.address, { timeoutMs: 200 }),
    { phase: 'wait', retryable: true },
    /socketsPerHost/,
  );
  t.strictSame(order, []);
  first.destroy();
  await Promise.all(waiting);
  t.strictSame(order, [
    [1, 1],
    [2, 1],
    [3, 1],
    [4, 1],
  ]);
});

t.test('a full host is passed over for one with room', async (t) => {
  const pool = poolOf(t, sshd, {
    hosts: named({ a: sshd, b: sshd }),
    route: () => ['a', 'b'],
    limits: { socketsPerHost: 1 },
  });
  await pool.ready({ count: 2 });
  const [one, two] = [await pool.dial(echo.address), await pool.dial(echo.address)];
  t.strictSame([one.via, two.via], ['a', 'b']);
  const third = pool.dial(echo.address);
  two.destroy();
  t.equal((await third).destroy().via, 'b', 'a waiting dial takes whichever frees up');
  one.destroy();
});

t.test('a slot comes back however its dial or socket ended', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const slow = await own(t, startSynDropper());
  const pool = poolOf(t, sshd, { hosts: [relay.address], limits: { socketsPerHost: 1 } });
  await rejection(pool.dial(`127.0.0.1:${await freePort()}`));
  await rejection(pool.dial(slow.address, { timeoutMs: 50 }));
  await rejection(pool.dial(slow.address, { signal: AbortSignal.timeout(50) }));
  const socket = await pool.dial(echo.address);
  await rejection(pool.dial(echo.address, { timeoutMs: 50 }));
  relay.reset();
  await rejection(readText(socket));
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('past waitingDials a dial is refused at once, until there is room again', async (t) => {
  const pool = poolOf(t, sshd, { hosts: [], limits: { waitingDials: 2 } });
  const controller = new AbortController();
  const [leaver, stayer] = [
    rejection(pool.dial(echo.address, { signal: controller.signal })),
    pool.dial(echo.address),
  ];
  await fails(
    t,
    pool.dial(echo.address, { timeoutMs: NEVER_MS }),
    { reason: 'overloaded', code: 'ENOBUFS', retryable: true },
    /waitingDials/,
  );
  controller.abort();
  await leaver;
  const newcomer = pool.dial(echo.address);
  pool.update([sshd.address]);
  for (const socket of await Promise.all([stayer, newcomer])) t.equal(await roundTrip(socket), 'hello');
});

t.test('timed-out attempts and dials leave no descriptor, timer or listener', async (t) => {
  const stuck = await own(t, startStall('silence'));
  const script = runScript(
    sshd,
    `
    const { readdirSync } = await import('node:fs');
    const { getEventListeners } = await import('node:events');
    const { signal } = new AbortController();
    const pool = createPool({ ...login, hosts: [input.host], keepalive: { intervalMs: input.never } });
    async function round() {
      const attempts = Array.from({ length: 8 }, () => connect(input.stuck, { ...login, signal, deadlines: { versionMs: 10 } }).catch(() => {}));
      await Promise.all(attempts);
      const socket = await pool.dial(input.target, { signal });
      await once(socket.setTimeout(input.never).resume().end('x'), 'close');
      await pool.host('absent').dial(input.target, { signal, timeoutMs: 1 }).catch(() => {});
    }
    async function count() {
      await new Promise((resolve) => setTimeout(resolve, 500));
      return [readdirSync('/dev/fd').length, process.getActiveResourcesInfo().length, getEventListeners(signal, 'abort').length];
    }
    await round();
    const before = await count();
    for (let i = 0; i < 30; i++) await round();
    console.log(JSON.stringify({ before, after: await count() }));
    await pool.close();`,
    { host: sshd.address, stuck: stuck.address, target: echo.address, never: NEVER_MS },
  );
  const { code, stdout, stderr } = await script.ended();
  t.strictSame([code, stderr], [0, '']);
  const { before, after } = JSON.parse(stdout);
  t.strictSame(after, before);
});

t.test('an idle pool runs no timer between pings', async (t) => {
  const script = runScript(
    sshd,
    `
    const { createHook } = await import('node:async_hooks');
    const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
    const pool = createPool({ ...login, hosts: [input.host], keepalive: { intervalMs: input.never } });
    await once((await pool.dial(input.target)).resume().end(), 'close');
    await sleep(1000);
    let wakeUps = 0;
    const hook = createHook({ before: () => wakeUps++ }).enable();
    await sleep(1500);
    hook.disable();
    console.log(wakeUps);
    await pool.close();`,
    { host: sshd.address, target: echo.address, never: NEVER_MS },
  );
  const { stdout } = await script.ended();
  t.ok(parseInt(stdout) <= 4, `callbacks in 1.5 s, the script's own sleep included: ${stdout}`);
});

t.test('a tunnel with too many abandoned opens fails no dial of the pool', async (t) => {
  const pool = poolOf(t, sshd);
  await pool.ready();
  const giveUp = new AbortController();
  const abandoned = Array.from({ length: 800 }, () =>
    rejection(pool.dial('127.0.0.1:1', { signal: giveUp.signal })),
  );
  giveUp.abort();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  await Promise.all(abandoned);
});

t.test('a slot is free in the instant in which its socket is destroyed', async (t) => {
  const limits = { socketsPerHost: 1, waitingDials: 0 };
  const pool = poolOf(t, sshd, { limits });
  await pool.ready();
  (await pool.dial(echo.address)).destroy();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});
