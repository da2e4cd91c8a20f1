import { readFileSync } from 'node:fs';
import fc from 'fast-check';
import t from 'tap';
import { hostAuthorities, insecureAcceptAnyHostKey, knownHosts, pinnedHostKeys } from 'tunnelpool';
import { encode, Reader } from '../../../dist/core/encoding.js';
import { RevocationFile } from '../../../dist/trust/host-keys/revocation-file.js';
import { RevocationList } from '../../../dist/trust/host-keys/revocation-list.js';
import { readHostCertificate } from '../../../dist/trust/keys/certificate.js';
import { hostKeyOf } from '../../../dist/trust/keys/public-key.js';
import {
  blobOf,
  hardwareSigner,
  hostCertificate,
  rsaSigner,
  signAgain,
} from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
import { dialerTo, logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { fails, own, tunnelTo } from '../../fixtures/scene.js';
import { startScriptedHost } from '../../fixtures/scripted-host.js';
import { fileWith } from '../../fixtures/ssh-client.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';

const [ca, key, rsa, ecdsa] = [makeKey(), makeKey(), makeKey({ type: 'rsa' }), makeKey({ type: 'ecdsa' })];
const certificate = hostCertificate(ca, key);
const serve = (t, line, ...config) =>
  sshdFor(t, {
    flavour: 'openssh',
    hostKeys: [key],
    config: [`HostCertificate ${fileWith(line)}`, ...config],
  });
const sshd = await serve(
  t,
  certificate,
  'LogLevel DEBUG1',
  'KexAlgorithms +diffie-hellman-group14-sha256,diffie-hellman-group-exchange-sha256',
);
const negotiated = () =>
  sshd
    .log()
    .match(/(?<=kex: host key algorithm: )\S+/g)
    .at(-1);
const context = { host: 'db', hostname: '127.0.0.1', port: 22, signal: new AbortController().signal };

t.test('trusts a certified host by the name that was dialled, and reports its bare key', async (t) => {
  const hostKeys = hostAuthorities([rsa.publicKey, `${ca.publicKey} our CA\r\n`]);
  t.equal(await logIn(sshd, { hostKeys }), key.fingerprint);
  t.match(await refusal(sshd, { hostKeys, via: dialerTo(sshd) }, 'db'), {
    reason: 'host-key-unknown',
    retryable: false,
    message: /db is not among them/,
  });
  t.match(await refusal(sshd, { hostKeys: hostAuthorities([rsa.publicKey]) }), {
    message: `${ca.fingerprint}, another authority than ${rsa.fingerprint}`,
  });
  t.match(await refusal(sshd, { hostKeys, algorithms: { hostKey: ['ssh-ed25519'] } }), {
    message: /showed no certificate/,
  });
});

t.test('a certificate works with each kind of key exchange', async (t) => {
  const hostKeys = hostAuthorities([ca.publicKey]);
  for (const kex of [
    'ecdh-sha2-nistp384',
    'diffie-hellman-group14-sha256',
    'diffie-hellman-group-exchange-sha256',
  ]) {
    t.equal(await logIn(sshd, { hostKeys, algorithms: { kex: [kex] } }), key.fingerprint, kex);
  }
});

t.test('asks for a certificate only where an authority covers the host', async (t) => {
  const file = (text) => knownHosts({ files: [fileWith(`* ${key.publicKey}\n${text}\n`)] });
  for (const [hostKeys, expected] of [
    [pinnedHostKeys([key.fingerprint]), 'ssh-ed25519'],
    [{ verify: () => true }, 'ssh-ed25519'],
    [file(`@cert-authority *.example ${ca.publicKey}`), 'ssh-ed25519'],
    [file(`@cert-authority * ${ca.publicKey}`), 'ssh-ed25519-cert-v01@openssh.com'],
  ]) {
    await logIn(sshd, { hostKeys });
    t.equal(negotiated(), expected);
  }
});

t.test(
  'of a host that shows only a certificate, a pin, a policy and acceptNew see the bare key',
  async (t) => {
    const only = await serve(t, certificate, 'HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com');
    for (const pin of [key.publicKey, key.fingerprint])
      await logIn(only, { hostKeys: pinnedHostKeys([pin]) });
    t.match(await refusal(only, { hostKeys: pinnedHostKeys([ca.publicKey]) }), {
      reason: 'host-key-changed',
    });
    let seen;
    await logIn(only, { hostKeys: { verify: (shown) => Boolean((seen = shown)) } });
    t.has(seen, { type: 'ssh-ed25519', blob: blobOf(key.publicKey), fingerprint: key.fingerprint });

    const path = fileWith('');
    const hostKeys = knownHosts({ files: [path], acceptNew: true });
    await logIn(only, { hostKeys });
    t.equal(readFileSync(path, 'utf8'), `[127.0.0.1]:${only.port} ${key.publicKey}\n`);
  },
);

t.test('acceptNew records no host whose certificate fails where an authority covers it', async (t) => {
  const text = `@cert-authority * ${rsa.publicKey}\n`;
  const path = fileWith(text);
  const error = await refusal(sshd, { hostKeys: knownHosts({ files: [path], acceptNew: true }) });
  t.match(error, { reason: 'host-key-unknown', message: `line at ${path}:1 has another authority` });
  t.equal(readFileSync(path, 'utf8'), text);
});

t.test('no policy trusts an RSA host key under 1,024 bits', async (t) => {
  const [weak, least] = await Promise.all(
    [1016, 1024].map((bits) => own(t, startScriptedHost(rsaSigner(bits)))),
  );
  const hostKeys = insecureAcceptAnyHostKey();
  await fails(t, tunnelTo(t, weak, { hostKeys }), { reason: 'host-key-unknown' }, /has 1016 bits/);
  await t.resolves(tunnelTo(t, least, { hostKeys }));
});

t.test("says what is wrong with an authority's line", async (t) => {
  for (const [keys, message] of [
    [[], /at least one key/],
    [ca.publicKey, /must be an array/],
    [[ca.privateKey], /keys\[0\] is a private key/],
    [[ca.publicKey, certificate], /keys\[1\] is a certificate/],
    [[`@cert-authority *.example ${ca.publicKey}`], /line of known_hosts/],
    [[`${ca.publicKey}\n${rsa.publicKey}`], /several lines/],
    [[`${ca.publicKey} ${rsa.publicKey}`], /keys\[0\] has several keys/],
    [[`${ca.publicKey} a\\n${key.publicKey}`], /several keys/],
    [[ca.fingerprint], /not a whole public key/],
    [[ca.publicKey.slice(0, -4)], /not a whole public key/],
    [[rsaSigner(768).publicKey], /too weak/],
  ]) {
    t.throws(() => hostAuthorities(keys), { reason: 'config', message });
  }
  t.throws(() => pinnedHostKeys([certificate]), { reason: 'config', message: /is a certificate/ });
});

const hardware = [hardwareSigner('ed25519'), hardwareSigner('ecdsa')];
const policy = hostAuthorities([ca, rsa, ecdsa, ...hardware].map((each) => each.publicKey));
const samples = [
  hostCertificate(ca, rsa, '-V', '-1h:+1h', '-O', 'extension:x@y=z'),
  hostCertificate(rsa, ecdsa),
  hostCertificate(ecdsa, key),
  ...hardware.map((signer) => signAgain(certificate, signer)),
].map(blobOf);

/** As a connection does it, for a host that holds whatever key the certificate names. */
async function verdictOn(blob) {
  let keyBlob;
  try {
    ({ keyBlob } = readHostCertificate(blob));
  } catch (error) {
    if (error instanceof RangeError && error.message.includes('is malformed')) return error.message;
    throw error;
  }
  const verdict = await policy.verify({ ...hostKeyOf(keyBlob), certificate: blob }, context);
  return verdict === true || verdict.detail;
}

t.test('no changed byte of a valid certificate is accepted', async (t) => {
  for (const sample of samples) {
    t.equal(await verdictOn(sample), true);
    const masks = fc.sample(fc.integer({ min: 1, max: 255 }), { seed: 4253, numRuns: sample.length });
    const accepted = [];
    for (const [at, mask] of masks.entries()) {
      const changed = Buffer.from(sample);
      changed[at] ^= mask;
      if ((await verdictOn(changed)) === true) accepted.push(at);
    }
    t.same(accepted, [], `each of ${sample.length} bytes`);
  }
});

t.test('nor is one with bytes cut, added or replaced, and the parser throws nothing else', async (t) => {
  const bytes = fc.oneof(fc.uint8Array({ maxLength: 12 }), fc.constantFrom(encode(0), encode(2 ** 32 - 1)));
  const cut = fc.oneof(fc.nat(8), fc.nat(1000));
  const property = fc.asyncProperty(
    fc.constantFrom(...samples),
    fc.nat(),
    cut,
    bytes,
    async (sample, place, length, added) => {
      const at = place % (sample.length + 1);
      const changed = Buffer.concat([sample.subarray(0, at), added, sample.subarray(at + length)]);
      return ((await verdictOn(changed)) === true) === changed.equals(sample);
    },
  );
  await t.resolves(fc.assert(property, { seed: 4253, numRuns: 2000 }));
});

t.test('an RSA key with needless zeros in a certificate is still revoked', async (t) => {
  const reader = new Reader(blobOf(rsa.publicKey));
  const [, , modulus] = [reader.bytes(), reader.bytes(), reader.bytes()];
  const pad = (fields) => {
    const at = fields.indexOf(modulus);
    const padded = encode(Buffer.concat([Buffer.of(0), modulus]));
    return Buffer.concat([fields.subarray(0, at - 4), padded, fields.subarray(at + modulus.length)]);
  };
  const blob = blobOf(signAgain(hostCertificate(ca, rsa), hardware[0], pad));
  t.equal(await verdictOn(blob), true);
  const shown = { ...hostKeyOf(readHostCertificate(blob).keyBlob), certificate: blob };
  for (const { publicKey } of [rsa, hardware[0]]) {
    t.match(await RevocationFile.at(fileWith(publicKey)).refusalOf(shown), { reason: 'host-key-revoked' });
  }
});

t.test('a list of nothing but certificates does not fall back to the bare key', async (t) => {
  const hostKeys = knownHosts({ files: [fileWith(`* ${key.publicKey}\n`)] });
  const algorithms = { hostKey: ['ssh-ed25519-cert-v01@openssh.com'] };
  t.match(await refusal(sshd, { hostKeys, algorithms }), {
    reason: 'host-key-unknown',
    message: /algorithms\.hostKey does not allow the bare key/,
  });
});

t.test('many hosts that search a long binary list hold no turn', async (t) => {
  const bitmap = Buffer.concat([Buffer.of(0x22), encode(encode(1, 0, Buffer.of(0x55)))]);
  const section = Buffer.concat([encode('', ''), ...Array(100_000).fill(bitmap)]);
  const head = [Buffer.from('SSHKRL\n\0'), encode(1), Buffer.alloc(24), encode('', '')];
  const file = RevocationFile.at(fileWith(Buffer.concat([...head, Buffer.of(1), encode(section)])));
  await file.read();
  const shown = { ...hostKeyOf(blobOf(key.publicKey)), certificate: blobOf(certificate) };
  const { cpuMs } = await longestStall(() =>
    Promise.all(Array.from({ length: 150 }, () => file.refusalOf(shown))),
  );
  t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
});

t.test('a long revocation list holds no turn', async (t) => {
  const text = Buffer.from(`${ca.publicKey}\n`.repeat(60_000) + key.publicKey);
  let list;
  const { cpuMs } = await longestStall(async () => (list = await RevocationList.parse(text)));
  t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
  t.same(
    [key, rsa].map((each) => list.hasKey(blobOf(each.publicKey))),
    [true, false],
  );
});
