// Traffic that is legal, or common, and must not end a tunnel.
import { once } from 'node:events';
import t from 'tap';
import { encodeMessage } from '../../../dist/core/encoding.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { nextMessage, startScriptedHost } from '../../fixtures/scripted-host.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip } from '../../fixtures/targets.js';
import { rejection } from '../../fixtures/waits.js';

const mock = await own(t, startScriptedHost());

async function channelOn(t) {
  const tunnel = await tunnelTo(t, mock, { limits: { windowBytes: 2 * MiB } });
  const { peer } = mock;
  const opened = nextMessage(peer, 90);
  const [[id], socket] = await Promise.all([once(peer, 'channel'), tunnel.dial('any:1')]);
  const open = await opened;
  return { tunnel, peer, id, socket, windowBytes: open.readUInt32BE(1 + 4 + 'direct-tcpip'.length + 4) };
}

t.test("sshd's DEBUG in the middle of a rekey", async (t) => {
  const config = ['RekeyLimit 1K', 'AllowTcpForwarding local', 'LogLevel DEBUG3'];
  const sshd = await own(t, startSshd({ flavour: 'openssh', config }));
  const relay = await own(t, startRelay(sshd, { delayMs: 2 }));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  // sshd starts a rekey among these requests, and explains each refusal at once.
  const errors = await Promise.all(
    Array.from({ length: 60 }, () => rejection(tunnel.listen('127.0.0.1:0', () => {}))),
  );
  t.same([...new Set(errors.map((error) => error.reason))], ['target-prohibited']);
  t.match(
    sshd.log(),
    /send packet: type 20\r?\n(?:(?!.*type 21).*\r?\n)*.*send packet: type 4\r?\n/,
    'it did happen',
  );
  await t.resolves(tunnel.ping());
});

t.test("sshd's ClientAlive check, on a command that has exited and on one that we have closed", async (t) => {
  const config = ['ClientAliveInterval 1', 'ClientAliveCountMax 1'];
  const sshd = await own(t, startSshd({ flavour: 'openssh', config }));
  const tunnels = await Promise.all([tunnelTo(t, sshd), tunnelTo(t, sshd)]);
  // sshd would hang up after three seconds without an answer.
  const [result, error] = await Promise.all([
    tunnels[0].exec('sleep 4.5 & echo started'),
    rejection(tunnels[1].exec("trap '' TERM; sleep 6", { timeoutMs: 500 })),
  ]);
  t.equal(result.stdout, 'started\n');
  t.equal(error.reason, 'timeout');
  for (const tunnel of tunnels) await t.resolves(tunnel.ping());
});

t.test('a command that would end a Dropbear tunnel is refused', async (t) => {
  const tunnel = await tunnelTo(t, await own(t, startSshd({ flavour: 'dropbear' })));
  await fails(
    t,
    tunnel.exec('echo é #'.padEnd(9000, 'x')),
    { reason: 'config' },
    /the 9000 bytes that this host/,
  );
  t.equal((await tunnel.exec('echo up #'.padEnd(9000, 'x'))).stdout, 'up\n');
});

t.test('a tenth past the window is forgiven, and no more', async (t) => {
  const { tunnel, peer, id, socket, windowBytes } = await channelOn(t);
  socket.on('error', () => {});
  let granted = windowBytes;
  peer.on('93', (adjust) => (granted += adjust.readUInt32BE(5)));
  let sent = 0;
  const sendUpTo = async (total) => {
    for (let size; (size = Math.min(total - sent, 32_768)) > 0; sent += size)
      peer.send(encodeMessage(94, id, Buffer.alloc(size)));
    // The answer to the second ping follows any grant.
    await tunnel.ping();
    await tunnel.ping();
  };
  await sendUpTo(granted);
  await t.resolves(sendUpTo(granted + Math.floor(windowBytes * 0.095)));
  await t.rejects(sendUpTo(granted + Math.ceil(windowBytes * 0.2)));
  isError(t, await tunnel.closed, { reason: 'protocol' }, /more than its window/);
});

t.test('an unknown message gets UNIMPLEMENTED with its number, also in a rekey', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  const { peer } = mock;
  for (const type of [5, 15, 21, 31, 50, 70, 101, 192, 255]) {
    const answer = nextMessage(peer, 3);
    const number = peer.send(Buffer.of(type));
    t.same(await answer, encodeMessage(3, number), `message ${type}`);
  }
  const answer = nextMessage(peer, 3);
  peer.rekey();
  const number = peer.send(Buffer.of(200));
  t.same(await answer, encodeMessage(3, number));
  await t.resolves(tunnel.ping());
});

t.test('notices, requests and stray messages change nothing, in a rekey or outside one', async (t) => {
  for (const inRekey of [false, true]) {
    const { tunnel, peer, id, socket } = await channelOn(t);
    await tunnel.ping();
    // A refused request, a refused request on a channel, a refused open, and window for data that we drop.
    const answers = Promise.all([82, 100, 92, 93].map((type) => nextMessage(peer, type)));
    if (inRekey) peer.rekey();
    for (const message of [
      encodeMessage(2, 'ignore'),
      encodeMessage(3, 0),
      encodeMessage(4, true, 'debug', ''),
      encodeMessage(7, 0),
      encodeMessage(53, 'a late banner', ''),
      encodeMessage(80, 'x@y', true),
      encodeMessage(98, id, 'x@y', true),
      encodeMessage(90, 'x@y', 9, 1000, 1000),
      encodeMessage(95, id, 7, 'not stderr'),
      encodeMessage(93, id, 2 ** 32 - 1),
      encodeMessage(94, id, ''),
      encodeMessage(99, id),
      ...[96, 97, 100].map((type) => encodeMessage(type, 12_345)),
      encodeMessage(94, id, 'oh, '),
    ]) {
      peer.send(message);
    }
    t.equal((await answers)[3].readUInt32BE(5), 'not stderr'.length);
    t.equal(await roundTrip(socket), 'oh, hello');
  }
});

t.test("a goodbye without a language tag keeps the host's words", async (t) => {
  const tunnel = await tunnelTo(t, mock);
  mock.peer.send(encodeMessage(1, 11, 'back at noon'));
  isError(t, await tunnel.closed, { reason: 'lost' }, /saying "back at noon"/);
});
