// All connections read into one buffer, which takes them off the usual path of Node's streams.
import { once } from 'node:events';
import t from 'tap';
import { connectTcp } from '../../../dist/ssh/attempt/tcp.js';
import { MiB, own } from '../../fixtures/scene.js';
import { seededChunks, startEcho, startTarget } from '../../fixtures/targets.js';

const echo = await own(t, startEcho());

async function reach(t, { host, port }) {
  const life = new AbortController();
  t.teardown(() => life.abort());
  return (await connectTcp([host], port, [], life.signal)).socket;
}

/** Traffic on another connection, by whose end the event loop has looked at every socket. */
async function otherTraffic(t) {
  const socket = await reach(t, echo);
  socket.write('ping');
  await once(socket.resume(), 'data');
}

/** A connection whose peer has sent these bytes and hung up, or is trying to. */
async function sending(t, bytes) {
  const target = await own(
    t,
    startTarget((peer) => peer.end(bytes)),
  );
  const [socket] = await Promise.all([reach(t, target), once(target.server, 'connection')]);
  return socket;
}

async function chunksOf(socket) {
  const chunks = [];
  socket.on('data', (chunk) => chunks.push(Buffer.from(chunk))).resume();
  await once(socket, 'end');
  return chunks;
}

t.test('what a host sends before anybody listens is kept', async (t) => {
  const socket = await sending(t, 'SSH-2.0-early\r\n');
  await otherTraffic(t);
  t.equal(Buffer.concat(await chunksOf(socket)).toString(), 'SSH-2.0-early\r\n');
});

t.test('for the time of its event, a chunk holds the bytes of its own connection', async (t) => {
  const sent = [10, 3000, 4 * MiB, 4 * MiB].map((bytes, seed) =>
    Buffer.concat([...seededChunks(bytes, seed + 1)]),
  );
  const connections = await Promise.all(sent.map((bytes) => sending(t, bytes)));
  const received = await Promise.all(connections.map(chunksOf));
  t.ok(received.every((chunks, index) => Buffer.concat(chunks).equals(sent[index])));
});

for (const [name, pause] of [
  ['a pause', (socket) => once(socket.once('data', () => socket.pause()).resume(), 'data')],
  ['a pause in the tick of a resume', (socket) => socket.resume().pause()],
]) {
  t.test(`${name} stops the reads, and loses nothing`, async (t) => {
    const socket = await sending(t, Buffer.alloc(4 * MiB));
    const early = [];
    socket.on('data', (chunk) => early.push(chunk.length));
    await pause(socket);
    for (let count = 0; count < 3; count++) await otherTraffic(t);
    t.ok(early.length <= 1, `${early.length} reads`);
    const earlyBytes = early.reduce((sum, bytes) => sum + bytes, 0);
    t.equal(earlyBytes + Buffer.concat(await chunksOf(socket)).length, 4 * MiB);
  });
}
