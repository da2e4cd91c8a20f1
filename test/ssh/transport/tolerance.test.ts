// Hosts that bend the protocol, and that ssh gets along with.
import { execFile } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { promisify } from 'node:util';
import ssh2 from 'ssh2';
import t from 'tap';
import { connect, pinnedHostKeys } from 'tunnelpool';
import { encode, encodeMessage, Reader } from '../../../dist/core/encoding.js';
import { makeKey } from '../../fixtures/keys.js';
import { fails, isError, own, tunnelTo } from '../../fixtures/scene.js';
import { nextMessage, startScriptedHost } from '../../fixtures/scripted-host.js';
import { fileWith } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startTarget } from '../../fixtures/targets.js';
import { rejection, within } from '../../fixtures/waits.js';

const [UNIMPLEMENTED, GLOBAL_REQUEST, CHANNEL_OPEN] = [3, 80, 90];
const mock = await own(t, startScriptedHost());

/** The host then calls `answer` for each message of this number, in place of its own handler. */
function takeOver(peer, type, answer) {
  peer.ignores.add(type);
  peer.on(String(type), answer);
}

t.test('UNIMPLEMENTED answers the message that it names, and no other', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  await tunnel.ping();
  const { peer } = mock;
  const unimplemented = () => peer.send(encodeMessage(UNIMPLEMENTED, peer.lastSequence));
  takeOver(peer, GLOBAL_REQUEST, (request) =>
    request.includes('tcpip-forward') ? peer.send(encodeMessage(81, 4242)) : unimplemented(),
  );
  takeOver(peer, 2, unimplemented);
  takeOver(peer, CHANNEL_OPEN, unimplemented);
  for (const inRekey of [false, true]) {
    if (inRekey) peer.rekey();
    const pings = [tunnel.ping(), tunnel.ping()];
    const listener = await within(
      tunnel.listen('127.0.0.1:0', () => {}),
      'the listener',
    );
    t.equal(listener.address.port, 4242);
    await t.resolves(within(Promise.all([...pings, tunnel.ping()]), 'the pings'));
    await listener.close();
  }
  await fails(t, tunnel.dial('any:1'), { reason: 'target-prohibited' });
});

t.test('an exit-signal keeps the tunnel, in any form and from any host', async (t) => {
  const numbered = await own(t, startScriptedHost({ ident: '1.0' }));
  for (const host of [mock, numbered]) {
    const tunnel = await tunnelTo(t, host);
    for (const [fields, signal] of [
      [['TERM', false, '', ''], 'SIGTERM'],
      [['KILL', false, 'no language tag'], 'SIGKILL'],
      [['SEGV'], 'SIGSEGV'],
      [['SIGHUP', false, '', ''], 'SIGHUP'],
      [['BUS@example.org', true, '', ''], 'SIGBUS'],
      [['\x1b[2J', false, '', ''], 'SIG\\x1b[2J'],
      [[], 'SIGUNKNOWN'],
    ]) {
      host.peer.once('exec', (stream) => {
        host.peer.send(encodeMessage(98, stream.outgoing.id, 'exit-signal', false, ...fields));
        stream.end();
      });
      t.strictSame(await (await tunnel.spawn('any')).exited, { exitCode: null, signal });
    }
  }
});

t.test('a version line cannot steer a terminal', async (t) => {
  const tunnel = await tunnelTo(t, await own(t, startScriptedHost({ ident: 'x\x1b[2J' })));
  t.equal(tunnel.info.serverVersion, 'SSH-2.0-x\\x1b[2J');
});

t.test('sshd does not name SIGBUS', async (t) => {
  const tunnel = await tunnelTo(t, await own(t, startSshd({ flavour: 'openssh' })));
  t.equal((await (await tunnel.spawn('ulimit -c 0; kill -BUS $$')).exited).signal, 'SIGUNKNOWN');
});

t.test('no other message needs a field that we do not use', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  const { peer } = mock;
  const [[id], socket] = await Promise.all([once(peer, 'channel'), tunnel.dial('any:1')]);
  peer.send(encodeMessage(4, true));
  peer.send(encodeMessage(80, 'tcpip-forward', false));
  peer.send(encodeMessage(98, id, 'pty-req', false));
  peer.send(encodeMessage(CHANNEL_OPEN, 'x11', 9, 1000, 1000));
  t.equal(await roundTrip(socket), 'hello');

  peer.ignores.add(CHANNEL_OPEN);
  for (const [words, message] of [
    [['no route'], /any:1 \(no route\)$/],
    [[], /any:1$/],
  ]) {
    const [open, dial] = [nextMessage(peer, CHANNEL_OPEN), tunnel.dial('any:1')];
    peer.send(encodeMessage(92, (await open).readUInt32BE(1 + 4 + 'direct-tcpip'.length), 2, ...words));
    await fails(t, dial, { reason: 'target-unreachable' }, message);
  }
  peer.send(encodeMessage(91, 7));
  isError(t, await tunnel.closed, { reason: 'protocol' }, /a message of the host is cut short/);
});

