// On a fake clock, since a busy machine can make one real host seem further away than another.
import { scene } from '../model/scene.js';

const hosts = ['a', 'b', 'c', 'down'];

/** The hosts that carry some dials, one after another, whose sockets stay open. */
async function vias({ dial, wait }, count, options?, to?) {
  const names = [];
  while (names.length < count) {
    const result = dial(to, options);
    await wait(100);
    names.push(result.socket.via);
  }
  return names;
}

async function start({ world, pool, wait }, entries = hosts) {
  world.modes.set('down', 'down');
  pool.update(entries);
  await wait(100);
}

scene('a dial takes the ready host with the fewest sockets', { hosts: [] }, async (play) => {
  await start(play);
  for (const name of ['a', 'c']) await vias(play, 2, { hosts: [name] });
  play.t.strictSame(await vias(play, 2), ['b', 'b']);
  play.t.strictSame((await vias(play, 3)).sort(), ['a', 'b', 'c']);
});

scene('a burst of dials spreads evenly', { hosts: [] }, async (play) => {
  const { t, pool, dial, wait } = play;
  await start(play);
  for (let count = 0; count < 30; count++) dial();
  await wait(100);
  t.strictSame(
    pool.status().map((host) => host.sockets),
    [10, 10, 10, 0],
  );
});

scene('the hosts that serve a target share its dials', { hosts: [] }, async (play) => {
  await start(play, ['a', ...['b', 'c'].map((name) => ({ name, host: name, serves: ['db.test'] }))]);
  play.t.strictSame((await vias(play, 4, {}, 'db.test')).sort(), ['b', 'b', 'c', 'c']);
  play.t.strictSame(await vias(play, 1), ['a']);
});
