import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { createOnDemandPool } from 'tunnelpool';
import { needs } from '../../fixtures/needs.js';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, named, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { record, rejection, until, within } from '../../fixtures/waits.js';

const limitedTo = (t, limit) => own(t, startSshd({ flavour: 'openssh', config: [`MaxSessions ${limit}`] }));
const single = await limitedTo(t, 1);
const patient = { deadlines: { dialMs: NEVER_MS } };
const numbers = (count) => Array.from({ length: count }, (_, index) => index);
const remotesOf = async (t, sshd, options) => ({
  tunnel: await tunnelTo(t, sshd, options),
  pool: poolOf(t, sshd, { hosts: named({ a: sshd }), ...options }).host('a'),
  onDemand: onDemandPoolOf(t, sshd, options).host('a', sshd.address),
});

function onDemandPoolOf(t, sshd, options) {
  const pool = createOnDemandPool({ ...sshd.options, allowAddress: () => true, ...options });
  t.teardown(() => pool.close({ drainMs: 0 }));
  return pool;
}

/** Asks for all at once, and gives their numbers in the order in which they ran. */
async function runAtOnce(remote, count) {
  const file = join(tempDir(), 'runs');
  await Promise.all(numbers(count).map((n) => remote.exec(`echo ${n} >> ${file}`)));
  return readFileSync(file, 'utf8').trim().split('\n').map(Number);
}

for (const flavour of ['openssh', 'openssh-10', 'dropbear']) {
  const options = flavour === 'openssh-10' ? needs.openssh10 : {};
  t.test(`30 commands at once each run once on ${flavour}`, options, async (t) => {
    const sshd = await own(t, startSshd({ flavour }));
    for (const [name, remote] of Object.entries(await remotesOf(t, sshd)))
      t.strictSame(
        (await runAtOnce(remote, 30)).sort((a, b) => a - b),
        numbers(30),
        name,
      );
  });
}

t.test('long commands run side by side, past 10 where the host allows it', async (t) => {
  for (const sshd of [await limitedTo(t, 15), await own(t, startSshd({ flavour: 'dropbear' }))]) {
    const tunnel = await tunnelTo(t, sshd);
    const cats = await Promise.all(numbers(15).map(() => tunnel.spawn('cat')));
    const echoes = await Promise.all(cats.map(({ stdin, stdout }, n) => (stdin.end(`${n}`), text(stdout))));
    t.strictSame(echoes.map(Number), numbers(15), sshd.flavour);
  }
});

t.test('the first to come is served first, also behind hostNoDelay', async (t) => {
  for (const [name, remote] of Object.entries(await remotesOf(t, single, { hostNoDelay: true })))
    t.strictSame(await runAtOnce(remote, 12), numbers(12), name);
});

t.test('commands that follow each other at the limit never fail', async (t) => {
  for (const limit of [1, 2]) {
    const tunnel = await tunnelTo(t, await limitedTo(t, limit));
    const worker = async () => {
      for (const n of numbers(15)) t.equal((await tunnel.exec(`exit ${n}`)).exitCode, n);
    };
    await Promise.all(numbers(limit).map(worker));
  }
});

t.test('a host that allows no session fails every command at once', async (t) => {
  for (const remote of Object.values(await remotesOf(t, await limitedTo(t, 0), patient))) {
    const refused = { reason: 'target-prohibited', retryable: false };
    await Promise.all(numbers(12).map(() => fails(t, remote.exec('true'), refused, /MaxSessions/)));
    await fails(t, remote.spawn('true'), refused);
  }
});

t.test('a wait ends with its signal or its deadline, and then the command never runs', async (t) => {
  for (const remote of Object.values(await remotesOf(t, single, { deadlines: { dialMs: 2000 } }))) {
    const holder = await remote.spawn('cat', { timeoutMs: NEVER_MS });
    const file = join(tempDir(), 'runs');
    const controller = new AbortController();
    const aborted = rejection(
      remote.spawn(`echo aborted >> ${file}`, { signal: controller.signal, timeoutMs: NEVER_MS }),
    );
    const late = [{ timeoutMs: 1500 }, {}].map((options) =>
      fails(
        t,
        remote.exec(`echo late >> ${file}`, options),
        { reason: 'timeout', phase: 'wait', retryable: true },
        /turn did not come.*the 1 in use. See MaxSessions/,
      ),
    );
    const last = remote.exec(`echo last >> ${file}; cat ${file}`, { timeoutMs: NEVER_MS });
    await Promise.all(late);
    controller.abort('enough');
    t.equal(await aborted, 'enough');
    holder.stdin.end();
    t.equal((await within(last, 'the last command')).stdout, 'last\n');
  }
});

