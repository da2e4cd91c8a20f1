// Hosts that stand still for many seconds, under the default deadlines and on a fake clock.
import { isError } from '../../fixtures/scene.js';
import { scene } from '../model/scene.js';
import { HANGING_NAME } from '../model/world.js';

const mostIn30s = (times) =>
  Math.max(...times.map((from) => times.filter((at) => at >= from && at <= from + 30_000).length));

const MUTE = {
  'answers nothing': (connection) => connection.silence(),
  'answers one ping': (connection) => {
    connection.open = () => {};
    setTimeout(() => connection.state === 'up' && connection.silence(), 6);
  },
};
for (const [how, onLogin] of Object.entries(MUTE)) {
  for (const options of [{}, { deadlines: { dialMs: 1000 } }, { tunnels: { min: 4 } }]) {
    scene(
      `a host that logs in and ${how} gets few logins, with ${JSON.stringify(options)}`,
      options,
      async ({ t, world, pool, logins, dial, wait }) => {
        world.onLogin = onLogin;
        for (let step = 0; step < 600; step++) {
          dial();
          await wait(200);
          if (step === 25 && !options.tunnels)
            t.match(pool.status()[0].lastError?.message, /answer(s|ed) nothing/);
        }
        t.ok(logins.length > 8 && mostIn30s(logins) <= 6, `logins at ${logins}`);
      },
    );
  }
}

scene('one that nobody dials is lost after dialMs', {}, async ({ t, world, pool, wait }) => {
  world.onLogin = MUTE['answers nothing'];
  await wait(31_000);
  isError(t, pool.status()[0].lastError, { reason: 'lost', phase: 'keepalive' }, /answered nothing for 30 s/);
});

for (const heldMs of [25_000, 29_000]) {
  scene(
    `a host that holds each new session for ${heldMs} ms serves its dials`,
    {},
    async ({ t, world, dial, wait }) => {
      world.onLogin = (connection) => connection.hold(heldMs);
      const dials = [];
      for (let second = 0; second < 40; second++) {
        dials.push(dial());
        await wait(1000);
      }
      t.same(
        dials.filter(({ socket, error }) => !socket || error),
        [],
      );
      t.ok(dials[0].at < heldMs + 100, 'the first as soon as it could');
      await wait(60_000);
      t.equal(world.connections.size, 1, 'and the other logins are closed');
    },
  );
}

for (const idleMs of [100, 14_500]) {
  scene(`a lookup that hangs, after ${idleMs} ms of quiet, cuts no socket`, {}, async ({ t, dial, wait }) => {
    const kept = dial();
    await wait(idleMs);
    const named = dial(HANGING_NAME);
    await wait(20_000);
    t.same([kept.error, named.error, named.socket.via], [undefined, undefined, 'a']);
  });
}

scene(
  'a name that another tunnel has resolved excuses no silence',
  { keepalive: { replacedMs: 500 } },
  async ({ t, world, dial, wait }) => {
    const kept = dial('db.test');
    await wait(100);
    for (const connection of world.connections) connection.silence();
    dial('db.test');
    await wait(1500);
    isError(t, kept.error, { reason: 'lost' }, /replacedMs/);
  },
);

scene('a lookup excuses a dead tunnel for 25 s at most', {}, async ({ t, world, dial, wait }) => {
  const kept = dial();
  await wait(100);
  for (const connection of world.connections) connection.silence();
  dial('db.test', { timeoutMs: 100 });
  await wait(26_000);
  isError(t, kept.error, { reason: 'lost' });
});

scene('a lookup that hangs holds up no dial to an address', {}, async ({ t, pool, dial, wait }) => {
  dial();
  await wait(100);
  dial(HANGING_NAME);
  await wait(1500);
  const next = dial();
  await wait(100);
  t.same([next.socket?.via, pool.status()[0].lastError], ['a', undefined]);
});

scene(
  'a short dialMs does not lock a slow host out',
  { deadlines: { dialMs: 2000 } },
  async ({ t, world, dial, wait }) => {
    world.onLogin = (connection) => connection.hold(3000);
    await wait(10_000);
    const late = dial();
    await wait(100);
    t.equal(late.socket?.via, 'a');
  },
);

scene('close waits for a login that is no longer needed', {}, async ({ t, world, pool, dial, wait }) => {
  await wait(100);
  const [first] = world.connections;
  first.silence();
  dial();
  while (world.attempts.size === 0) await wait(1);
  first.speak();
  let isEnding = false;
  world.onLogin = (connection) => {
    connection.end = () =>
      new Promise((resolve) => (isEnding = setTimeout(() => resolve(connection.destroy()), 200)));
  };
  while (!isEnding) await wait(1);
  const left = pool.close({ drainMs: 0 }).then(() => world.connections.size);
  await wait(1000);
  t.equal(await left, 0);
});

const SIX = ['a', 'b', 'c', 'd', 'e', 'f'];
for (const [timeoutMs, pauseMs, allowed] of [
  [30_000, 0, 1],
  [10_000, 60_000, 2],
  [30_000, 600_000, 1],
  [200, 0, 5],
  [1000, 120_000, 5],
]) {
  scene(
    `five hosts that sit on every open do not hide the sixth from dials of ${timeoutMs} ms, ${pauseMs} ms apart`,
    { hosts: SIX, route: () => SIX },
    async ({ t, world, dial, wait }) => {
      for (const name of SIX.slice(0, 5)) world.sicknesses.set(name, 'mute');
      await wait(100);
      let last;
      for (let count = 0; count <= allowed && !last?.socket; count++) {
        last = dial(undefined, { timeoutMs });
        await wait(timeoutMs + pauseMs + 1);
      }
      t.equal(last.socket?.via, 'f');
    },
  );
}

for (const [serverVersion, tunnels] of [
  ['SSH-2.0-OpenSSH_10.0', 2],
  ['SSH-2.0-dropbear_2022.83', 2],
  ['SSH-2.0-Cisco-1.25', 1],
]) {
  scene(
    `an upload to ${serverVersion} leads to ${tunnels} logins`,
    {},
    async ({ t, world, logins, dial, wait }) => {
      world.serverVersion = serverVersion;
      const bulk = dial();
      await wait(100);
      for (let step = 0; step < 10; step++) {
        bulk.socket.write(Buffer.alloc(2 ** 22));
        await wait(50);
      }
      t.equal(logins.length, tunnels);
    },
  );
}
