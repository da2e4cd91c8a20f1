// Keys of a type that OpenSSH 10.5 knows and we do not. Both read the same files, meet the same host, and must agree.
import { execFile, execFileSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect, hostAuthorities, pinnedHostKeys } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { encode } from '../../../dist/core/encoding.js';
import { hashedName } from '../../../dist/trust/host-keys/known-hosts-line.js';
import { hostCertificate, lineOf, signAgain } from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal } from '../../fixtures/logins.js';
import { needs } from '../../fixtures/needs.js';
import { tempDir } from '../../fixtures/processes.js';
import { condaForge } from '../../fixtures/programs.js';
import { own } from '../../fixtures/scene.js';
import { startScriptedHost } from '../../fixtures/scripted-host.js';
import { fileWith, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';

const TYPE = 'ssh-mldsa44-ed25519@openssh.com';
const [key, ca] = [makeKey(), makeKey()];
const plain = `* ${key.publicKey}`;

t.test("ssh's verdict", needs.openssh10, async (t) => {
  const { bin } = await condaForge('openssh=10');
  const keygen = (...args) => execFileSync(bin('ssh-keygen'), ['-q', ...args]);
  const [novel, novelCa] = [0, 1].map(() => {
    const path = join(tempDir(), 'key');
    keygen('-t', TYPE, '-N', '', '-C', '', '-f', path);
    return { path, publicKey: readFileSync(`${path}.pub`, 'utf8').trim() };
  });
  const sign = (authority, { publicKey }) => {
    const path = fileWith(publicKey);
    keygen('-s', authority.path, '-I', 'node', '-z', '7', '-h', '-n', '127.0.0.1', path);
    return readFileSync(`${path}-cert.pub`, 'utf8').trim();
  };
  const certificate = sign(novelCa, key);
  const start = (...config) => own(t, startSshd({ flavour: 'openssh-10', hostKeys: [key], config }));
  const bare = await start(`HostKey ${novel.path}`);
  const certified = await start(`HostCertificate ${fileWith(certificate)}`);

  function configFor(host, lines, settings) {
    const file = fileWith(`${lines.join('\n')}\n`);
    const configFile = sshConfig(
      ...[...settings, `HostName ${host.host}`, `Port ${host.port}`, `User ${host.username}`],
      ...[`IdentityFile ${host.userKey.path}`, `UserKnownHostsFile ${file}`, 'IdentityAgent none'],
      ...['StrictHostKeyChecking accept-new', 'BatchMode yes', 'UpdateHostKeys no'],
    );
    return { configFile, recorded: () => readFileSync(file, 'utf8').split('\n').length > lines.length + 1 };
  }
  async function verdictOfSsh({ configFile, recorded }) {
    const [error, said] = await new Promise((resolve) =>
      execFile(bin('ssh'), ['-nF', configFile, 'host', 'true'], (error, _, text) => resolve([error, text])),
    );
    if (!error) return recorded() ? 'recorded' : 'accepted';
    if (/REVOKED HOST KEY|revoked by file/.test(said)) return 'host-key-revoked';
    if (said.includes('Error checking host key')) return 'config';
    return said.includes('IDENTIFICATION HAS CHANGED') ? 'host-key-changed' : said;
  }
  const ourVerdict = ({ configFile, recorded }) =>
    resolveHost('host', { configFile })
      .then(async (resolved) => (await connect(resolved)).close())
      .then(
        () => (recorded() ? 'recorded' : 'accepted'),
        (error) => error.reason,
      );
  async function agree(name, verdict, host, lines, ...settings) {
    const [ssh, ours] = await Promise.all(
      [verdictOfSsh, ourVerdict].map((ask) => ask(configFor(host, lines, settings))),
    );
    t.same({ ssh, ours }, { ssh: verdict, ours: verdict }, name);
  }

  for (const [name, line] of [
    ['the unknown type', novel.publicKey],
    ['a certificate of it', sign(ca, novel)],
    ['a certificate of the very key', hostCertificate(ca, key)],
    ['a certificate from an unknown authority', certificate],
  ]) {
    const host = `[127.0.0.1]:${bare.port}`;
    await agree(name, 'host-key-changed', bare, [`${host} ${line}`]);
    await agree(`${name}, hashed`, 'host-key-changed', bare, [`${hashedName(host)} ${line}`]);
    await agree(`${name}, beside the key`, 'accepted', bare, [`${host} ${line}`, plain]);
    await agree(`${name}, for another host`, 'recorded', bare, [`other ${line}`]);
    await agree(`${name}, cut short`, 'recorded', bare, [`${host} ${line.slice(0, 400)}`]);
    const renamed = line.replace(/^\S+/, 'ssh-rsa-cert-v01@openssh.com');
    await agree(`${name}, under another type's name`, 'recorded', bare, [`${host} ${renamed}`]);
  }
  await agree('only revoked', 'recorded', bare, [`@revoked * ${novel.publicKey}`]);

  const trust = `@cert-authority * ${novelCa.publicKey}`;
  const onlyCertificates = 'HostKeyAlgorithms ssh-ed25519-cert-v01@openssh.com,ssh-ed25519';
  await agree('its certificate, and the key on record', 'accepted', certified, [plain, trust]);
  await agree('with no authority', 'accepted', certified, [plain], onlyCertificates);
  await agree('with nothing on record', 'recorded', certified, [], onlyCertificates);
  await agree('with another key', 'host-key-changed', certified, [trust, `* ${ca.publicKey}`]);
  for (const line of [novelCa.publicKey, sign(ca, novelCa)]) {
    await agree('a revoked authority', 'host-key-revoked', certified, [plain, `@revoked * ${line}`]);
    await agree('and a new host', 'host-key-revoked', certified, [`@revoked * ${line}`]);
  }

  const krl = (...lines) => {
    const path = fileWith('');
    keygen('-kf', path, '-s', `${novelCa.path}.pub`, fileWith(`${lines.join('\n')}\n`));
    return path;
  };
  for (const [name, verdict, path] of [
    ['another key', 'accepted', fileWith(`${novel.publicKey}\n${sign(ca, novel)}\n`)],
    ['the key after it', 'host-key-revoked', fileWith(`${novel.publicKey}\n${key.publicKey}\n`)],
    ['the authority', 'host-key-revoked', fileWith(`${novelCa.publicKey}\n`)],
    ["the authority's certificate", 'host-key-revoked', fileWith(`${sign(ca, novelCa)}\n`)],
    ['a key cut short', 'config', fileWith(`${novel.publicKey.slice(0, 400)}\n`)],
    ['binary: others', 'accepted', krl(`key: ${novel.publicKey}`, 'serial: 8')],
    ['binary: the authority', 'host-key-revoked', krl(`key: ${novelCa.publicKey}`)],
    ['binary: its digest', 'host-key-revoked', krl(`sha256: ${novelCa.publicKey}`)],
    ['binary: a serial', 'host-key-revoked', krl('serial: 7')],
  ])
    await agree(`RevokedHostKeys, ${name}`, verdict, certified, [plain], `RevokedHostKeys ${path}`);

  t.equal(await logIn(bare, { hostKeys: pinnedHostKeys([novel.publicKey, key.publicKey]) }), key.fingerprint);
  t.match(await refusal(bare, { hostKeys: pinnedHostKeys([novel.publicKey, ca.publicKey]) }), {
    reason: 'host-key-changed',
  });
  t.match(await refusal(certified, { hostKeys: hostAuthorities([novelCa.publicKey, ca.publicKey]) }), {
    reason: 'host-key-unknown',
    message: /signed by ssh-mldsa44.*we cannot check/,
  });
});

const future = lineOf(encode('future@example.com', 'one', 'two', 'three'));

t.test('keys of unknown types alone are no policy', async (t) => {
  for (const policy of [pinnedHostKeys, hostAuthorities])
    t.throws(() => policy([future]), { reason: 'config', message: /cannot check \(future@example.com\)/ });
});

t.test('a signature that cannot be checked proves nothing, whatever it calls itself', async (t) => {
  for (const algorithm of ['future@example.com', 'ssh-ed25519']) {
    const signer = { publicKey: future, sign: () => encode(algorithm, Buffer.alloc(64)) };
    const certificate = signAgain(hostCertificate(ca, key), signer);
    const host = await own(t, startScriptedHost({ privateKey: key.privateKey, certificate }));
    const hostKeys = hostAuthorities([future, ca.publicKey]);
    await t.rejects(connect(host.address, { ...host.options, hostKeys }), { message: /we cannot check/ });
  }
});
