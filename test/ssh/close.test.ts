import { once } from 'node:events';
import { rmSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { startRelay } from '../fixtures/relay.js';
import { fails, MiB, NEVER_MS, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { startSynDropper } from '../fixtures/stalls.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededChunks,
  seededDigest,
  startEcho,
  startTarget,
} from '../fixtures/targets.js';
import { until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const CLOSED = { reason: 'closed', code: 'ECANCELED', retryable: false };

// A tunnel and a pool close alike.
const kinds = {
  tunnel: (t, address) => tunnelTo(t, sshd, { address }),
  async pool(t, address) {
    const pool = poolOf(t, sshd, { hosts: [address] });
    await pool.ready();
    return pool;
  },
};

for (const [kind, open] of Object.entries(kinds)) {
  t.test(`a ${kind} drains: open sockets finish, and new dials are refused`, async (t) => {
    const relay = await own(t, startRelay(sshd));
    const dialer = await open(t, relay.address);
    const socket = await dialer.dial(echo.address);
    const closing = dialer.close({ drainMs: NEVER_MS });
    await fails(t, dialer.dial(echo.address), CLOSED);
    t.equal(await roundTrip(socket), 'hello');
    await within(closing, 'close');
    await within(relay.connections[0].clientClosed, 'the host to see it');
    await within(dialer.close(), 'a second close');
  });

  t.test(`a ${kind} cuts what outlasts drainMs, with an error`, async (t) => {
    const dialer = await open(t, sshd.address);
    const reading = fails(t, readText(await dialer.dial(echo.address)), CLOSED);
    const startedAt = performance.now();
    await within(dialer.close({ drainMs: 200 }), 'close', 4000);
    t.ok(performance.now() - startedAt >= 190);
    await reading;
  });

  t.test(`a ${kind}'s second close can shorten the drain`, async (t) => {
    const dialer = await open(t, sshd.address);
    const reading = fails(t, readText(await dialer.dial(echo.address)), CLOSED);
    await within(
      Promise.all([dialer.close({ drainMs: NEVER_MS }), dialer.close({ drainMs: 0 }), reading]),
      'both',
    );
  });

  t.test(`a ${kind}'s drain does not wait for a socket that is or becomes unref'd`, async (t) => {
    const dialer = await open(t, sshd.address);
    const [early, late] = [await dialer.dial(echo.address), await dialer.dial(echo.address)];
    for (const socket of [early, late]) socket.on('error', () => {});
    early.unref();
    const closing = dialer.close({ drainMs: NEVER_MS });
    late.write('the drain has begun');
    await once(late, 'data');
    late.unref();
    await within(closing, 'close');
    await until(() => early.destroyed && late.destroyed);
  });

  t.test(`a ${kind} delivers what was written before its close`, async (t) => {
    const received = [];
    const target = await own(
      t,
      startTarget((socket) => received.push(digestOf(socket).finally(() => socket.end()))),
    );
    const dialer = await open(t, sshd.address);
    (await dialer.dial(target.address)).resume().end(Buffer.concat([...seededChunks(4 * MiB)]));
    await within(dialer.close({ drainMs: NEVER_MS }), 'close');
    t.strictSame(await received[0], seededDigest(4 * MiB));
  });

  t.test(`a ${kind}'s close ends a dial whose open is unanswered`, async (t) => {
    const [dialer, slow] = [await open(t, sshd.address), await own(t, startSynDropper())];
    const dial = fails(t, dialer.dial(slow.address, { timeoutMs: NEVER_MS }), CLOSED);
    await until(() => slow.connecting());
    await within(dialer.close({ drainMs: 50 }), 'close');
    await dial;
  });

  t.test(`a ${kind} is closed by await using`, async (t) => {
    const dialer = await open(t, sshd.address);
    await dialer[Symbol.asyncDispose]();
    await fails(t, dialer.dial(echo.address), CLOSED);
  });

  t.test(`after a black-holed ${kind} is closed, the process exits by itself`, async (t) => {
    const relay = await own(t, startRelay(sshd));
    const script = runScript(
      sshd,
      `
      const options = { ...login, keepalive: { intervalMs: input.never }, deadlines: { dialMs: input.never } };
      const dialer = input.kind === 'pool' ? createPool({ ...options, hosts: [input.host] }) : await connect(input.host, options);
      const socket = await dialer.dial(input.target);
      socket.on('error', (error) => console.log(error.reason)).setTimeout(input.never);
      console.log('open');
      await once(process.stdin.resume(), 'end');
      socket.write(Buffer.alloc(2 ** 24));
      const dial = dialer.dial(input.target).catch(() => {});
      await dialer.close({ drainMs: 400 }).catch(() => {});
      await dial;`,
      { kind, host: relay.address, target: echo.address, never: NEVER_MS },
    );
    await script.printed('open');
    relay.blackHole();
    script.child.stdin.end();
    t.strictSame(await within(script.ended(), 'the exit', 8000), {
      code: 0,
      stdout: 'open\nclosed\n',
      stderr: '',
    });
  });
}

t.test('closed gives no error after a close by the caller', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  await tunnel.close();
  t.equal(await tunnel.closed, undefined);
});

t.test('a command that was given up does not hold up a drain', async (t) => {
  const tunnel = await connect(sshd.address, sshd.options);
  const flag = join(sshd.dir, 'running');
  t.teardown(() => rmSync(flag));
  const stubborn = `trap "" TERM; touch ${flag}; echo more than ten bytes; while [ -e ${flag} ]; do sleep 0.1; done`;
  await t.rejects(tunnel.exec(stubborn, { stdin: 'x', maxBuffer: 10 }), { reason: 'overloaded' });
  await t.resolves(tunnel.close({ drainMs: 2 ** 31 - 1 }));
});

for (const how of ['closes', 'has replaced the tunnel']) {
  t.test(`bytes written before a destroy reach a slow target when the pool ${how}`, async (t) => {
    const received = [];
    const slowly = (socket) =>
      socket.on('data', () => (socket.pause(), setTimeout(() => socket.resume(), 2)));
    const target = await own(
      t,
      startTarget((socket) => received.push(digestOf(slowly(socket)).finally(() => socket.end()))),
    );
    const relay = await own(t, startRelay(sshd));
    const pool = poolOf(t, sshd, { hosts: [relay.address], keepalive: { timeoutMs: NEVER_MS } });
    const socket = await pool.dial(target.address);
    if (how !== 'closes') {
      relay.forget();
      await roundTrip(await pool.dial(echo.address));
      relay.resume();
    }
    await new Promise((resolve) =>
      socket.write(Buffer.concat([...seededChunks(12 * MiB)]), () => resolve(socket.destroy())),
    );
    if (how === 'closes') await within(pool.close({ drainMs: NEVER_MS }), 'close');
    await within(relay.connections[0].clientClosed, 'the tunnel to close');
    t.strictSame(await received[0], seededDigest(12 * MiB));
  });
}