t.test('a Cisco is offered group exchange, and asked for a prime that it has', async (t) => {
  const kex = 'diffie-hellman-group-exchange-sha256';
  const twice = (list) => [list, list];
  const lists = [kex, 'ssh-ed25519', ...['aes256-ctr', 'hmac-sha2-256', 'none', ''].flatMap(twice)];
  const kexinit = Buffer.concat([Buffer.alloc(17, 20), encode(...lists, false, 0)]);
  const padding = Buffer.alloc(4 + (8 - ((kexinit.length + 9) % 8)));
  for (const [version, bits] of [
    ['Cisco-1.25', 4096],
    ['Other-1.25', 8192],
  ]) {
    const request = encodeMessage(34, 2048, bits, 8192);
    let heard = Buffer.alloc(0);
    const host = await own(
      t,
      startTarget((socket) => {
        socket.write(`SSH-2.0-${version}\r\n`);
        socket.write(encode(Buffer.concat([Buffer.of(padding.length), kexinit, padding])));
        socket.on(
          'data',
          (chunk) => (heard = Buffer.concat([heard, chunk])).includes(request.subarray(0, 5)) && socket.end(),
        );
      }),
    );
    await rejection(connect(host.address, mock.options));
    t.same([heard.includes(kex), heard.includes(request)], [true, true], version);
  }
});

/** A host whose signatures pass through `change`, which gets a function that signs. */
async function signing(t, key, change) {
  const prototype = Object.getPrototypeOf(ssh2.utils.parseKey(key.privateKey));
  const { sign } = prototype;
  prototype.sign = function (...args) {
    return change(() => sign.apply(this, args));
  };
  t.teardown(() => (prototype.sign = sign));
  const host = await own(t, startScriptedHost(key));
  return { ...host, options: { ...host.options, hostKeys: pinnedHostKeys([key.publicKey]) } };
}

t.test('an RSA signature may lack its leading zero, and must still be right', async (t) => {
  // With one bit over whole bytes, at least half of a key's signatures begin with a zero.
  let [shortened, forges] = [0, false];
  const host = await signing(t, makeKey({ type: 'rsa', bits: 1025 }), (sign) => {
    const signature = forges ? Buffer.concat([Buffer.of(0), randomBytes(128)]) : sign();
    return signature[0] === 0 ? (shortened++, signature.subarray(1)) : signature;
  });
  while (shortened < 2) await t.resolves(tunnelTo(t, host));
  forges = true;
  await fails(
    t,
    connect(host.address, host.options),
    { reason: 'protocol' },
    /signature verification failed/,
  );
});

t.test("an ECDSA signature's numbers may have needless zeros", async (t) => {
  const host = await signing(t, makeKey({ type: 'ecdsa' }), (sign) => {
    const der = new Reader(sign().subarray(2));
    const padded = () => {
      const number = der.take(der.take(2)[1]);
      return Buffer.concat([Buffer.of(2, number.length + 1, 0), number]);
    };
    const body = Buffer.concat([padded(), padded()]);
    return Buffer.concat([Buffer.of(0x30, body.length), body]);
  });
  await t.resolves(tunnelTo(t, host));
});

t.test('a banner may be as long as ssh takes, under each kind of cipher', async (t) => {
  const all = [
    { cipher: ['aes128-gcm@openssh.com'] },
    { cipher: ['chacha20-poly1305@openssh.com'] },
    { cipher: ['aes256-ctr'], mac: ['hmac-sha2-256-etm@openssh.com'] },
    { cipher: ['aes128-ctr'], mac: ['hmac-sha2-512'] },
  ];
  const client = `
    import { connect, insecureAcceptAnyHostKey } from 'tunnelpool';
    const { host, username, auth, all } = JSON.parse(process.env.JOB);
    for (const algorithms of all) {
      const onBanner = (text) => console.log(text.length, /^x+$/.test(text));
      await (await connect(host, { username, auth, algorithms, onBanner, hostKeys: insecureAcceptAnyHostKey() })).close();
    }`;
  for (const bytes of [34_975, 39_000, 255 * 1024]) {
    const sshd = await own(
      t,
      startSshd({ flavour: 'openssh', config: [`Banner ${fileWith('x'.repeat(bytes))}`] }),
    );
    const env = { ...process.env, JOB: JSON.stringify({ ...sshd.options, host: sshd.address, all }) };
    for (const flags of [[], ['--no-addons']]) {
      const { stdout } = await promisify(execFile)(
        process.execPath,
        [...flags, '--input-type=module', '--eval', client],
        { env },
      );
      t.equal(stdout, `${Math.min(bytes, 64 * 1024)} true\n`.repeat(all.length), `${bytes} bytes ${flags}`);
    }
  }
});

t.test('a packet may be no longer than that, and after the login no longer than 35,000 bytes', async (t) => {
  const hostKeys = { verify: () => (mock.peer.send(encodeMessage(2, Buffer.alloc(257 * 1024))), true) };
  await fails(
    t,
    connect(mock.address, { ...mock.options, hostKeys }),
    { reason: 'protocol' },
    /Bad packet length/,
  );
  const tunnel = await tunnelTo(t, mock);
  mock.peer.send(encodeMessage(2, Buffer.alloc(39_000)));
  isError(t, await tunnel.closed, { reason: 'protocol' }, /Bad packet length/);
});

t.test('a host that names a port of its own choice by 0 still reaches the listener', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  await tunnel.ping();
  const { peer } = mock;
  takeOver(peer, GLOBAL_REQUEST, () => peer.send(encodeMessage(81, 4242)));
  const onSocket = t.captureFn((socket) => socket.on('error', () => {}));
  await tunnel.listen('127.0.0.1:0', onSocket);
  peer.send(encodeMessage(CHANNEL_OPEN, 'forwarded-tcpip', 9, 1000, 1000, '127.0.0.1', 0, '127.0.0.1', 5));
  await tunnel.ping();
  t.equal(onSocket.calls.length, 1);
});
