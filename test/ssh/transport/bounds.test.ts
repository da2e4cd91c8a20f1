// What a host can make us keep. No real server behaves so.
import { once } from 'node:events';
import { Duplex } from 'node:stream';
import t from 'tap';
import { connect } from 'tunnelpool';
import { encodeMessage } from '../../../dist/core/encoding.js';
import { MAX_INCOMING, MAX_UNANSWERED, MAX_UNCONFIRMED, Mux } from '../../../dist/ssh/mux.js';
import { TransportWriter } from '../../../dist/ssh/transport/writer.js';
import { fails, MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { startScriptedHost } from '../../fixtures/scripted-host.js';
import { until } from '../../fixtures/waits.js';

const [GLOBAL_REQUEST, OPEN, CONFIRMATION, REFUSAL, DATA, CLOSE] = [80, 90, 91, 92, 94, 97];
const mock = await own(t, startScriptedHost());

/** A tunnel with a listener, whose host answers nothing about the channels that `knock` opens. */
async function listening(t, onSocket) {
  const tunnel = await tunnelTo(t, mock);
  await tunnel.ping();
  const { peer } = mock;
  for (const type of [GLOBAL_REQUEST, CONFIRMATION, REFUSAL, DATA, CLOSE]) peer.ignores.add(type);
  peer.on(String(GLOBAL_REQUEST), () => peer.send(encodeMessage(81)));
  await tunnel.listen('127.0.0.1:80', (socket) => onSocket(socket.on('error', () => {})));
  const answers = { accepted: [], refused: [] };
  peer.on(String(CONFIRMATION), (message) => answers.accepted.push(message.readUInt32BE(5)));
  peer.on(String(REFUSAL), (message) => answers.refused.push(message.readUInt32BE(5)));
  const knock = async (count, from = '127.0.0.1') => {
    const total = answers.accepted.length + answers.refused.length + count;
    peer.repeat(encodeMessage(OPEN, 'forwarded-tcpip', 9, 1000, 1000, '127.0.0.1', 80, from, 5), count);
    await until(() => answers.accepted.length + answers.refused.length === total);
  };
  return { peer, answers, knock };
}

for (const [name, onSocket] of Object.entries({
  'that we close, and whose close it never confirms': (socket) => socket.write('no', () => socket.destroy()),
  'that stay open': () => {},
})) {
  t.test(`a host gets only so many channels ${name}`, async (t) => {
    const { peer, answers, knock } = await listening(t, onSocket);
    await knock(MAX_INCOMING + 100);
    t.equal(answers.accepted.length, MAX_INCOMING);
    t.same(answers.refused, Array(100).fill(4), 'the rest are refused as a shortage');
    // A repeated close makes no more room than one.
    peer.repeat(encodeMessage(CLOSE, answers.accepted[0]), 2);
    await knock(2);
    t.equal(answers.accepted.length, MAX_INCOMING + 1);
  });
}

t.test('a socket keeps no more of its origin than an address can be', async (t) => {
  let address;
  const { knock } = await listening(t, (socket) => (address = socket.remoteAddress));
  await knock(1, 'a'.repeat(30_000));
  t.equal(address.length, 255);
});

t.test('a host that never confirms the close of our own channels loses its tunnel', async (t) => {
  for (const confirms of [true, false]) {
    const tunnel = await tunnelTo(t, mock);
    const { peer } = mock;
    peer.ignores.add(OPEN).add(CLOSE);
    peer.on(String(OPEN), (open) => {
      const id = open.readUInt32BE(1 + 4 + 'direct-tcpip'.length);
      peer.send(encodeMessage(CONFIRMATION, id, id, 1000, 1000));
    });
    if (confirms) peer.on(String(CLOSE), (close) => peer.send(close));
    const dialOften = async () => {
      for (let count = 0; count < MAX_UNCONFIRMED + 500; count += 100)
        await Promise.all(Array.from({ length: 100 }, async () => (await tunnel.dial('any:1')).destroy()));
    };
    if (confirms) await t.resolves(dialOften());
    else await fails(t, dialOften(), { reason: 'protocol' }, /has not confirmed the close of \d+ channels/);
  }
});

t.test('pings that a host never answers do not pile up', async (t) => {
  let sent = 0;
  const mux = new Mux({ send: () => sent++, acknowledge() {} });
  for (let count = 0; count < MAX_UNANSWERED + 10; count++) mux.ping(() => {}, false);
  t.equal(sent, MAX_UNANSWERED);
  mux.handle(82);
  mux.ping(() => {}, false);
  t.equal(sent, MAX_UNANSWERED + 1);
});

t.test(
  'replies to a host that reads none are bounded by what they hold, however small each is',
  async (t) => {
    const transport = new Duplex({ read() {}, write() {} });
    const writer = new TransportWriter(transport, { sliceEnd: () => Infinity }, { drained() {} });
    const failed = once(transport, 'error');
    let writes = 0;
    for (; !transport.destroyed && writes < 50_000; writes++) {
      writer.write(Buffer.alloc(36));
      await new Promise(setImmediate);
    }
    t.ok(transport.destroyed, `after ${writes} writes`);
    transport.destroy(new Error('it went on'));
    t.match((await failed)[0].message, /reads none/);
  },
);

t.test('a host may put only so many prompts at once', async (t) => {
  const prompts = Array(101).fill(['', false]).flat();
  const verify = () => {
    const { peer } = mock;
    peer.ignores.add(50);
    peer.on('50', (request) =>
      peer.send(
        request.includes('none')
          ? encodeMessage(51, 'keyboard-interactive', false)
          : encodeMessage(60, '', '', '', 101, ...prompts),
      ),
    );
    return true;
  };
  const options = { ...mock.options, hostKeys: { verify }, auth: { keyboardInteractive: () => [] } };
  await fails(t, connect(mock.address, options), { reason: 'protocol' }, /put 101 prompts at once/);
});

t.test('unread data holds no more than its size, whatever the host sends between it', async (t) => {
  const ignore = (bytes) => encodeMessage(2, Buffer.alloc(bytes));
  for (const [dataBytes, padding] of [
    [8200, [ignore(28_000), ignore(28_000)]],
    [32_768, [ignore(30_000)]],
    [32_768, []],
  ]) {
    const tunnel = await tunnelTo(t, mock);
    const { peer } = mock;
    const [[id], socket] = await Promise.all([once(peer, 'channel'), tunnel.dial('any:1')]);
    const count = Math.floor(MiB / dataBytes);
    for (let sent = 0; sent < count; sent++) {
      for (const message of [encodeMessage(DATA, id, Buffer.alloc(dataBytes)), ...padding])
        peer.send(message);
    }
    peer.send(encodeMessage(96, id));
    await tunnel.ping();
    const buffers = new Set();
    await once(
      socket.on('data', (chunk) => buffers.add(chunk.buffer)),
      'end',
    );
    const heldBytes = [...buffers].reduce((sum, buffer) => sum + buffer.byteLength, 0);
    t.equal(socket.bytesRead, count * dataBytes);
    t.ok(heldBytes < 1.01 * socket.bytesRead, `${socket.bytesRead} bytes held ${heldBytes}`);
  }
});