t.test('a command that was given up keeps its place until it ends', async (t) => {
  const tunnel = await tunnelTo(t, single);
  const [controller, file] = [new AbortController(), join(tempDir(), 'runs')];
  const line = `trap '' TERM; echo up; cat; sleep 0.3; echo stubborn > ${file}`;
  const stubborn = await tunnel.spawn(line, { signal: controller.signal });
  await until(() => stubborn.stdout.read());
  controller.abort();
  t.equal((await tunnel.exec(`cat ${file}`)).stdout, 'stubborn\n');
});

t.test('an open that was given up leaves its place to the next command', async (t) => {
  const tunnel = await tunnelTo(t, single);
  const controller = new AbortController();
  const gone = rejection(tunnel.exec('true', { signal: controller.signal }));
  controller.abort();
  t.equal((await tunnel.exec('echo next')).stdout, 'next\n');
  await gone;
});

t.test('a close fails the commands that wait, and drains the one that runs', async (t) => {
  const tunnel = await tunnelTo(t, single, patient);
  const holder = await tunnel.spawn('cat');
  const waiting = fails(t, tunnel.exec('true'), { reason: 'closed' });
  await tunnel.ping();
  const closed = tunnel.close({ drainMs: NEVER_MS });
  await waiting;
  holder.stdin.end();
  await within(closed, 'the drain');
  t.equal((await holder.exited).exitCode, 0);
});

t.test('in a pool, a wait harms neither the tunnel nor the host', async (t) => {
  const [relay, echo] = [await own(t, startRelay(single)), await own(t, startEcho())];
  const pool = poolOf(t, single, { hosts: named({ a: relay }), hedgeMs: 400 });
  const holder = await pool.host('a').spawn('cat');
  const states = record(pool, 'state');
  await fails(t, pool.host('a').exec('true', { timeoutMs: 2200 }), { phase: 'wait' });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
  t.strictSame([states, pool.status()[0].lastError, relay.connections.length], [[], undefined, 1]);

  const waiting = pool.host('a').exec('echo moved');
  relay.reset();
  await fails(t, holder.exited, { reason: 'lost' });
  t.equal((await waiting).stdout, 'moved\n', 'a command that waits moves to the next tunnel');
});

t.test("a command takes the first place that any of its host's tunnels frees", async (t) => {
  const pool = poolOf(t, single, { hosts: named({ a: single }), tunnels: { min: 2 } });
  await until(() => pool.status()[0].tunnels === 2);
  const host = pool.host('a');
  const holders = [await host.spawn('cat'), await host.spawn('cat')];
  const runs = runAtOnce(host, 6);
  holders[1].stdin.end();
  t.strictSame((await within(runs, 'the commands')).sort(), numbers(6));
  t.has(pool.status()[0], { tunnels: 2, sockets: 1 });
});

t.test('commands that wait move to a tunnel that joins later', async (t) => {
  let logins = 0;
  let admit;
  const admitted = new Promise((resolve) => (admit = resolve));
  const auth = async () => (logins++ > 0 && (await admitted), single.options.auth);
  const pool = poolOf(t, single, { hosts: named({ a: single }), tunnels: { min: 2 }, auth, ...patient });
  const host = pool.host('a');
  await host.spawn('cat');
  const runs = runAtOnce(host, 3);
  await fails(t, host.exec('true', { timeoutMs: 1500 }), { phase: 'wait' });
  admit();
  t.strictSame(await within(runs, 'the commands'), numbers(3));
});

t.test("30 commands at once fit the default limit of each of a host's tunnels", async (t) => {
  const sshd = await own(t, startSshd({ flavour: 'openssh' }));
  const pool = poolOf(t, sshd, { hosts: named({ a: sshd }), tunnels: { min: 3 } });
  const cats = await Promise.all(numbers(30).map(() => pool.host('a').spawn('cat')));
  const echoes = await Promise.all(cats.map(({ stdin, stdout }, n) => (stdin.end(`${n}`), text(stdout))));
  t.strictSame(echoes.map(Number), numbers(30));
  await until(() => pool.status()[0].sockets === 0);
});

t.test('an on-demand host keeps its place while a command runs or waits', async (t) => {
  const pool = onDemandPoolOf(t, single, { maxHosts: 1, ...patient });
  const [a, b] = ['a', 'b'].map((key) => pool.host(key, single.address));
  const holder = await a.spawn('cat');
  const waiting = a.exec('echo waited');
  await fails(t, b.exec('true', { timeoutMs: 500 }), { phase: 'wait' }, /maxHosts/);
  const next = b.exec('echo next');
  holder.stdin.end('held');
  t.strictSame(
    [await text(holder.stdout), (await waiting).stdout, (await within(next, 'a place')).stdout],
    ['held', 'waited\n', 'next\n'],
  );
});
