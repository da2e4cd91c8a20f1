// The real ssh and tunnelpool read the same configuration, meet the same host, and must agree.
import { execFile } from 'node:child_process';
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import { createServer } from 'node:net';
import ssh2 from 'ssh2';
import t from 'tap';
import { connect, pinnedHostKeys } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { encode, Reader } from '../../../dist/core/encoding.js';
import {
  blobOf,
  hardwareSigner,
  hostCertificate,
  lineOf,
  rsaSigner,
  signAgain,
  signKey,
} from '../../fixtures/host-certificates.js';
import { makeKey, sshKeygen } from '../../fixtures/keys.js';
import { listen } from '../../fixtures/listen.js';
import { needs } from '../../fixtures/needs.js';
import { condaForge } from '../../fixtures/programs.js';
import { fails, own } from '../../fixtures/scene.js';
import { startScriptedHost } from '../../fixtures/scripted-host.js';
import { fileWith, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';

const [ca, otherCa, key, stranger] = Array.from({ length: 4 }, () => makeKey());
const rsa = makeKey({ type: 'rsa' });
const curves = [256, 384, 521].map((bits) => makeKey({ type: 'ecdsa', bits }));
const trust = (authority, hosts = '*') => `@cert-authority ${hosts} ${authority.publicKey}`;
const revoked = (line, hosts = '*') => `@revoked ${hosts} ${line}`;
const plain = `* ${key.publicKey}`;
const UNKNOWN = 'host-key-unknown';
const REVOKED = 'host-key-revoked';

function sshdWith(t, certificates, { hostKeys = [key], config = [] } = {}) {
  const lines = certificates.map((line) => `HostCertificate ${fileWith(`${line}\n`)}`);
  return own(t, startSshd({ flavour: 'openssh', hostKeys, config: [...lines, ...config] }));
}

/** sshd would send its RSA key in the usual form, whatever its file holds. */
function startPaddingHost(privateKey, blob) {
  const shown = Object.create(ssh2.utils.parseKey(privateKey), { getPublicSSH: { value: () => blob } });
  const server = new ssh2.Server({ hostKeys: [privateKey] }, (client) => {
    client._protocol._hostKeys = { 'rsa-sha2-512': shown, 'rsa-sha2-256': shown };
    client.on('error', () => {}).on('authentication', (login) => login.accept());
  });
  return listen(createServer((socket) => server.injectSocket(socket)));
}

function configFor(host, knownHosts, settings) {
  return sshConfig(
    ...settings,
    ...[`HostName ${host.host}`, `Port ${host.port}`, `User ${host.username ?? 'anyone'}`],
    ...(host.userKey ? [`IdentityFile ${host.userKey.path}`] : []),
    `UserKnownHostsFile ${fileWith(`${knownHosts.join('\n')}\n`)}`,
    ...['StrictHostKeyChecking yes', 'BatchMode yes', 'IdentityAgent none', 'UpdateHostKeys no'],
    'KexAlgorithms curve25519-sha256',
  );
}

/** ssh asks for the login service only of a host that it trusts. */
function sshTrusts(ssh, configFile) {
  const args = ['-vF', configFile, '-o', 'PreferredAuthentications=none', 'host', 'true'];
  return new Promise((resolve) => {
    const child = execFile(ssh, args, (_error, _stdout, stderr) =>
      resolve(stderr.includes('SERVICE_ACCEPT received')),
    );
    // A mock host lets anyone in, and may never answer the command.
    child.stderr.on('data', (text) => text.includes('Authenticated to') && child.kill());
  });
}

/** `refusal` is our reason and words. The machine's own ssh may be older than 10, and is not asked if `newest` is set. */
async function agree(t, name, host, knownHosts, { refusal, settings = [], newest = false } = {}) {
  const configFile = configFor(host, knownHosts, settings);
  const clients = [(await condaForge('openssh=10')).bin('ssh'), ...(newest ? [] : ['ssh'])];
  const [error, ...theirs] = await Promise.all([
    resolveHost('host', { configFile })
      .then((resolved) => connect(resolved))
      .then((tunnel) => tunnel.close())
      .catch((thrown) => thrown),
    ...clients.map((ssh) => sshTrusts(ssh, configFile)),
  ]);
  t.strictSame(theirs, Array(clients.length).fill(!refusal), `ssh: ${name}`);
  t.equal(error?.reason, refusal?.[0], `we: ${name}`, { message: error?.message });
  if (refusal) t.match(error?.message, refusal[1]);
}

const test = (name, body) => t.test(name, needs.openssh10, body);

test('every type of host key, and every type of authority', async (t) => {
  const hostKeys = [key, rsa, ...curves];
  const authorities = [...curves, rsa, ca];
  const certificates = hostKeys.map((each, index) => hostCertificate(authorities[index], each));
  const sshd = await sshdWith(t, certificates, { hostKeys });
  const names = [
    'ssh-ed25519',
    'rsa-sha2-512',
    'rsa-sha2-256',
    ...curves.map((each) => each.publicKey.split(' ')[0]),
  ];
  for (const name of names) {
    const settings = [`HostKeyAlgorithms ${name}-cert-v01@openssh.com`];
    await agree(
      t,
      name,
      sshd,
      authorities.map((each) => trust(each)),
      { settings },
    );
  }
  for (const signer of [hardwareSigner('ed25519'), hardwareSigner('ecdsa'), rsaSigner(1024)]) {
    const host = await sshdWith(t, [signAgain(certificates[0], signer)]);
    await agree(t, signer.publicKey.split(' ')[0], host, [trust(signer)]);
  }
});

test('a certificate that is bad in one way', async (t) => {
  for (const [name, certificate, words, newest] of [
    ['expired', hostCertificate(ca, key, '-V', '-2d:-1d'), /certificate expired at 20/],
    ['not yet valid', hostCertificate(ca, key, '-V', '+1d:+2d'), /not valid until 20/],
    ["a user's", signKey(ca, key, '-n', '127.0.0.1'), /not a host certificate/],
    [
      'for other hosts',
      hostCertificate(ca, key, '-n', 'db,127.0.0.10'),
      /principals are db, 127.0.0.10, and/,
    ],
    ['for no host', signKey(ca, key, '-h'), /has no principals/, true],
    ['a critical option', hostCertificate(ca, key, '-O', 'critical:x@y=z'), /critical options \(x@y\)/],
    ['another authority', hostCertificate(otherCa, key), /signed by ssh-ed25519 SHA256.*another authority/],
  ]) {
    const sshd = await sshdWith(t, [certificate]);
    await agree(t, name, sshd, [trust(ca)], { refusal: [UNKNOWN, words], newest });
    if (name !== 'expired') continue;
    await agree(t, 'expired, with the key on record', sshd, [trust(ca), plain]);
    await agree(t, 'expired, with another key on record', sshd, [trust(ca), `* ${stranger.publicKey}`], {
      refusal: ['host-key-changed', /certificate expired.*ssh-keygen -R/],
    });
    await agree(t, 'expired, where only certificates are allowed', sshd, [trust(ca), plain], {
      settings: ['HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com'],
      refusal: [UNKNOWN, /expired.*HostKeyAlgorithms does not allow the bare key/],
      newest: true,
    });
  }
});

test("the authority's algorithm", async (t) => {
  const sshd = await sshdWith(t, [hostCertificate(rsa, key, '-t', 'ssh-rsa')]);
  await agree(t, 'SHA-1', sshd, [trust(rsa)], { refusal: [UNKNOWN, /algorithm "ssh-rsa"/] });
  await agree(t, 'SHA-1, allowed', sshd, [trust(rsa)], { settings: ['CASignatureAlgorithms +ssh-rsa'] });
});

test('principals', async (t) => {
  const flags = ['-n', 'db.example,*.web.example,UPPER', '-O', 'extension:x@y', '-V', '-1h:+1h'];
  const sshd = await sshdWith(t, [hostCertificate(ca, key, ...flags)]);
  const as = (alias, more) =>
    agree(t, alias, sshd, [trust(ca)], { settings: [`HostKeyAlias ${alias}`], ...more });
  await as('DB.example');
  await as('a.web.example', { newest: true });
  for (const alias of ['web.example', 'upper']) await as(alias, { refusal: [UNKNOWN, /is not among them/] });
});

test('the lines of known_hosts', async (t) => {
  const certificate = hostCertificate(ca, key);
  const sshd = await sshdWith(t, [certificate]);
  const withPort = `[127.0.0.1]:${sshd.port}`;
  for (const [name, lines, refusal, settings] of [
    ['for the port', [trust(ca, withPort)]],
    ['for the bare name', [trust(otherCa, withPort), trust(ca, '127.0.0.1')]],
    ['with an old key on record', [`${withPort} ${stranger.publicKey}`, trust(ca)]],
    ['the authority in a certificate', [trust({ publicKey: hostCertificate(otherCa, ca) })]],
    ['for other hosts', [trust(ca, '*.example')], [UNKNOWN, /No key for/]],
    ['negated', [trust(ca, '*,!*127.0.0.1*')], [UNKNOWN, /No key for/]],
    ['the authority on a plain line', [`* ${ca.publicKey}`], ['host-key-changed', /ssh-keygen -R/]],
    ['the key as an authority', [trust(key)], [UNKNOWN, /another authority/]],
    ['a revoked key', [trust(ca), revoked(key.publicKey)], [REVOKED, /It is marked @revoked/]],
    ['a revoked certificate', [trust(ca), revoked(certificate)], [REVOKED, /It is marked @revoked/]],
    ['a revoked certificate, and no authority', [plain, revoked(certificate)], [REVOKED, /@revoked/]],
    ['a revoked authority', [trust(ca), plain, revoked(ca.publicKey)], [REVOKED, /authority .* is marked/]],
    [
      'revoked for the bare name',
      [trust(ca, '127.0.0.1'), revoked(ca.publicKey, '127.0.0.1')],
      [REVOKED, /authority/],
    ],
    ['revoked for other hosts', [trust(ca), revoked(ca.publicKey, '*.example')]],
    [
      'a forbidden algorithm',
      [trust(ca)],
      [UNKNOWN, /algorithm "ssh-ed25519"/],
      ['CASignatureAlgorithms -ssh-ed25519'],
    ],
    [
      'no certificate asked for',
      [trust(ca)],
      [UNKNOWN, /showed no certificate/],
      ['HostKeyAlgorithms ssh-ed25519'],
    ],
  ]) {
    await agree(t, name, sshd, lines, { refusal, settings });
  }
});

test('a revocation counts where no authority covers the host', async (t) => {
  const sshd = await sshdWith(t, [hostCertificate(ca, key, '-z', '7')], { hostKeys: [key, rsa] });
  const path = fileWith('');
  sshKeygen('-kf', path, '-s', `${ca.path}.pub`, fileWith('serial: 7\n'));
  const [list, acceptNew] = [`RevokedHostKeys ${path}`, 'StrictHostKeyChecking accept-new'];
  const certificateFirst = 'HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com,ssh-ed25519';
  for (const [name, lines, settings, words] of [
    ['a new host, its authority', [revoked(ca.publicKey)], [acceptNew], /authority/],
    ['a known host, its authority', [plain, revoked(ca.publicKey)], [certificateFirst], /authority/],
    ['a new host, its serial', [], [acceptNew, list], /serial number 7/],
    ['a known host, its serial', [plain], [list], /serial number 7/],
    ['a trusted loopback', [], ['NoHostAuthenticationForLocalhost yes', list], /serial number 7/],
  ]) {
    await agree(t, name, sshd, lines, { settings, refusal: [REVOKED, words] });
  }
  await agree(t, 'a key of another type on record', sshd, [`* ${rsa.publicKey}`], { settings: [list] });
});

test('an RSA key with needless zeros is the same key', async (t) => {
  const reader = new Reader(blobOf(rsa.publicKey));
  const [type, exponent, modulus] = [reader.text(), reader.bytes(), reader.bytes()];
  const padded = lineOf(encode(type, exponent, Buffer.concat([Buffer.of(0), modulus])));
  const usual = await sshdWith(t, [], { hostKeys: [rsa] });
  const host = await own(t, startPaddingHost(rsa.privateKey, blobOf(padded)));
  const refusal = [REVOKED, /is revoked/];
  for (const [server, line] of [
    [usual, padded],
    [host, rsa.publicKey],
  ]) {
    const settings = ['StrictHostKeyChecking accept-new'];
    await agree(t, 'marked', server, [revoked(line)], { settings, refusal });
    await agree(t, 'listed', server, [], {
      settings: [...settings, `RevokedHostKeys ${fileWith(line)}`],
      refusal,
    });
  }
  for (const line of [padded, rsa.publicKey]) await agree(t, 'on record', host, [`* ${line}`]);
  for (const pin of [padded, rsa.fingerprint]) {
    const options = { username: 'anyone', auth: { password: 'any' }, hostKeys: pinnedHostKeys([pin]) };
    await t.resolves(connect(host.address, options).then((tunnel) => tunnel.close()));
  }
});

test('HostKeyAlgorithms', async (t) => {
  const [ecdsa] = curves;
  const sshd = await sshdWith(t, [hostCertificate(ca, key)], { hostKeys: [key, ecdsa] });
  const lines = [trust(otherCa), `* ${ecdsa.publicKey}`];
  await agree(t, 'a bad certificate hides a key of another type', sshd, lines, {
    refusal: ['host-key-changed', /another authority/],
  });
  await agree(t, 'unless that key is named first', sshd, lines, {
    settings: ['HostKeyAlgorithms ecdsa-sha2-nistp256,ssh-ed25519-cert-v01@openssh.com'],
  });
  await agree(t, 'an addition leaves certificates first', sshd, [trust(ca)], {
    settings: ['HostKeyAlgorithms +ssh-rsa'],
  });
});

test('a principal cannot change our message', async (t) => {
  const sshd = await sshdWith(t, [hostCertificate(ca, key, '-n', 'set hostKeys to x')]);
  await agree(t, 'whole', sshd, [trust(ca)], {
    refusal: [UNKNOWN, /set hostKeys to x, and .* not among them/],
  });
});

test('a host that shows only certificates', async (t) => {
  const hostKeys = [key, rsa];
  const config = ['HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com,rsa-sha2-512-cert-v01@openssh.com'];
  const sshd = await sshdWith(
    t,
    hostKeys.map((each) => hostCertificate(ca, each)),
    { hostKeys, config },
  );
  for (const each of hostKeys) await agree(t, 'a plain line', sshd, [`* ${each.publicKey}`]);
  await agree(t, 'no line', sshd, [], { refusal: [UNKNOWN, /No key for/] });
});

test('what sshd would not load', async (t) => {
  const good = blobOf(hostCertificate(ca, key));
  const forged = Buffer.concat([good.subarray(0, -1), Buffer.of(good.at(-1) ^ 1)]);
  const weak = rsaSigner(768);
  const hostWith = (blob, { privateKey } = key) =>
    own(t, startScriptedHost({ privateKey, certificate: lineOf(blob) }));
  const lines = [trust(ca), trust(weak)];
  await agree(t, 'a good one, from the same mock', await hostWith(good), lines);
  for (const [name, host, refusal, more = []] of [
    ['a wrong signature', await hostWith(forged), [UNKNOWN, /signature is not that of/], [plain]],
    [
      'a signature of no known algorithm',
      await hostWith(blobOf(signAgain(lineOf(good), { ...ca, sign: () => encode('junk', 'x') }))),
      [UNKNOWN, /signature is not that of/],
      [plain],
    ],
    [
      'a weak authority',
      await hostWith(blobOf(signAgain(lineOf(good), weak))),
      [UNKNOWN, /authority has 768 bits/],
    ],
    [
      "another host's certificate",
      await hostWith(good, stranger),
      ['protocol', /signature verification failed/],
    ],
    [
      'bytes to spare',
      await hostWith(Buffer.concat([good, Buffer.of(0)])),
      ['protocol', /malformed: bytes follow/],
    ],
    ['a bare key in its place', await hostWith(blobOf(key.publicKey)), ['protocol', /not a certificate/]],
    [
      'a weak host key',
      await own(t, startScriptedHost(weak)),
      [UNKNOWN, /has 768 bits/],
      [`* ${weak.publicKey}`],
    ],
  ]) {
    await agree(t, name, host, [...lines, ...more], { refusal });
  }
});

test('RevokedHostKeys', async (t) => {
  const certificate = hostCertificate(ca, key, '-z', '1000', '-I', 'node 7');
  const sshd = await sshdWith(t, [certificate]);
  const binary = (authority, ...lines) => {
    const path = fileWith('');
    sshKeygen(
      '-kf',
      path,
      '-s',
      authority ? `${authority.path}.pub` : 'none',
      fileWith(`${lines.join('\n')}\n`),
    );
    return path;
  };
  const serials = (...numbers) => binary(ca, ...numbers.map((number) => `serial: ${number}`));
  const near = [990, 992, 995, 997, 999, 1001, 1004, 1009];
  const edited = (path, edit) => (writeFileSync(path, edit(readFileSync(path))), path);
  const section =
    (type, ...fields) =>
    (bytes) =>
      Buffer.concat([bytes, Buffer.of(type), encode(encode(...fields))]);
  const bySerial = [REVOKED, /serial number 1000 is in RevokedHostKeys/];
  const byKey = [REVOKED, /It is in RevokedHostKeys/];
  const byAuthority = [REVOKED, /authority .* is in RevokedHostKeys/];
  const unread = (words) => ['config', new RegExp(`RevokedHostKeys .* cannot be read .*${words}`)];
  for (const [name, path, refusal, newest] of [
    ['other keys', fileWith(`# old\n\n  ${stranger.publicKey} a comment\n${rsa.publicKey}`)],
    ['the key', fileWith(`${stranger.publicKey}\n${key.publicKey}\n`), byKey],
    ['the certificate', fileWith(`${certificate}\n`), byKey],
    ['the authority', fileWith(`${ca.publicKey}\n`), byAuthority],
    ['a line of junk', fileWith(`${stranger.publicKey}\n${key.publicKey.slice(0, -8)}\n`), unread('line 2')],
    ['no file', `${fileWith('')}.gone`, unread('ENOENT')],
    ['binary: the key', binary(ca, `key: ${key.publicKey}`), byKey],
    ['binary: its SHA-1', binary(ca, `sha1: ${key.publicKey}`), byKey],
    ['binary: its SHA-256', binary(ca, `hash: ${key.fingerprint}`), byKey],
    ['binary: the authority', binary(ca, `key: ${ca.publicKey}`), byAuthority],
    ['binary: a serial', serials(1000, 900_000), bySerial],
    ['binary: the end of a range', serials('1-1000'), bySerial],
    ['binary: a bitmap', serials(...near, 1000), bySerial],
    ['binary: all around it', serials('1-500', ...near, '2000-900000', 999_999_999)],
    ["binary: another authority's serial", binary(otherCa, 'serial: 1000', 'id: node 7')],
    ['binary: the key ID, of any authority', binary(undefined, 'id: node 7'), [REVOKED, /key ID "node 7"/]],
    ['binary: cut short', edited(serials(5), (bytes) => bytes.subarray(0, -1)), unread('cut short')],
    ['binary: an unknown section', edited(serials(5), section(77)), unread('unknown type 77')],
    ['binary: a critical extension', edited(serials(5), section(255, 'x@y', true, '')), unread('"x@y"')],
    ['binary: another extension', edited(serials(5), section(255, 'x@y', false, '')), undefined, true],
  ]) {
    await agree(t, name, sshd, [trust(ca)], { refusal, newest, settings: [`RevokedHostKeys ${path}`] });
  }
  const settings = ['NoHostAuthenticationForLocalhost yes', `RevokedHostKeys ${fileWith(key.publicKey)}`];
  await agree(t, 'a bare key, even on a trusted loopback', sshd, [], { settings, refusal: byKey });

  const path = fileWith('');
  const host = await resolveHost('host', {
    configFile: configFor(sshd, [trust(ca)], [`RevokedHostKeys ${path}`]),
  });
  await (await connect(host)).close();
  writeFileSync(path, key.publicKey);
  await fails(t, connect(host), { reason: REVOKED });
  rmSync(path);
  await fails(t, connect(host), { reason: UNKNOWN }, /ENOENT\), so no host is trusted/);
});
