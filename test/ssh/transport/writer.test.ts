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
  const setNoDelay = socket.setNoDelay.bind(socket);
  socket.setNoDelay = (on) => log.push(on ? 'let go' : 'hold') && setNoDelay(on);
  const events = { drained() {}, unacknowledged: () => log.push('acknowledge') };
  const writer = new TransportWriter(socket, { sliceEnd: () => Infinity }, events);
  t.teardown(() => {
    clock.uninstall();
    writer.destroy();
    peer.destroy();
    server.close();
  });
  return { writer, socket, peer, clock, events, log };
}

/** Makes a request, and closes its channel `ms` later. */
async function close(t, { ms = 0.3, answered = true, otherPackets = 0 } = {}) {
  const rig = await connected(t);
  const { writer, clock } = rig;
  writer.write(PACKET);
  writer.hurry();
  await nextTurn();
  clock.tick(ms);
  if (answered) writer.acknowledge(false);
  for (let count = 0; count <= otherPackets; count++) writer.write(PACKET);
  writer.hurryClose();
  return { ...rig, packets: () => rig.socket.bytesWritten / PACKET.length };
}

for (const [title, how, expected] of [
  ["a lone caller's close leaves at once for a local host", {}, [2, 2]],
  ['for a far host it waits for the rest of its turn', { ms: 50 }, [1, 2]],
  ['so it does after a last word that got no answer', { answered: false }, [1, 2]],
  ['among other packets it leaves with them', { otherPackets: 5 }, [1, 7]],
]) {
  t.test(title, async (t) => {
    const { packets } = await close(t, how);
    const atOnce = packets();
    await nextTurn();
    t.same([atOnce, packets()], expected);
  });
}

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

t.test('an open in a later turn is not held', async (t) => {
  const { writer, log } = await close(t);
  await nextTurn();
  writer.write(PACKET);
  writer.hurry();
  t.same(log, []);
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
