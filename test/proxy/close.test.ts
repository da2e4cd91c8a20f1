// What a listener's close does with an upload that a slow target has not taken yet.
import { once } from 'node:events';
import { createServer } from 'node:net';
import { Duplex } from 'node:stream';
import t from 'tap';
import { forwardLocal, forwardRemote } from 'tunnelpool/proxy';
import { clientOf } from '../fixtures/proxy-clients.js';
import { tunnelTo, own } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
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

t.jobs = 7;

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
  const writeOn = (error) => error || client.write(chunk, writeOn);
  writeOn();
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  resume();
  await Promise.all([t.rejects(closing, { reason: 'lost' }), once(client, 'error')]);
  t.equal(taken.ended, false);
});

t.test('a close with drainMs does not wait, and ends one that does', async (t) => {
  const { listener, client, target } = await start(t);
  client.end(Buffer.alloc(2 << 20));
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  t.notOk(target.destroyed);
  await Promise.all(
    [closing, listener.close({ drainMs: 0 })].map((each) => t.rejects(each, { reason: 'lost' })),
  );
  t.ok(target.destroyed);
});

t.test('a close rejects if the target takes nothing more', { timeout: 90_000 }, async (t) => {
  const { listener, client, target } = await start(t);
  client.end('last words');
  await until(() => target.writableLength > 0);
  await t.rejects(listener.close(), { reason: 'lost' });
});

t.test('a close rejects if the tunnel is lost under a backlog', async (t) => {
  const { listener, client, target } = await start(t);
  client.end(Buffer.alloc(2 << 20));
  await until(() => target.writableLength > 0);
  const { closing } = await closePastDeadline(listener);
  target.destroy(new Error('cut'));
  await t.rejects(closing, { reason: 'lost' });
});

t.test('a close rejects if a client has written, and its dial never ends', async (t) => {
  const listener = await forwardLocal({ dial: () => new Promise(() => {}) }, { listen: 0, to: 'db:1' });
  const client = clientOf(listener).on('error', () => {});
  await once(client.end('last words'), 'finish');
  await new Promise((resolve) => setImmediate(setImmediate, resolve));
  await t.rejects(listener.close(), { reason: 'lost' });
});

t.test("what a remote forward's target has written reaches a slow client whole", async (t) => {
  const BYTES = 14 << 20;
  const target = createServer((socket) => socket.on('error', () => {}).end(Buffer.alloc(BYTES)));
  await once(target.listen(0, '127.0.0.1'), 'listening');
  t.teardown(() => target.close());
  const tunnel = await tunnelTo(t, await own(t, startSshd()));
  const listener = await forwardRemote(tunnel, { listen: 0, to: `127.0.0.1:${target.address().port}` });
  const client = clientOf(listener);
  await once(client, 'readable');
  const { closing } = await closePastDeadline(listener);
  t.equal(Buffer.concat(await client.toArray()).length, BYTES);
  await closing;
});
