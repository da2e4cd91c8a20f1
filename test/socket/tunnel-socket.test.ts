import { once } from 'node:events';
import http from 'node:http';
import net from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { Duplex, PassThrough } from 'node:stream';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, NEVER_MS, own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { startSynDropper } from '../fixtures/stalls.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededChunks,
  seededDigest,
  startEcho,
  startHttp,
  startTarget,
} from '../fixtures/targets.js';
import { rejection, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const tunnel = await tunnelTo(t, sshd);
const echo = await own(t, startEcho());

t.test('connect takes the forms of net.Socket, and returns the socket', async (t) => {
  const forms = [
    [echo.port, echo.host],
    [String(echo.port), echo.host],
    [echo.port],
    [{ host: echo.host, port: echo.port }],
    [{ port: echo.port }],
  ];
  for (const form of forms) {
    const socket = createSocket(tunnel);
    t.equal(socket.connecting, false);
    let called = 0;
    t.equal(
      socket.connect(...form, () => called++),
      socket,
    );
    t.equal(socket.connecting, true);
    await once(socket, 'connect');
    t.strictSame([socket.connecting, called], [false, 1]);
    t.equal(await roundTrip(socket), 'hello', JSON.stringify(form));
  }
});

t.test('writes and an end before the connect wait, in order', async (t) => {
  const socket = createSocket(tunnel).connect(echo.port, echo.host);
  socket.write('a');
  socket.write(Buffer.from('b'));
  socket.write('63', 'hex');
  t.equal(await roundTrip(socket, 'd'), 'abcd');
});

t.test('a write before the call of connect waits too', async (t) => {
  const socket = createSocket(tunnel);
  socket.write('early ');
  t.equal(await roundTrip(socket.connect(echo.port, echo.host)), 'early hello');
});

t.test('knows its target, its host and its counts', async (t) => {
  const sockets = [await tunnel.dial(echo.address), createSocket(tunnel).connect(echo.port, echo.host)];
  for (const socket of sockets) {
    await roundTrip(socket, 'héllo');
    const { remoteAddress, remotePort, via, bytesRead, bytesWritten } = socket;
    t.strictSame(
      [remoteAddress, remotePort, via, bytesRead, bytesWritten],
      [echo.host, echo.port, sshd.address, 6, 6],
    );
  }
});

t.test('the setters chain, before and after the connect', async (t) => {
  for (const socket of [createSocket(tunnel), await tunnel.dial(echo.address)]) {
    t.equal(socket.setNoDelay(true).setKeepAlive(true, 1000).setTimeout(0).unref().ref(), socket);
    socket.destroy();
  }
});

t.test('a failed connect is an error, then a close, and fails the waiting write', async (t) => {
  const socket = createSocket(tunnel).connect(await freePort(), '127.0.0.1');
  const events = [];
  socket.on('error', (error) => events.push(error.code)).on('connect', () => events.push('connect'));
  const written = new Promise((resolve) => socket.write('x', resolve));
  await new Promise((resolve) => socket.on('close', resolve));
  t.strictSame(events, ['ECONNREFUSED']);
  t.type(await written, Error);
  t.equal(socket.connecting, false);
});

t.test('destroy while connecting closes the channel that opens late', async (t) => {
  const slow = await own(t, startSynDropper());
  const socket = createSocket(tunnel).connect(slow.port, slow.host);
  socket.on('connect', () => t.fail('connected after destroy'));
  await until(() => slow.connecting());
  await once(socket.destroy(), 'close');
  slow.accept();
  await until(() => slow.seen.closed === 1);
  t.equal(slow.seen.opened, 1);
});

t.test('destroy in a lookup listener closes a stream that the dialer has just given', async (t) => {
  const stream = new PassThrough();
  const socket = createSocket({ dial: async () => stream }).connect(1, 'localhost');
  socket.on('lookup', () => socket.destroy()).on('connect', () => t.fail('a connect'));
  await t.resolves(within(once(stream, 'close'), 'the close of the stream'));
});

t.test('destroy passes its error on, and closes the target', async (t) => {
  const target = await own(t, startEcho());
  const socket = await tunnel.dial(target.address);
  await until(() => target.accepted);
  const error = new Error('mine');
  t.equal((await once(socket.destroy(error), 'error'))[0], error);
  await until(() => target.sockets.size === 0);
});

t.test('destroySoon delivers what was written, and waits for no EOF', async (t) => {
  const received = [];
  const target = await own(
    t,
    startTarget((socket) => received.push(digestOf(socket))),
  );
  const socket = await tunnel.dial(target.address);
  for (const chunk of seededChunks(5 * MiB)) socket.write(chunk);
  socket.destroySoon();
  await within(once(socket, 'close'), 'close');
  t.strictSame(await received[0], seededDigest(5 * MiB));
});

t.test('setTimeout reports idleness, and leaves the socket open', async (t) => {
  const socket = await tunnel.dial(echo.address);
  await within(new Promise((resolve) => socket.setTimeout(50, resolve)), 'timeout');
  socket.write('a');
  await within(once(socket, 'timeout'), 'a second timeout, after activity');
  socket
    .setTimeout(20)
    .setTimeout(0)
    .on('timeout', () => t.fail('0 turns it off'));
  // Timers fire in order, so the one of 20 ms would have come first.
  await sleep(100);
  t.equal(await roundTrip(socket, 'b'), 'ab');
});

t.test('createSocket works over any Dialer', async (t) => {
  const dialer = {
    async dial(to) {
      const socket = net.connect({ ...to, allowHalfOpen: true });
      await once(socket, 'connect');
      return socket;
    },
  };
  t.equal(await roundTrip(createSocket(dialer).connect(echo.port, echo.host)), 'hello');
  const error = new Error('no route');
  const failing = createSocket({ dial: () => Promise.reject(error) }).connect(echo.port, echo.host);
  t.equal(await rejection(readText(failing)), error);
});

t.test("Node's own HTTP agent keeps one alive between requests", async (t) => {
  const web = await own(t, startHttp());
  const agent = new http.Agent({ keepAlive: true, timeout: NEVER_MS });
  agent.createConnection = ({ host, port }) => createSocket(tunnel).connect(Number(port), host);
  t.teardown(() => agent.destroy());
  for (const path of ['/a', '/b']) {
    const [response] = await once(http.get(`http://${web.address}${path}`, { agent }), 'response');
    t.equal(await readText(response), `hello from ${path}`);
  }
  t.equal(web.accepted, 1);
});

t.test('a large write that makes progress holds off the idle timeout', async (t) => {
  const sink = await own(
    t,
    startTarget((socket) => socket.resume()),
  );
  const refreshes = t.capture(Object.getPrototypeOf(setTimeout(() => {}, 0)), 'refresh', function () {
    return this;
  });
  for (const socket of [
    await tunnel.dial(sink.address),
    createSocket(tunnel).connect(sink.port, sink.host),
  ]) {
    refreshes();
    await new Promise((resolve) => socket.setTimeout(60_000).write(Buffer.alloc(64 * 65_536), resolve));
    t.ok(refreshes().length >= 64, 'its timer restarts with each part');
    socket.destroy();
  }
});

t.test('an EOF that comes with the open is not lost', async (t) => {
  const curt = await own(
    t,
    startTarget((socket) => socket.end()),
  );
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  relay.link.delayMs = 5;
  const sockets = Array.from({ length: 20 }, async (_, index) => {
    const socket =
      index % 2 ? await tunnel.dial(curt.address) : createSocket(tunnel).connect(curt.port, curt.host);
    await once(socket, 'end');
    return socket.bytesRead;
  });
  t.same(await Promise.all(sockets), Array(20).fill(0));
});

t.test('createSocket gives a finished download whole before it reports a cut upload', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const source = await own(
    t,
    startTarget((socket) => socket.end(Buffer.alloc(5000)).resume()),
  );
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  let inner;
  const dial = async (...args) => (inner = await tunnel.dial(...args));
  const socket = createSocket({ dial }).connect(source.port, source.host);
  await until(() => inner?.readableEnded);
  await new Promise((resolve) => socket.write('more', resolve));
  relay.reset();
  await until(() => inner.closed);
  t.equal(socket.read().length, 5000);
  t.match(await once(socket, 'error'), [{ reason: 'lost' }]);
});

