import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { createPool, insecureAcceptAnyHostKey, knownHosts, pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { nextEvent } from '../../fixtures/waits.js';

const hostKeys = ['ed25519', 'ecdsa', 'rsa'].map((type) => makeKey({ type }));
const [ed25519, , rsa] = hostKeys;
const stranger = makeKey();
const sshd = await sshdFor(t, { hostKeys });
const name = `[${sshd.host}]:${sshd.port}`;
const path = join(sshd.dir, 'own_known_hosts');

function fileWith(text, options = {}) {
  writeFileSync(path, text);
  return { hostKeys: knownHosts({ files: [path], ...options }) };
}

t.test('asks for the type of key that is on record, or pinned by its line', async (t) => {
  for (const { publicKey, fingerprint } of hostKeys) {
    t.equal(await logIn(sshd, fileWith(`${name} ${publicKey}\n`)), fingerprint);
    t.equal(await logIn(sshd, { hostKeys: pinnedHostKeys([publicKey]) }), fingerprint);
  }
});

t.test('refuses an unknown, changed or revoked key, with its fingerprint and place', async (t) => {
  const cases = [
    ['', 'host-key-unknown', path],
    [`\n${name} ${stranger.publicKey}\n`, 'host-key-changed', `${path}:2`],
    [`${name} ${ed25519.publicKey}\n@revoked * ${ed25519.publicKey}\n`, 'host-key-revoked', `${path}:2`],
    [`@cert-authority * ${stranger.publicKey}\n`, 'host-key-unknown', 'it showed no certificate'],
  ];
  for (const [text, reason, message] of cases) {
    const error = await refusal(sshd, fileWith(text));
    t.match(error, {
      reason,
      message,
      code: 'EACCES',
      retryable: false,
      phase: 'handshake',
      host: sshd.address,
    });
    t.match(error.message, ed25519.fingerprint);
  }
});

t.test('a fingerprint matches only the key that was negotiated, and the error says so', async (t) => {
  await t.resolves(logIn(sshd, { hostKeys: pinnedHostKeys([stranger.fingerprint, ed25519.fingerprint]) }));
  const pinned = { hostKeys: pinnedHostKeys([rsa.fingerprint]) };
  t.match(await refusal(sshd, pinned), { reason: 'host-key-changed', message: /key that was negotiated/ });
  t.equal(await logIn(sshd, { ...pinned, algorithms: { hostKey: ['rsa-sha2-256'] } }), rsa.fingerprint);
});

t.test('acceptNew records a host once under parallel attempts, and never takes a changed key', async (t) => {
  const options = fileWith('', { acceptNew: true });
  await Promise.all([logIn(sshd, options), logIn(sshd, options), logIn(sshd, options)]);
  t.equal(readFileSync(path, 'utf8'), `${name} ${ed25519.publicKey}\n`);
  writeFileSync(path, `${name} ${stranger.publicKey}\n`);
  t.match(await refusal(sshd, options), { reason: 'host-key-changed' });
  t.equal(readFileSync(path, 'utf8'), `${name} ${stranger.publicKey}\n`);
});

t.test('a pool connects at its next attempt after the file is mended', async (t) => {
  const pool = createPool({ ...sshd.options, ...fileWith(''), hosts: [sshd.address] });
  t.teardown(() => pool.close());
  t.match(await nextEvent(pool, 'attempt'), { error: { reason: 'host-key-unknown' } });
  writeFileSync(path, `${name} ${rsa.publicKey}\n`);
  t.notOk((await nextEvent(pool, 'attempt')).error);
});

t.test('insecureAcceptAnyHostKey takes any host', async (t) => {
  t.equal(await logIn(sshd, { hostKeys: insecureAcceptAnyHostKey() }), ed25519.fingerprint);
});

t.test("a caller's policy accepts only by true, and no login is tried before it does", async (t) => {
  const server = await sshdFor(t, { flavour: 'openssh' });
  const answers = [
    () => false,
    () => undefined,
    () => 'yes',
    async () => 1,
    () => ({}),
    () => Promise.reject(new Error('down')),
  ];
  for (const verify of answers) {
    t.match(await refusal(server, { hostKeys: { verify } }), { name: 'TunnelError', phase: 'handshake' });
  }
  const stalled = { hostKeys: { verify: () => new Promise(() => {}) }, deadlines: { handshakeMs: 500 } };
  t.match(await refusal(server, stalled), { reason: 'timeout', phase: 'handshake' });
  t.notMatch(server.log(), /publickey|authenticating user/);

  const verify = t.captureFn(async () => true);
  await logIn(server, { hostKeys: { verify } }, { name: 'db', host: server.address });
  t.match(verify.calls[0].args, [
    { type: 'ssh-ed25519', fingerprint: server.hostKeys[0].fingerprint },
    { host: 'db', hostname: server.host, port: server.port },
  ]);
});
