// Devices that ignore every ping, under the default deadlines and on a fake clock.
import { isError } from '../../fixtures/scene.js';
import { scene } from '../model/scene.js';
import { PORTS } from '../model/world.js';

const ignorePings = (connection) => (connection.ignoresPings = true);

for (const [options, pings] of [
  [{}, 1],
  [{ hosts: ['a', 'b'], keepalive: { replacedMs: 500 } }, 1],
  [{ keepalive: false }, 0],
]) {
  const name = JSON.stringify(options);
  scene(`idle, waiting and kept sockets stay, with ${name}`, options, async (play) => {
    const { t, world, pool, logins, dial, wait } = play;
    world.onLogin = (connection) => connection.host === 'a' && ignorePings(connection);
    const through = pool.host('a');
    const [idle, waiting] = [PORTS.open, PORTS.reading].map((port) => dial(undefined, { through, port }));
    await wait(100);
    const slow = dial(undefined, { through, port: PORTS.slow });
    waiting.socket.write(Buffer.alloc(100_000));
    await wait(300_000);
    t.same([idle.error, waiting.error, slow.error, slow.socket.via], [undefined, undefined, undefined, 'a']);
    t.same([logins.length, world.on('a')[0].pings], [pool.status().length, pings]);
  });

  scene(`one that nobody dials stays, and can reconnect, with ${name}`, options, async (play) => {
    const { t, world, pool, logins, wait } = play;
    world.onLogin = ignorePings;
    await wait(120_000);
    t.equal(logins.length, pool.status().length);
    const [old] = world.on('a');
    let isDone = false;
    pool.reconnect('a').then(() => (isDone = true));
    await wait(6000);
    t.same([isDone, old.state, pool.status()[0].lastError], [true, 'ended', undefined]);
  });
}

scene(
  'a dial that such a host sits on moves to another',
  { hosts: ['a', 'b'], route: () => ['a', 'b'] },
  async (play) => {
    const { t, world, dial, wait } = play;
    world.onLogin = ignorePings;
    await wait(6000);
    world.sicknesses.set('a', 'mute');
    const moved = dial();
    await wait(2000);
    t.equal(moved.socket?.via, 'b');
  },
);

for (const afterMs of [30, 60_000]) {
  scene(
    `one that freezes after ${afterMs} ms loses its idle socket`,
    {},
    async ({ t, world, dial, wait }) => {
      world.onLogin = ignorePings;
      const kept = dial();
      await wait(afterMs);
      for (const connection of world.connections) connection.silence();
      await wait(27_000);
      t.ok(kept.socket);
      isError(t, kept.error, { reason: 'lost', phase: 'keepalive' });
    },
  );
}

scene('a forgotten tunnel to one is replaced', {}, async ({ t, world, dial, wait }) => {
  world.onLogin = ignorePings;
  await wait(6000);
  for (const connection of world.connections) connection.silence();
  const next = dial();
  await wait(1000);
  t.equal(next.socket?.via, 'a');
});

scene(
  'a host with keepalive off is no witness for another',
  { hosts: ['a', { host: 'b', name: 'b', keepalive: false }], keepalive: { replacedMs: 500 } },
  async (play) => {
    const { t, world, dial, wait } = play;
    const kept = dial(undefined, { hosts: ['a'] });
    await wait(6000);
    world.modes.set('a', 'stuck');
    for (const connection of world.connections) connection.silence();
    kept.socket.write('query');
    await wait(5000);
    t.equal(kept.error, undefined);
  },
);

scene('a host whose first reply only comes late keeps its keepalive', {}, async (play) => {
  const { t, world, dial, wait } = play;
  world.onLogin = (connection) => {
    connection.ping = (replied) => {
      delete connection.ping;
      setTimeout(() => connection.ping(replied), 1000);
    };
  };
  const kept = dial();
  await wait(2000);
  for (const connection of world.connections) connection.silence();
  await wait(41_000);
  isError(t, kept.error, { reason: 'lost', phase: 'keepalive' });
});
