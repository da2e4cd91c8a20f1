// A host whose answers no real server gives.
import { once } from 'node:events';
import t from 'tap';
import { encodeMessage } from '../../../dist/core/encoding.js';
import { Liveness } from '../../../dist/ssh/liveness.js';
import { fails, MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { nextMessage, startScriptedHost } from '../../fixtures/scripted-host.js';
import { until } from '../../fixtures/waits.js';

const mock = await own(t, startScriptedHost());

t.test('sockets that the host has closed, and whose data is unread, are bounded', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  await tunnel.ping();
  const { peer } = mock;
  for (const type of [80, 91, 92, 93, 94, 96, 97]) peer.ignores.add(type);
  peer.on('80', () => peer.send(encodeMessage(81)));
  const live = new Set();
  await tunnel.listen('127.0.0.1:80', (socket) => {
    live.add(socket.on('error', () => {}).on('close', () => live.delete(socket)));
  });
  let answered = 0;
  const data = Buffer.alloc(8192);
  peer.on('92', () => answered++);
  peer.on('91', (message) => {
    const id = message.readUInt32BE(5);
    peer.send(encodeMessage(94, id, data));
    peer.send(encodeMessage(97, id));
    answered++;
  });
  for (let total = 1000; total <= 10_000; total += 1000) {
    peer.repeat(encodeMessage(90, 'forwarded-tcpip', 9, 1000, 1000, '127.0.0.1', 80, '127.0.0.1', 5), 1000);
    await until(() => answered === total);
  }
  await tunnel.ping();
  const unread = [...live].reduce((sum, socket) => sum + socket.readableLength, 0);
  t.ok(unread > 32 * MiB && unread < 72 * MiB, `${live.size} live sockets hold ${unread} bytes`);
  for (const socket of live) socket.destroy();
});

t.test('UNIMPLEMENTED after a strict rekey refuses only the open that it names', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  await tunnel.ping();
  const { peer } = mock;
  peer.ignores.add(90);
  let first,
    named = false;
  peer.on('90', () => {
    if (first === undefined) first = peer.lastSequence;
    else if (peer.lastSequence === first) {
      named = true;
      peer.send(encodeMessage(3, first));
    }
  });
  let outcome = 'pending';
  tunnel.dial('slow:1').then(
    () => (outcome = 'open'),
    (error) => (outcome = error.message),
  );
  await nextMessage(peer, 90);
  const rekeyed = once(peer, 'rekeyed');
  peer.rekey();
  await rekeyed;
  for (let count = 0; count < 30; count++) tunnel.dial('/some/path').catch(() => {});
  await until(() => named);
  await tunnel.ping();
  t.equal(outcome, 'pending');
});

t.test('a port that the host grants is a port', async (t) => {
  for (const reply of [encodeMessage(81, 4_000_000_000), encodeMessage(81)]) {
    const tunnel = await tunnelTo(t, mock);
    await tunnel.ping();
    const { peer } = mock;
    peer.ignores.add(80);
    peer.on('80', () => peer.send(reply));
    await fails(
      t,
      tunnel.listen('127.0.0.1:0', () => {}),
      { reason: 'protocol' },
    );
  }
});

t.test('a burst of pings past the limit leaves no wrong delay behind', async (t) => {
  const waiting = [];
  const keepalive = { intervalMs: 1e6, timeoutMs: 1e6 };
  const liveness = new Liveness(
    { ping: (replied) => waiting.length < 16_384 && waiting.push(replied) },
    { keepalive, pings: true, replied() {} },
  );
  t.teardown(() => liveness.stop());
  for (let count = 0; count < 20_000; count++) liveness.ping();
  for (const replied of waiting) replied();
  t.capture(performance, 'now', () => 1e12);
  t.ok(liveness.delayMs < 1e6);
});
