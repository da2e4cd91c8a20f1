// Work for thousands at once is spread over turns of the event loop. Nothing here connects.
import { once } from 'node:events';
import t from 'tap';
import { createOnDemandPool, createPool, insecureAcceptAnyHostKey } from 'tunnelpool';
import { makeKey } from '../fixtures/keys.js';
import { isError, NEVER_MS } from '../fixtures/scene.js';
import { rejection } from '../fixtures/waits.js';

const LOGIN = { username: 'user', hostKeys: insecureAcceptAnyHostKey() };

/** Gives a function to call for each piece of work, and `most`, the largest number of calls in one turn. */
function turnCounter() {
  let inTurn = 0;
  const count = () => {
    if (inTurn++ === 0) setImmediate(() => (inTurn = 0));
    count.most = Math.max(count.most ?? 0, inTurn);
  };
  return count;
}

t.test('3,000 hosts that share a wrong passphrase close a few at a time', async (t) => {
  const auth = { privateKey: makeKey({ passphrase: 'right' }).privateKey, passphrase: 'wrong' };
  const hosts = Array.from({ length: 3000 }, (_, index) => ({
    host: '127.0.0.1',
    port: 1,
    name: `${index}`,
  }));
  const count = turnCounter();
  const pool = createPool({ ...LOGIN, auth, hosts }).on('state', count);
  const { candidates } = await rejection(pool.ready({ timeoutMs: NEVER_MS }));
  isError(t, candidates.at(-1).error, { reason: 'config', option: 'auth.passphrase' });
  t.ok(count.most <= 100, `${count.most} in one turn`);
  t.equal(pool.status().filter(({ state }) => state === 'closed').length, 3000);
  await pool.close();
});

t.test('so do the waiting tenants of an on-demand pool', async (t) => {
  const pool = createOnDemandPool({ ...LOGIN, auth: () => new Promise(() => {}), maxHosts: 1 });
  const count = turnCounter();
  const dials = Array.from({ length: 3000 }, (_, index) =>
    pool
      .host(`${index}`, '127.0.0.1:1')
      .dial('db:5432')
      .catch(({ reason }) => (count(), reason)),
  );
  await pool.close();
  t.same([...new Set(await Promise.all(dials))], ['closed']);
  t.ok(count.most <= 200, `${count.most} in one turn`);
  t.same(pool.status(), []);
});

t.test("a pool is an EventEmitter, and what a route throws is only an error's cause", async (t) => {
  const thrown = new Error('a secret');
  const route = () => {
    throw thrown;
  };
  const pool = createPool({ ...LOGIN, auth: { password: 'unused' }, hosts: ['127.0.0.1:1'], route });
  const [{ to }] = await once(pool, 'state');
  t.same([to, pool.listenerCount('state'), pool.listenerCount('error')], ['backoff', 0, 0]);
  const error = await rejection(pool.dial('db:5432'));
  t.same([error.cause, error.message.includes('secret')], [thrown, false]);
  await pool.close();
});
