// A real sshd whose tunnel is logged in, and of no use for now.
import { rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { startRaceScene } from '../../fixtures/pools.js';
import { fails, named, poolOf } from '../../fixtures/scene.js';
import { until, within } from '../../fixtures/waits.js';

const { sshd, relayed, ask, readyPool } = await startRaceScene(t);

t.test('a session that is held up for longer than keepalive allows serves the first dial', async (t) => {
  const relay = await relayed(t);
  const keepalive = { intervalMs: 50, timeoutMs: 50 };
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }), keepalive });
  pool.on('attempt', () => relay.connections.at(-1).hold());
  const dial = ask(pool);
  await until(() => /answers nothing/.test(pool.status()[0].lastError?.message), 'lastError');
  relay.connections[0].resume();
  t.equal(await dial, 'a');
});

t.test('commands that ignore their signal do not block later ones', async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { a: relay });
  const flag = join(sshd.dir, 'running');
  writeFileSync(flag, '');
  t.teardown(() => rmSync(flag));
  const stubborn = `trap "" TERM PIPE; echo too much; while [ -e ${flag} ]; do sleep 0.2; done`;
  for (let count = 0; count < 10; count++)
    await fails(t, pool.host('a').exec(stubborn, { maxBuffer: 1 }), { reason: 'overloaded' });
  t.equal((await within(pool.host('a').exec('echo next'), 'the next command')).stdout, 'next\n');
  await within(relay.connections[0].clientClosed, 'the old tunnel to close');
  t.same([relay.connections.length, pool.status()[0].tunnels], [2, 1]);
});
