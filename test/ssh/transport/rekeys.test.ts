import { once } from 'node:events';
import { createConnection, createServer } from 'node:net';
import t from 'tap';
import { connect, hostAuthorities } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { encode, encodeMessage } from '../../../dist/core/encoding.js';
import { RekeySchedule } from '../../../dist/ssh/transport/rekey-schedule.js';
import { hostCertificate } from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
import { listen } from '../../fixtures/listen.js';
import { fails, isError, MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { nextMessage, startScriptedHost } from '../../fixtures/scripted-host.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededDigest,
  seededStream,
  startSink,
  startSource,
} from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const [KEXINIT, DATA, IGNORE] = [20, 94, encodeMessage(2, '')];
const sshd = await own(t, startSshd({ flavour: 'openssh', config: ['LogLevel DEBUG1'] }));
const mock = await own(t, startScriptedHost());
const exchanges = () => sshd.log().match(/SSH2_MSG_NEWKEYS received/g)?.length ?? 0;

t.test('rekey.bytes counts each direction, and no byte is lost', async (t) => {
  const [sink, source] = await Promise.all([own(t, startSink()), own(t, startSource(8 * MiB))]);
  const tunnel = await tunnelTo(t, sshd, { rekey: { bytes: MiB } });
  const start = exchanges();
  t.same(
    JSON.parse(await readText(seededStream(8 * MiB).pipe(await tunnel.dial(sink.address)))),
    seededDigest(8 * MiB),
  );
  const middle = exchanges();
  t.same(await digestOf(await tunnel.dial(source.address)), seededDigest(8 * MiB));
  // What is in flight when a rekey starts, a window at most, still goes under the old keys.
  for (const count of [middle - start, exchanges() - middle])
    t.ok(count >= 2 && count <= 9, `${count} rekeys`);
});

t.test('rekey.afterMs rekeys an idle tunnel again and again', async (t) => {
  const tunnel = await tunnelTo(t, sshd, { rekey: { afterMs: 20 } });
  const start = exchanges();
  await until(() => exchanges() >= start + 3);
  t.equal((await tunnel.exec('echo up')).stdout, 'up\n');
});

t.test('RekeyLimit becomes the option, and a bad option is named', async (t) => {
  const rekeyOf = async (...lines) =>
    (await resolveHost('db', { configFile: sshConfig(...loginBlock('db', sshd, ...lines)) })).rekey;
  t.strictSame(await rekeyOf('RekeyLimit 1M 1h'), { bytes: MiB, afterMs: 3_600_000 });
  t.strictSame(await rekeyOf('RekeyLimit default 52w'), { afterMs: 2 ** 31 - 1 });
  t.equal(await rekeyOf(), undefined);
  for (const [rekey, message] of [
    [{ bytes: 15 }, /rekey\.bytes must be/],
    [{ afterMs: 0 }, /rekey\.afterMs must be/],
    [{ ms: 1 }, /unknown option "ms" in rekey/],
  ]) {
    await fails(t, connect(sshd.address, { ...sshd.options, rekey }), { reason: 'config' }, message);
  }
});

t.test("the cipher's safe limit holds, whatever the option says", async (t) => {
  for (const [ciphers, bytes, limit] of [
    [['aes128-gcm@openssh.com', 'aes256-ctr'], undefined, 2 ** 36],
    [['aes128-ctr', 'chacha20-poly1305@openssh.com'], undefined, 2 ** 30],
    [['3des-cbc', '3des-cbc'], 2 ** 40, 2 ** 30],
  ]) {
    let started = 0;
    const schedule = new RekeySchedule({ bytes, deadlineMs: 1000 }, { start: () => started++ });
    schedule.finished(ciphers);
    schedule.loggedIn();
    const after = async (count) => (schedule.sent(count), await null, started);
    t.same([await after(limit - 1), await after(1), await after(1)], [0, 1, 1], ciphers.join());
    schedule.stop();
  }
});

/**
 * A tunnel whose rekeys have 800 ms, to a host that never takes one up, and sends `chatter` all the while. An upload
 * starts the rekey, and the host grants nothing for it unasked.
 */
async function stuckRekey(t, chatter, uploadBytes = 10_000) {
  const limits = { deadlines: { handshakeMs: 800 }, keepalive: { intervalMs: 200, timeoutMs: 600 } };
  const tunnel = await tunnelTo(t, mock, { ...limits, rekey: { bytes: uploadBytes } });
  const { peer } = mock;
  const [[id], socket] = await Promise.all([once(peer, 'channel'), tunnel.dial('any:1')]);
  socket.on('error', () => {}).resume();
  peer.ignores.add(KEXINIT).add(DATA);
  const begun = nextMessage(peer, KEXINIT);
  socket.write(Buffer.alloc(uploadBytes));
  await begun;
  const timer = setInterval(() => peer.send(chatter(id)), 20);
  void tunnel.closed.then(() => clearInterval(timer));
  return tunnel;
}

