import { isError } from '../../fixtures/scene.js';
import { scene } from '../model/scene.js';
import { HANGING_NAME, PORTS, SLOW_TARGET_MS } from '../model/world.js';

const deadlines = { waitMs: 300 };

async function takeDown({ world, wait }) {
  await wait(100);
  for (const connection of world.connections) {
    world.modes.set(connection.host, 'down');
    connection.reset();
  }
}

scene('waitMs ends a dial that no host can take', { hosts: ['a', 'b'], deadlines }, async (play) => {
  const { t, dial, wait } = play;
  await takeDown(play);
  const dials = [dial(), dial(undefined, { timeoutMs: 60_000 })];
  await wait(290);
  t.same(dials, [{}, {}]);
  await wait(30);
  for (const { error } of dials) isError(t, error, { reason: 'no-host', phase: 'wait' }, /within 300 ms/);
});

for (const target of ['192.0.2.1', 'db.test']) {
  const options = { deadlines, tunnels: { min: 2 } };
  scene(`and one to ${target} whose tunnels are all silent`, options, async ({ t, world, dial, wait }) => {
    await wait(5000);
    world.modes.set('a', 'stuck');
    for (const connection of world.connections) connection.silence();
    const late = dial(target);
    await wait(850);
    isError(t, late.error, { reason: 'no-host' }, /gone silent/);
  });
}

scene('and one that waits for room', { deadlines, limits: { socketsPerHost: 1 } }, async (play) => {
  const { t, dial, wait } = play;
  const [, second] = [dial(), dial()];
  await wait(320);
  isError(t, second.error, { reason: 'timeout', phase: 'wait' }, /socketsPerHost/);
});

scene('a slow target keeps its time, also after a wait', { deadlines }, async ({ t, dial, wait }) => {
  const [slow, never] = [PORTS.slow, PORTS.never].map((port) => dial(undefined, { port }));
  await wait(SLOW_TARGET_MS + 100);
  t.equal(slow.socket?.via, 'a');
  await wait(28_000);
  t.same(never, {});
  await wait(1000);
  isError(t, never.error, { reason: 'timeout', phase: 'channel' });
});

scene('and so does a name that the host is slow to resolve', { deadlines }, async ({ t, dial, wait }) => {
  await wait(100);
  const slow = dial(HANGING_NAME);
  await wait(13_000);
  t.same([slow.error, slow.socket?.via], [undefined, 'a']);
});

scene('without it, a dial waits for all of its timeoutMs', {}, async (play) => {
  const { t, dial, wait } = play;
  await takeDown(play);
  const patient = dial(undefined, { timeoutMs: 60_000 });
  await wait(59_000);
  t.same(patient, {});
});

const hosts = [300, 900].map((waitMs, index) => ({
  host: 'ab'[index],
  name: 'ab'[index],
  deadlines: { waitMs },
}));
scene("a dial goes by its hosts' entries, and by the longest", { hosts }, async (play) => {
  const { t, pool, dial, wait } = play;
  await takeDown(play);
  const dials = [dial(undefined, { through: pool.host('a') }), dial()];
  await wait(1000);
  t.match(dials, [{ error: { message: /within 300 ms/ } }, { error: { message: /within 900 ms/ } }]);
});

scene('it holds in a pool with no host', { hosts: [], deadlines }, async ({ t, dial, wait }) => {
  const early = dial();
  await wait(320);
  isError(t, early.error, { reason: 'no-host' });
});

scene(
  'on demand, each call has its own',
  { onDemand: true, maxHosts: 1, deadlines: { waitMs: 900 } },
  async (play) => {
    const { t, world, pool, dial, wait } = play;
    world.modes.set('a', 'stuck');
    const through = (key, entry) =>
      dial(undefined, { through: pool.host(key, { host: 'a.test', ...entry }) });
    const calls = [through('a'), through('a', { deadlines }), through('b', { deadlines })];
    const greedy = through('a', { deadlines: { waitMs: 5000 } });
    await wait(1000);
    t.match(
      calls.map(({ error }) => error?.message),
      [/no tunnel within 900 ms/, /no tunnel within 300 ms/, /no place came free within 300 ms/],
    );
    isError(t, greedy.error, { reason: 'config', option: 'deadlines.waitMs' });
  },
);
