// When packets leave. The socket is real.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import t from 'tap';
import { TransportWriter } from '../../../dist/ssh/transport/writer.js';
import { MiB } from '../../fixtures/scene.js';

const nextTurn = () => new Promise(setImmediate);
const PACKET = Buffer.alloc(50);

async function connected(t) {
  const server = createServer({ pauseOnConnect: true }).listen(0, '127.0.0.1');
  await once(server, 'listening');
  const socket = connect(server.address().port, '127.0.0.1');
  const [[peer]] = await Promise.all([once(server, 'connection'), once(socket, 'connect')]);
  const log = [];
  const events = { drained() {}, unacknowledged: () => log.push('acknowledge') };
  const writer = new TransportWriter(socket, { sliceEnd: () => Infinity }, events);
  t.teardown(() => {
    writer.destroy();
    peer.destroy();
    server.close();
  });
  return { writer, socket, peer, events, log };
}

t.test("a lone caller's request leaves at once, and one among other packets with them", async (t) => {
  const { writer, socket } = await connected(t);
  writer.write(PACKET);
  writer.flushEarly();
  t.equal(socket.bytesWritten, PACKET.length);
  for (let count = 0; count < 5; count++) writer.write(PACKET);
  writer.flushEarly();
  t.equal(socket.bytesWritten, PACKET.length);
  await nextTurn();
  t.equal(socket.bytesWritten, 6 * PACKET.length);
});

t.test('a read is acknowledged in its turn, unless a write does that', async (t) => {
  const { writer, log } = await connected(t);
  const after = async (step) => (step(), await nextTurn(), log.splice(0).length);
  t.equal(await after(() => writer.acknowledge()), 1);
  t.equal(await after(() => (writer.acknowledge(), writer.write(PACKET))), 0);
});

t.test('small writes that fill the socket are told when it has drained', async (t) => {
  const { writer, socket, peer, events } = await connected(t);
  while (!writer.congested) {
    writer.write(Buffer.alloc(MiB / 128));
    await nextTurn();
  }
  const drained = new Promise((resolve) => (events.drained = () => writer.flushed && resolve()));
  peer.resume();
  await drained;
  t.equal(socket.writableLength, 0);
});
