// sshd joins small writes as it likes, so a scripted host sends the packets.
import { once } from 'node:events';
import t from 'tap';
import { encodeMessage } from '../../dist/core/encoding.js';
import { own, tunnelTo } from '../fixtures/scene.js';
import { startScriptedHost } from '../fixtures/scripted-host.js';
import { until } from '../fixtures/waits.js';

const BYTES = 10_000;
const mock = await own(t, startScriptedHost());

async function dribbled(t) {
  const tunnel = await tunnelTo(t, mock);
  const [[id], socket] = await Promise.all([once(mock.peer, 'channel'), tunnel.dial('any:1')]);
  mock.peer.repeat(encodeMessage(94, id, 'x'), BYTES);
  mock.peer.send(encodeMessage(96, id));
  await tunnel.ping();
  return socket;
}

t.test('bytes that come one by one wait in few chunks', async (t) => {
  const socket = await dribbled(t);
  let chunks = 0;
  await once(
    socket.on('data', () => chunks++),
    'end',
  );
  t.equal(socket.bytesRead, BYTES);
  t.ok(chunks < 100, `${chunks} chunks`);
});

t.test('a reader that waits for all of them gets them', async (t) => {
  const socket = await dribbled(t);
  t.equal((await until(() => socket.read(BYTES))).length, BYTES);
});
