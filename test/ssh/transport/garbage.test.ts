// tap fails a test on any uncaught exception or unhandled rejection.
import t from 'tap';
import { connect, TunnelError } from 'tunnelpool';
import { encode } from '../../../dist/core/encoding.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, MiB, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startScriptedHost } from '../../fixtures/scripted-host.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, roundTrip, seededChunks, startEcho, startTarget } from '../../fixtures/targets.js';
import { rejection, until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const deadlines = { versionMs: NEVER_MS, handshakeMs: NEVER_MS };
const noise = (bytes, seed) => Buffer.concat([...seededChunks(bytes, seed)]);

/** A packet as it looks before the keys are set. */
function packet(payload) {
  const padding = 4 + (8 - ((payload.length + 9) % 8));
  const head = Buffer.alloc(5);
  head.writeUInt32BE(1 + payload.length + padding);
  head[4] = padding;
  return Buffer.concat([head, payload, Buffer.alloc(padding)]);
}

for (const [name, bytes] of Object.entries({
  'a web server': 'HTTP/1.1 400 Bad Request\r\nConnection: close\r\n\r\n',
  'SSH 1': 'SSH-1.5-Old\r\n',
  'a line without end': 'x'.repeat(MiB),
  'a flood of lines': 'x\r\n'.repeat(MiB),
  'a packet of 4 GiB': Buffer.concat([Buffer.from('SSH-2.0-X\r\n'), Buffer.alloc(64, 0xff)]),
})) {
  t.test(`${name} is a protocol error`, async (t) => {
    const peer = await own(
      t,
      startTarget((socket) => socket.resume().end(bytes)),
    );
    await fails(t, connect(peer.address, { ...sshd.options, deadlines }), {
      reason: 'protocol',
      code: 'EPROTO',
      retryable: true,
    });
    await until(() => peer.sockets.size === 0);
  });
}

t.test("a peer's text cannot break the line of an error or steer a terminal", async (t) => {
  const peer = await own(
    t,
    startTarget((socket) => socket.resume().end(`\x1b[2Jgo away\x07\r\n${'x'.repeat(5000)}\r\n`)),
  );
  const { message } = await rejection(connect(peer.address, sshd.options));
  t.notMatch(message, /\p{Cc}/u);
  t.ok(message.length < 1000, message);
});

t.test('every type of message, with any body, fails the handshake cleanly', async (t) => {
  let reply;
  const peer = await own(
    t,
    startTarget((socket) => socket.resume().end(Buffer.concat([Buffer.from('SSH-2.0-X\r\n'), reply]))),
  );
  const reasons = new Set();
  for (let type = 0; type <= 101; type++) {
    for (const body of [Buffer.alloc(0), Buffer.alloc(80), noise(80, type)]) {
      reply = packet(Buffer.concat([Buffer.of(type), body]));
      const error = await rejection(connect(peer.address, { ...sshd.options, deadlines }));
      reasons.add(error instanceof TunnelError ? error.reason : error);
    }
  }
  t.strictSame([...reasons].sort(), ['protocol', 'unreachable']);
});

t.test(
  'after the login, every type of message with any body is borne, or loses the tunnel cleanly',
  async (t) => {
    const mock = await own(t, startScriptedHost());
    const outcomes = new Set();
    let tunnel;
    for (let type = 1; type <= 101; type++) {
      // The number 0 is that of the open channel.
      for (const body of [Buffer.alloc(0), encode(0), Buffer.concat([encode(0), noise(80, type)])]) {
        if (!tunnel) (await (tunnel = await tunnelTo(t, mock)).dial('any:1')).on('error', () => {});
        mock.peer.send(Buffer.concat([Buffer.of(type), body]));
        const error = await tunnel
          .ping()
          .then(() => tunnel.ping())
          .then(
            () => undefined,
            (error) => error,
          );
        outcomes.add(error instanceof TunnelError ? error.reason : (error ?? 'borne'));
        if (error) tunnel = undefined;
      }
    }
    t.strictSame([...outcomes].sort(), ['borne', 'lost', 'protocol']);
  },
);

t.test("a real server's output that turns to noise at any point fails the attempt cleanly", async (t) => {
  const relay = await own(t, startRelay(sshd));
  await tunnelTo(t, sshd, { address: relay.address });
  relay.on('stall', (connection) => {
    connection.inject(noise(300, relay.link.stallAfterBytes));
    connection.hangUp();
  });
  // A full login is a little over 1,500 bytes.
  for (let bytes = 1; bytes < 1400; bytes += 73) {
    relay.link.stallAfterBytes = bytes;
    t.type(await rejection(connect(relay.address, sshd.options)), TunnelError, `after ${bytes} bytes`);
  }
});

t.test('noise in an open tunnel fails its sockets, and a pool recovers', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const pool = poolOf(t, sshd, { hosts: [relay.address] });
  const socket = await pool.dial(echo.address);
  relay.connections[0].inject(noise(100_000, 1));
  await fails(t, readText(socket), { retryable: true });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});