t.test('a rekey has a deadline, which only data that was queued before it extends', async (t) => {
  let chunks = 0;
  const tunnel = await stuckRekey(t, (id) =>
    ++chunks <= 50 ? encodeMessage(94, id, Buffer.alloc(5000)) : IGNORE,
  );
  isError(
    t,
    await tunnel.closed,
    { reason: 'lost', retryable: true },
    /a rekey did not finish within 800 ms/,
  );
  t.ok(chunks > 50, 'it outlasted a second of data');
});

t.test('window that is granted for an earlier upload extends it, and any more does not', async (t) => {
  let grants = 0;
  const tunnel = await stuckRekey(t, (id) => (grants++, encodeMessage(93, id, 2000)), 100_000);
  isError(t, await tunnel.closed, { reason: 'lost' }, /a rekey did not finish/);
  t.ok(grants > 50, 'it outlasted a second of grants');
});

t.test('nothing that the host can make up extends it for ever', async (t) => {
  const chatters = {
    'data for no channel': () => encodeMessage(DATA, 4242, Buffer.alloc(1000)),
    'data under grants that have not left': (id) => encodeMessage(95, id, 7, Buffer.alloc(32_000)),
    'replies to pings that have not left': () => encodeMessage(82),
  };
  const tunnels = [];
  for (const [name, chatter] of Object.entries(chatters)) tunnels.push([name, await stuckRekey(t, chatter)]);
  for (const [name, tunnel] of tunnels)
    t.match((await tunnel.closed).message, /a rekey did not finish/, name);
});

t.test('a host that draws grants all through a rekey fills no memory', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  const [[id], socket] = await Promise.all([once(mock.peer, 'channel'), tunnel.dial('any:1')]);
  socket.on('error', () => {});
  mock.peer.rekey();
  for (let count = 0; count < 10_100; count++) mock.peer.send(encodeMessage(95, id, 7, 'x'));
  isError(t, await tunnel.closed, { reason: 'protocol' }, /does not finish its rekey/);
});

t.test('closing in a rekey sends what that holds, but does not wait for one that is stuck', async (t) => {
  for (const stuck of [false, true]) {
    const tunnel = await tunnelTo(t, mock, { rekey: { bytes: 10_000 } });
    const { peer } = mock;
    const socket = (await tunnel.dial('any:1')).on('error', () => {});
    let closes = 0;
    let closed;
    if (stuck) peer.ignores.add(KEXINIT);
    peer.on('97', () => closes++);
    peer.once(String(KEXINIT), () => {
      socket.destroy();
      closed = tunnel.close({ drainMs: 0 });
    });
    const goodbye = nextMessage(peer, 1);
    peer.send(encodeMessage(2, Buffer.alloc(10_000)));
    await goodbye;
    await closed;
    t.equal(closes, stuck ? 0 : 1);
  }
});

t.test('an empty packet ends a strict first exchange', async (t) => {
  const empty = Buffer.concat([encode(12), Buffer.of(11), Buffer.alloc(11)]);
  const meddler = createServer((client) => {
    const host = createConnection(sshd.port, sshd.host).on('error', () => {});
    client.on('error', () => {}).on('close', () => host.destroy());
    client.pipe(host);
    host.on('data', (chunk) => {
      // sshd writes its KEXINIT in one piece, and then waits for us.
      const endsKexinit = chunk.includes('kex-strict-s');
      client.write(endsKexinit ? Buffer.concat([chunk, empty]) : chunk);
    });
  });
  const { address } = await own(t, listen(meddler));
  await fails(t, connect(address, sshd.options), { reason: 'protocol' }, /an empty packet/);
});

t.test('a host that asks for replies all through a rekey fills no memory', async (t) => {
  const tunnel = await tunnelTo(t, mock);
  mock.peer.rekey();
  for (let count = 0; count <= 10_000; count++) mock.peer.send(encodeMessage(80, 'x', true));
  isError(t, await tunnel.closed, { reason: 'protocol' }, /does not finish its rekey/);
});

t.test('in a rekey a certificate may be renewed, but the key may not change', async (t) => {
  const [ca, key, other] = [makeKey(), makeKey(), makeKey()];
  const host = await own(t, startScriptedHost({ ...key, certificate: hostCertificate(ca, key) }));
  const tunnel = await tunnelTo(t, host, { hostKeys: hostAuthorities([ca.publicKey]) });
  host.peer.show(key.privateKey, hostCertificate(ca, key, '-z', '2'));
  host.peer.rekey();
  await once(host.peer, 'rekeyed');
  t.equal(await roundTrip(await tunnel.dial('any:1')), 'hello');
  host.peer.show(other.privateKey, hostCertificate(other, other));
  host.peer.rekey();
  isError(t, await tunnel.closed, { reason: 'protocol' }, /host key changed in a rekey/);
});
