// A host that is known to refuse a target must not fail the dials that another would serve.
import { isError } from '../../fixtures/scene.js';
import { scene } from '../model/scene.js';
import { PORTS } from '../model/world.js';

const inOrder = (names) => ({ hosts: [...names], route: () => [...names] });

/** Shows the pool that all but the last host refuse what that one reaches. */
async function teach({ t, world, pool, dial, wait }) {
  const names = pool.status().map(({ name }) => name);
  const good = names.pop();
  await wait(100);
  for (const name of names) {
    world.sicknesses.set(name, 'forbidding');
    const lesson = dial(undefined, { hosts: [name, good] });
    await wait(100);
    t.equal(lesson.socket?.destroy().via, good);
  }
}

scene('a dial rides out an outage that outlasts the ejection', inOrder('ab'), async (play) => {
  const { t, world, dial, wait } = play;
  await teach(play);
  world.modes.set('b', 'down');
  for (const connection of world.on('b')) connection.reset();
  await wait(20_000);
  const patient = dial();
  await wait(3000);
  world.modes.clear();
  await wait(8000);
  t.same([patient.error, patient.socket?.via], [undefined, 'b']);
});

scene('and a silence of the good host, on which it has an open already', inOrder('ab'), async (play) => {
  const { t, world, dial, wait } = play;
  await teach(play);
  world.modes.set('b', 'stuck');
  for (const connection of world.on('b')) connection.hold(4000);
  const patient = dial();
  await wait(4100);
  t.same([patient.error, patient.socket?.via], [undefined, 'b']);
});

scene(
  'a good host on which one dial timed out still comes before those that refuse',
  inOrder('abcd'),
  async (play) => {
    const { t, world, dial, wait } = play;
    await teach(play);
    world.sicknesses.set('d', 'mute');
    dial(undefined, { timeoutMs: 100 });
    await wait(200);
    world.sicknesses.delete('d');
    const next = dial();
    await wait(100);
    t.same([next.error, next.socket?.via], [undefined, 'd']);
  },
);

scene(
  'nor do they keep it from ever being tried again',
  inOrder('abcd'),
  async ({ t, world, dial, wait }) => {
    for (const name of 'abc') world.sicknesses.set(name, 'forbidding');
    world.sicknesses.set('d', 'mute');
    await wait(100);
    dial(undefined, { hosts: ['d'], timeoutMs: 100 });
    await wait(200);
    world.sicknesses.delete('d');
    dial();
    await wait(100);
    const next = dial();
    await wait(100);
    t.same([next.error, next.socket?.via], [undefined, 'd']);
  },
);

scene('a target that is down everywhere still fails at once', inOrder('abc'), async (play) => {
  const { t, world, dial, wait } = play;
  world.modes.set('c', 'down');
  await wait(100);
  for (let dials = 0; dials < 3; dials++) {
    const refused = dial(undefined, { port: PORTS.refusing });
    await wait(100);
    isError(t, refused.error, { reason: 'target-unreachable' });
  }
});
