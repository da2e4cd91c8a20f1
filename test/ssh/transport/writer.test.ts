// When packets leave. The socket is real, and the clock stands still unless a test moves it.
import { once } from 'node:events';
import { connect, createServer } from 'node:net';
import FakeTimers from '@sinonjs/fake-timers';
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
  const clock = FakeTimers.install({ toFake: ['performance'] });
  const events = { drained() {}, unacknowledged() {} };
  const writer = new TransportWriter(socket, { sliceEnd: () => Infinity }, events);
  t.teardown(() => {
    clock.uninstall();
    writer.destroy();
    peer.destroy();
    server.close();
  });
  return { writer, socket, peer, clock, events };
}

/** How many packets have left when a close follows a request by `answerMs`, and then when its turn is over. */
async function closeAfter(t, answerMs, otherPackets = 0) {
  const { writer, socket, clock } = await connected(t);
  writer.write(PACKET);
  writer.hurry();
  await nextTurn();
  clock.tick(answerMs);
  for (let count = 0; count <= otherPackets; count++) writer.write(PACKET);
  writer.hurryClose();
  const atOnce = socket.bytesWritten / PACKET.length;
  await nextTurn();
  return [atOnce, socket.bytesWritten / PACKET.length];
}

t.test("a lone caller's close leaves at once for a local host", async (t) => {
  t.same(await closeAfter(t, 0.3), [2, 2]);
});

t.test('for a far host it waits for the rest of its turn', async (t) => {
  t.same(await closeAfter(t, 50), [1, 2]);
});

t.test('among other packets it leaves with them', async (t) => {
  t.same(await closeAfter(t, 0.3, 5), [1, 7]);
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