t.test('a data listener that throws on a buffered chunk destroys its socket, and nothing else', async (t) => {
  const greeter = await own(
    t,
    startTarget((socket) => socket.write('hello')),
  );
  const thrown = new Error('mine');
  for (const socket of [
    await tunnel.dial(greeter.address),
    createSocket(tunnel).connect(greeter.port, greeter.host).pause(),
  ]) {
    await until(() => socket.readableLength > 0);
    socket.on('data', () => {
      throw thrown;
    });
    t.equal((await once(socket.resume(), 'error'))[0], thrown);
  }
});

t.test('queued writes arrive in order, and a large one is not copied', async (t) => {
  const written = [];
  const stream = new Duplex({ read() {}, write: (chunk, _, done) => (written.push(chunk), done()) });
  const socket = createSocket({ dial: async () => stream }).connect(1, 'localhost');
  const large = Buffer.alloc(60_000, 'x');
  const chunks = ['a', 'b', 'c', large, 'd', large, large, 'e', 'f'].map((each) =>
    each === large ? large : Buffer.from(each),
  );
  for (const chunk of chunks) socket.write(chunk);
  await once(socket.end(), 'finish');
  t.ok(Buffer.concat(written).equals(Buffer.concat(chunks)));
  t.equal(written.filter((chunk) => chunk.buffer === large.buffer).length, 3);
  t.strictSame([written.length, socket.bytesWritten], [7, 180_006]);
});
