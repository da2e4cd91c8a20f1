import { once } from 'node:events';
import t from 'tap';
import { connect, hostAuthorities } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { encodeMessage } from '../../../dist/core/encoding.js';
import { RekeySchedule } from '../../../dist/ssh/transport/kex/rekey-schedule.js';
import { hostCertificate } from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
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

const [KEXINIT, IGNORE] = [20, encodeMessage(2, '')];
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

/** A tunnel whose rekeys have 800 ms, to a host that never takes one up, and sends `chatter` all the while. */
async function stuckRekey(t, chatter) {
  const limits = { deadlines: { handshakeMs: 800 }, keepalive: { intervalMs: 200, timeoutMs: 600 } };
  const tunnel = await tunnelTo(t, mock, { ...limits, rekey: { bytes: 10_000 } });
  const { peer } = mock;
  const [[id], socket] = await Promise.all([once(peer, 'channel'), tunnel.dial('any:1')]);
  socket.on('error', () => {}).resume();
  peer.ignores.add(KEXINIT);
  const begun = nextMessage(peer, KEXINIT);
  peer.send(encodeMessage(2, Buffer.alloc(10_000)));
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
