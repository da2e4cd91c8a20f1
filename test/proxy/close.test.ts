// What a listener's close does with an upload that a slow target has not taken yet.
import { once } from 'node:events';
import { Duplex } from 'node:stream';
import t from 'tap';
import { forwardLocal } from 'tunnelpool/proxy';
import { clientOf } from '../fixtures/proxy-clients.js';
import { until } from '../fixtures/waits.js';

/** Its target takes nothing until `resume`. */
async function start(t) {
  const taken = { bytes: 0, ended: false };
  let resume;
  const resumed = new Promise((resolve) => (resume = resolve));
  const target = new Duplex({
    read() {},
    write: (chunk, _, done) =>
      void resumed.then(() => setImmediate(() => done(null, (taken.bytes += chunk.length)))),
    final: (done) => done(null, (taken.ended = true)),
  });
  const listener = await forwardLocal({ dial: async () => target }, { listen: 0, to: 'db:1' });
  const client = clientOf(listener).on('error', () => {});
  t.teardown(() => (client.destroy(), listener.close({ drainMs: 0 })));
  return { listener, client, target, taken, resume };
}

/** Closes the listener, and gives its promise once the 5 s of an ordinary drain are over. */
async function closePastDeadline(listener) {
  const closing = listener.close();
  await new Promise((resolve) => setTimeout(resolve, 5001));
  return { closing };
}

t.jobs = 3;

t.test('an upload that its client has finished is passed on whole', async (t) => {
  const { listener, client, target, taken, resume } = await start(t);
  client.end(Buffer.alloc(2 << 20));
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  resume();
  await closing;
  t.same(taken, { bytes: 2 << 20, ended: true });
  t.ok(target.destroyed);
});

t.test('a client that never stops writing is cut all the same', async (t) => {
  const { listener, client, target, taken, resume } = await start(t);
  const chunk = Buffer.alloc(1 << 20);
  client.on('drain', () => client.write(chunk)).write(chunk);
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  resume();
  await Promise.all([closing, once(client, 'error')]);
  t.equal(taken.ended, false);
});

t.test('a close with drainMs does not wait, and ends one that does', async (t) => {
  const { listener, client, target } = await start(t);
  client.end(Buffer.alloc(2 << 20));
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  t.notOk(target.destroyed);
  await listener.close({ drainMs: 0 });
  t.ok(target.destroyed);
  await closing;
});
