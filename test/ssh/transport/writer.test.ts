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
  const clock = FakeTimers.install({ toFake: ['performance', 'setTimeout', 'clearTimeout'] });
  const log = [];
  const events = { drained() {}, unacknowledged: () => log.push('acknowledge') };
  const writer = new TransportWriter(socket, { sliceEnd: () => Infinity }, events);
  const setNoDelay = socket.setNoDelay.bind(socket);
  socket.setNoDelay = (on) => log.push(on ? 'let go' : 'hold') && setNoDelay(on);
  t.teardown(() => {
    clock.uninstall();
    writer.destroy();
    peer.destroy();
    server.close();
  });
  return { writer, socket, peer, clock, events, log };
}

async function close(t, otherPackets = 0) {
  const rig = await connected(t);
  for (let count = 0; count <= otherPackets; count++) rig.writer.write(PACKET);
  rig.writer.hurryClose();
  return rig;
}

t.test("a lone caller's quick close leaves at once, and one among other packets with them", async (t) => {
  await t.test('alone', async (t) => t.equal((await close(t)).socket.bytesWritten, PACKET.length));
  await t.test('among others', async (t) => {
    const { socket } = await close(t, 5);
    t.equal(socket.bytesWritten, 0);
    await nextTurn();
    t.equal(socket.bytesWritten, 6 * PACKET.length);
  });
});

/** Each step is the whole of a turn. */
const STEPS = {
  answer: ({ writer }) => writer.acknowledge(false),
  write: ({ writer }) => writer.write(PACKET),
  wait: ({ clock }) => clock.tick(2),
  destroy: ({ writer }) => writer.destroy(),
};

for (const [title, steps, expected] of [
  ["the next open is held for the close's answer, which needs no packet", ['answer'], ['let go']],
  ['nor later, if something else was written', ['answer', 'write', 'wait'], ['let go']],
  ['if nothing follows, it gets one after all', ['answer', 'wait'], ['let go', 'acknowledge']],
  ['the next answer gets one at once', ['answer', 'answer'], ['let go', 'acknowledge']],
  ['a host that does not answer holds the open for 2 ms', ['wait'], ['let go']],
  ['no later write is held', ['write', 'answer'], ['let go', 'acknowledge']],
  ['a hold leaves no timer behind', ['destroy', 'wait'], []],
]) {
  t.test(title, async (t) => {
    const rig = await close(t);
    rig.writer.write(PACKET);
    rig.writer.hurry();
    await nextTurn();
    for (const step of steps) {
      STEPS[step](rig);
      await nextTurn();
    }
    t.same(rig.log, ['hold', ...expected]);
  });
}

for (const [title, between] of [
  ['an open in a later turn is not held', nextTurn],
  ['nor one after the answer has come', STEPS.answer],
]) {
  t.test(title, async (t) => {
    const rig = await close(t);
    await between(rig);
    rig.writer.write(PACKET);
    rig.writer.hurry();
    t.same(rig.log, []);
  });
}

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
