// A host that stops answering altogether, so that no fresh tunnel to it can show the old one to be lost.
import { isError } from '../../fixtures/scene.js';
import { scene } from '../model/scene.js';
import { PORTS } from '../model/world.js';

const TWO = { hosts: ['a', 'b'], keepalive: { replacedMs: 500 } };
const LOST = [{ reason: 'lost', phase: 'keepalive' }, /replacedMs/];

function kill(world, ...names) {
  for (const name of names) {
    world.modes.set(name, 'stuck');
    for (const connection of world.on(name)) connection.silence();
  }
}

scene('an answer from another host shows it to be dead', TWO, async ({ t, world, dial, wait }) => {
  const kept = dial(undefined, { hosts: ['a'] });
  await wait(5000);
  kill(world, 'a');
  kept.socket.write('query');
  await wait(800);
  isError(t, kept.error, ...LOST);
});

scene('also if that host has no room', { ...TWO, limits: { socketsPerHost: 1 } }, async (play) => {
  const { t, world, dial, wait } = play;
  const [kept] = ['a', 'b'].map((name) => dial(undefined, { hosts: [name] }));
  await wait(5000);
  kill(world, 'a');
  kept.socket.write('query');
  await wait(800);
  isError(t, kept.error, ...LOST);
});

scene('dead and idle hosts do not hide a live one', { ...TWO, hosts: [...'abcd'] }, async (play) => {
  const { t, world, dial, wait } = play;
  const kept = dial(undefined, { hosts: ['a'] });
  await wait(5000);
  kill(world, 'a', 'b', 'c');
  kept.socket.write('query');
  await wait(1800);
  isError(t, kept.error, ...LOST);
});

scene('a host that comes up later counts too', TWO, async ({ t, world, pool, dial, wait }) => {
  pool.update(['a']);
  const kept = dial();
  await wait(5000);
  kill(world, 'a');
  kept.socket.write('query');
  await wait(3000);
  t.equal(kept.error, undefined);
  pool.update(['a', 'b']);
  await wait(850);
  isError(t, kept.error, ...LOST);
});

scene(
  'when no host answers, sockets outlast the outage, and idle hosts are left alone',
  TWO,
  async (play) => {
    const { t, world, dial, wait } = play;
    const kept = dial(undefined, { hosts: ['a'] });
    await wait(2000);
    const tried = new Set();
    world.onAttempt = ({ name }) => tried.add(name);
    kill(world, 'a', 'b');
    kept.socket.write('query');
    await wait(8000);
    for (const connection of world.connections) connection.speak();
    await wait(5000);
    t.same([kept.error, [...tried]], [undefined, ['a']]);
  },
);

for (const [options, outageMs] of [
  [TWO, 3000],
  [{ hosts: TWO.hosts }, 13_000],
]) {
  scene(
    `after ${outageMs} ms with no network, a host need not be the first to answer`,
    options,
    async (play) => {
      const { t, world, dial, wait } = play;
      const kept = dial(undefined, { hosts: ['a'] });
      await wait(2000);
      kill(world, 'a', 'b');
      kept.socket.write('query');
      await wait(outageMs);
      for (const name of ['b', 'a']) {
        for (const connection of world.on(name)) connection.speak();
        await wait(300);
      }
      await wait(30_000);
      t.equal(kept.error, undefined);
    },
  );
}

scene('a download that stops is noticed', TWO, async ({ t, world, dial, wait }) => {
  const kept = dial(undefined, { hosts: ['a'] });
  await wait(5000);
  kept.socket.write('query');
  await wait(20);
  kill(world, 'a');
  await wait(1500);
  isError(t, kept.error, ...LOST);
});

for (const waitedMs of [300, 1500, 5000, 12_000, 16_000, 600_000]) {
  scene(`so is a socket that has waited ${waitedMs} ms for its reply`, TWO, async (play) => {
    const { t, world, dial, wait } = play;
    const kept = dial(undefined, { hosts: ['a'], port: PORTS.reading });
    await wait(5000);
    kept.socket.write('query');
    await wait(waitedMs);
    kill(world, 'a');
    await wait(Math.min(waitedMs, 16_000) + 1200);
    isError(t, kept.error, ...LOST);
  });
}

scene('the end of traffic costs one ping, and none without a socket', {}, async (play) => {
  const { t, world, dial, wait } = play;
  const kept = dial();
  await wait(5000);
  const [connection] = world.connections;
  const pingsAfter = async (act) => {
    const before = connection.pings;
    act();
    await wait(14_000);
    return connection.pings - before;
  };
  t.equal(await pingsAfter(() => kept.socket.write('query')), 1);
  t.equal(await pingsAfter(() => kept.socket.once('data', () => kept.socket.destroy()).write('query')), 0);
});

for (const [name, port] of [
  ['no socket', PORTS.refusing],
  ['an idle socket', PORTS.open],
  ['a socket that waits for its reply', PORTS.reading],
]) {
  scene(`with ${name}, only keepalive pings and wakes the process`, {}, async (play) => {
    const { t, world, clock, dial, wait } = play;
    const kept = dial(undefined, { port });
    await wait(100);
    kept.socket?.write('query');
    await wait(60_000);
    const [connection] = world.connections;
    const { pings } = connection;
    let wakes = 0;
    for (; connection.pings < pings + 10; wakes++) await clock.nextAsync();
    // Nine of these are the host's replies.
    t.equal(wakes, 19);
  });
}

scene('a host that is slow to start a session is not judged by another', TWO, async (play) => {
  const { t, world, dial, wait } = play;
  world.onLogin = (connection) => connection.host === 'a' && connection.hold(20_000);
  const first = dial(undefined, { hosts: ['a'] });
  await wait(21_000);
  t.equal(first.socket?.via, 'a');
});

scene(
  "on demand, another tenant's host proves nothing",
  { onDemand: true, keepalive: TWO.keepalive },
  async (play) => {
    const { t, world, pool, dial, wait } = play;
    const [kept] = ['a', 'b'].map((key) => dial(undefined, { through: pool.host(key, `${key}.test`) }));
    await wait(2000);
    const [other] = world.on('b');
    const { pings } = other;
    kill(world, 'a');
    kept.socket.write('query');
    await wait(8000);
    t.same([kept.error, other.pings], [undefined, pings]);
  },
);

scene('the ping after traffic stops does not vouch for a kept socket', TWO, async (play) => {
  const { t, world, dial, wait } = play;
  const kept = dial(undefined, { hosts: ['a'] });
  await wait(1500);
  kill(world, 'a');
  const verdict = kept.socket.confirmAlive();
  await wait(600);
  t.equal(await verdict, false);
});
