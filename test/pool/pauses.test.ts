// Every deadline here is shorter than the pause, and long enough for a busy machine.
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { connect } from 'tunnelpool';
import { startRelay } from '../fixtures/relay.js';
import { blockFor, fails, MiB, own, poolOf } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';
import { startEcho, startSource } from '../fixtures/targets.js';
import { nextEvent, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const [DEADLINE_MS, PAUSE_MS] = [1500, 2500];
const options = {
  deadlines: Object.fromEntries(
    ['resolve', 'connect', 'version', 'handshake', 'auth', 'dial'].map((phase) => [
      `${phase}Ms`,
      DEADLINE_MS,
    ]),
  ),
  keepalive: { intervalMs: 100, timeoutMs: DEADLINE_MS },
  hedgeMs: DEADLINE_MS / 2,
  // So that a second connection can only be a replacement.
  tunnels: { max: 1 },
};

const isStopped = (pid) => /\) T /.test(readFileSync(`/proc/${pid}/stat`, 'utf8'));

/** Hosts that wait at each point of a tunnel's life when the pause begins, and are answered during it. */
async function pauseEverywhere(t, how) {
  const points = ['resolve', 'version', 'handshake', 'auth', 'idle', 'ping', 'open', 'probe', 'download'];
  const relays = {};
  for (const point of points) {
    const stallAt = ['version', 'handshake', 'auth'].includes(point) ? point : undefined;
    relays[point] = await own(t, startRelay(sshd, { stallAt, delayMs: 5 }));
  }
  const source = await own(t, startSource(MiB));
  const script = runScript(
    sshd,
    `
    const { createInterface } = await import('node:readline');
    const orders = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
    const reach = async (step) => (console.log(step), await orders.next());
    const use = async (dialer, to) => {
      let bytes = 0;
      for await (const chunk of (await dialer.dial(to)).end('x')) bytes += chunk.length;
      return bytes;
    };
    const trouble = [];
    const pools = {};
    const start = async (point, more) => {
      const pool = (pools[point] = createPool({ ...login, ...input.options, hosts: [input.hosts[point]], ...more }));
      pool.on('state', ({ to, error }) => to === 'backoff' && trouble.push(point + ': ' + error.message));
      await pool.ready({ timeoutMs: 60000 });
    };
    for (const point of ['idle', 'ping', 'open', 'download']) await start(point);
    const probe = ({ dialer }) => use(dialer, input.echo);
    await start('probe', { healthCheck: { probe, intervalMs: 50, timeoutMs: input.deadlineMs, failures: 1 } });
    const download = await pools.download.dial(input.source);
    await reach('ready');

    let resolve;
    const lookup = (_name, _options, callback) => (resolve = () => callback(null, [{ address: '127.0.0.1', family: 4 }]));
    const work = [
      start('resolve', { lookup, hosts: [input.hosts.resolve.replace('127.0.0.1', 'node.test')] }),
      ...['version', 'handshake', 'auth'].map((point) => start(point)),
      use(pools.open, input.echo),
      download.toArray().then((chunks) => Buffer.concat(chunks).length === 2 ** 20 || trouble.push('short download')),
    ];
    await reach('waiting');
    console.log('pausing');
    if (input.how === 'SIGSTOP') process.kill(process.pid, 'SIGSTOP');
    else Atomics.wait(new Int32Array(new SharedArrayBuffer(4)), 0, 0, input.pauseMs);
    setTimeout(resolve, 20);
    await Promise.all(work);
    for (const pool of Object.values(pools)) await use(pool, input.echo);
    console.log(JSON.stringify(trouble));
    await Promise.all(Object.values(pools).map((pool) => pool.close()));
    process.stdin.destroy();`,
    {
      how,
      options,
      pauseMs: PAUSE_MS,
      deadlineMs: DEADLINE_MS,
      echo: echo.address,
      source: source.address,
      hosts: Object.fromEntries(points.map((point) => [point, relays[point].address])),
    },
  );
  relays.download.link.stallAfterBytes = MiB / 2;

  await script.printed('ready');
  for (const point of ['ping', 'open', 'probe']) relays[point].forget();
  script.child.stdin.write('\n');
  const held = points.filter((point) => !['resolve', 'idle'].includes(point));
  await until(() => held.every((point) => relays[point].connections.length));
  await within(Promise.all(held.map((point) => relays[point].connections[0].stalled)), 'each to wait');
  script.child.stdin.write('\n');
  await script.printed('pausing');
  if (how === 'SIGSTOP') await until(() => isStopped(script.child.pid));
  for (const point of points) relays[point].resume();
  await sleep(PAUSE_MS);
  script.child.kill('SIGCONT');

  t.strictSame(await script.ended(), { code: 0, stdout: 'ready\nwaiting\npausing\n[]\n', stderr: '' });
  t.strictSame(
    points.filter((point) => relays[point].connections.length !== 1),
    [],
    'no tunnel was replaced',
  );
}

t.test("a blocked event loop evicts no one, at any point of a tunnel's life", (t) =>
  pauseEverywhere(t, 'block'),
);
t.test("SIGSTOP evicts no one, at any point of a tunnel's life", (t) => pauseEverywhere(t, 'SIGSTOP'));

t.test('a pause right after the TCP connect is begun fails nothing', async (t) => {
  const pool = poolOf(t, sshd, options);
  const attempt = nextEvent(pool, 'attempt');
  await sleep(0);
  blockFor(PAUSE_MS);
  t.equal((await attempt).error, undefined);
});

t.test("a caller's own timeoutMs runs by the wall clock", async (t) => {
  const pool = poolOf(t, sshd, { hosts: [] });
  const waits = [pool.dial(echo.address, { timeoutMs: 1000 }), pool.ready({ timeoutMs: 1000 })];
  const ended = Promise.all(waits.map((wait) => wait.catch((error) => error.reason)));
  await sleep(10);
  blockFor(1100);
  t.strictSame(await Promise.race([ended, sleep(200, 'still waiting')]), ['no-host', 'no-host']);
});

t.test('a stuck peer still times out in a process that is always late', async (t) => {
  const stuck = await own(t, startStall('silence'));
  const hog = setInterval(() => blockFor(100), 1);
  t.teardown(() => clearInterval(hog));
  await fails(t, connect(stuck.address, { ...sshd.options, deadlines: { versionMs: 200 } }), {
    reason: 'timeout',
    phase: 'version',
  });
});
