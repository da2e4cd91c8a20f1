// Node's TLS and HTTP/2 on top of a socket, with no option. A script must give the same as on plain TCP.
import { EventEmitter, once } from 'node:events';
import http2 from 'node:http2';
import net from 'node:net';
import { Readable } from 'node:stream';
import tls from 'node:tls';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { caughtUp } from '../fixtures/barriers.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { startRelay } from '../fixtures/relay.js';
import { own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { digestOf, readText, seededChunks, seededDigest, startTarget } from '../fixtures/targets.js';
import { record, rejection, until, within } from '../fixtures/waits.js';
import { next, written } from './behaviours.js';

const host = '127.0.0.1';
const sshd = await own(t, startSshd());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('localhost');
const arrivals = new EventEmitter();
const arrive = (socket) => arrivals.emit('socket', socket);
const target = await own(t, startTarget(arrive));

const bytesOf = (count) => Buffer.concat([...seededChunks(count)]);
const connected = (socket) => once(socket, 'connect').then(() => socket);
const withArrival = (opening) => Promise.all([opening, next(arrivals, 'socket')]);
const closed = (socket) => until(() => socket.closed, 'a socket to close');

/** Each gives a socket, and the net.Socket at its other end. */
const kinds = {
  net: () => withArrival(connected(net.connect(target.port, host))),
  dial: (tunnel) => withArrival(tunnel.dial(target.address)),
  createSocket: (tunnel) => withArrival(connected(createSocket(tunnel).connect(target.port, host))),
  async listen(tunnel) {
    const { address } = await tunnel.listen(0, arrive);
    return (await withArrival(connected(net.connect({ ...address, allowHalfOpen: true })))).reverse();
  },
};

async function pairOf(t, kind) {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const [socket, far] = await kinds[kind](tunnel);
  far.on('error', () => {});
  t.teardown(() => [socket, far].forEach((each) => each.destroy()));
  const cut = () => (relay.reset(), until(() => tunnel.ping().then(() => false, Boolean), 'the loss'));
  return { socket, far, tunnel, cut };
}

/** Ours is the TLS server on a socket from `listen`, and else the client. */
async function secured(t, kind, allowHalfOpen = false) {
  const pair = await pairOf(t, kind);
  const { socket, far } = pair;
  socket.allowHalfOpen = allowHalfOpen;
  const server = tls.createServer({ key, cert });
  const accepted = next(server, 'secureConnection');
  server.emit('connection', kind === 'listen' ? socket : far);
  const client = tls.connect({ socket: kind === 'listen' ? far : socket, servername: 'localhost', ca });
  const ends = await Promise.all([once(client, 'secureConnect').then(() => client), accepted]);
  const [secure, peer] = kind === 'listen' ? ends.reverse() : ends;
  peer.on('error', () => {});
  return { ...pair, secure, peer, errors: record(secure, 'error') };
}

/** Waits until the peer has sent all, and that has come through the tunnel as far as it can. */
async function sendAndEnd({ peer, tunnel }, bytes) {
  await once(peer.end(bytesOf(bytes)), 'finish');
  await caughtUp(tunnel);
}

/** Lets all that is on its way arrive before each read. */
async function readSlowly(stream, tunnel) {
  const chunks = [];
  for await (const chunk of stream) {
    chunks.push(chunk);
    await caughtUp(tunnel);
  }
  return digestOf(Readable.from(chunks));
}

for (const kind of Object.keys(kinds)) {
  for (const bytes of [5000, 100_000]) {
    t.test(`${kind}: a slow reader gets all ${bytes} bytes, and a clean end`, async (t) => {
      const here = await secured(t, kind);
      const { socket, secure, peer, tunnel, errors } = here;
      await sendAndEnd(here, bytes);
      t.same(await readSlowly(secure, tunnel), seededDigest(bytes));
      await Promise.all([socket, secure, peer.resume()].map(closed));
      t.same(errors, []);
    });
  }

  t.test(`${kind}: so does one that has ended its own half`, async (t) => {
    const here = await secured(t, kind);
    here.secure.end('question');
    await once(here.peer.resume(), 'end');
    await sendAndEnd(here, 5000);
    t.same(await digestOf(here.secure), seededDigest(5000));
    await closed(here.socket);
    t.same(here.errors, []);
  });

  t.test(`${kind}: the peer's end closes both sockets, unless they are half-open`, async (t) => {
    const whole = await secured(t, kind);
    whole.peer.resume().end();
    await Promise.all([whole.secure.resume(), whole.socket, whole.peer].map(closed));

    const half = await secured(t, kind, true);
    await sendAndEnd(half, 0);
    await until(() => half.secure.resume().readableEnded);
    await caughtUp(half.tunnel);
    half.secure.end('more');
    t.equal(await readText(half.peer), 'more');
    await closed(half.socket);
    t.same([...whole.errors, ...half.errors], []);
  });

  t.test(`${kind}: it can answer while it has not read to the end`, async (t) => {
    const here = await secured(t, kind);
    await sendAndEnd(here, 5000);
    here.secure.write('answer');
    await once(here.secure.resume(), 'close');
    t.equal(await readText(here.peer), 'answer');
    t.same(here.errors, []);
  });

  t.test(`${kind}: the owner may end the lower socket`, async (t) => {
    const { socket, secure, peer, errors } = await secured(t, kind);
    peer.resume().on('end', () => peer.end());
    socket.end();
    await Promise.all([socket, secure.resume()].map(closed));
    t.same(errors, []);
  });

  t.test(`${kind}: node:http2 gives a slow reader a whole response, and closes with its peer`, async (t) => {
    const { socket, far, tunnel } = await pairOf(t, kind);
    const [near, served] = kind === 'listen' ? [far, socket] : [socket, far];
    const server = http2.createServer(({ stream }, response) => {
      response.end(bytesOf(50_000));
      stream.session.close();
    });
    server.emit('connection', served);
    const session = http2.connect('http://localhost', { createConnection: () => near });
    const response = session.request();
    await once(response, 'response');
    await until(() => served.writableFinished);
    await caughtUp(tunnel);
    t.same(await readSlowly(response, tunnel), seededDigest(50_000));
    await Promise.all([socket, far].map(closed));
  });

  if (kind === 'net') continue;

  t.test(`${kind}: a cut is an error, and no end`, async (t) => {
    for (const isReading of [true, false]) {
      const { secure, peer, tunnel, cut, errors } = await secured(t, kind);
      const ends = record(secure, 'end');
      await written(peer, bytesOf(5000));
      await caughtUp(tunnel);
      const reading = isReading && rejection(readText(secure));
      await cut();
      await closed(secure);
      t.type(await (reading || rejection(readText(secure))), Error);
      t.match(errors, [{ reason: 'lost', code: 'ECONNRESET' }]);
      t.same(ends, []);
    }
  });

  t.test(`${kind}: what had arrived whole stays whole when the tunnel is lost`, async (t) => {
    const here = await secured(t, kind);
    await sendAndEnd(here, 5000);
    await until(() => here.socket.readableEnded);
    await here.cut();
    const chunks = record(here.secure, 'data');
    await within(once(here.secure, 'close'), 'a clean close');
    t.same([Buffer.concat(chunks).length, here.secure.readableEnded, here.errors], [5000, true, []]);
    await closed(here.socket);
  });

  t.test(`${kind}: but a write after that loss fails`, async (t) => {
    const here = await secured(t, kind, true);
    await sendAndEnd(here, 0);
    await until(() => here.socket.readableEnded);
    await here.cut();
    t.match(await written(here.secure, 'lost'), { code: 'EPIPE' });
    await closed(here.socket);
    t.match(here.errors, [{ code: 'EPIPE' }]);
  });

  t.test(`${kind}: and so does an upload that it interrupts`, async (t) => {
    const here = await secured(t, kind, true);
    await sendAndEnd(here, 0);
    await until(() => here.socket.readableEnded);
    await written(here.secure, 'part');
    await here.cut();
    await closed(here.secure);
    t.match(here.errors, [{ reason: 'lost' }]);
  });
}
