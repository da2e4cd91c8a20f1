import t from 'tap';
import { startAgent, startFakeAgent, startSecurityKeyAgent } from '../../fixtures/key-agents.js';
import { certify } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { defaultFlavour } from '../../fixtures/sshd.js';
import { until } from '../../fixtures/waits.js';

const types = ['ed25519', 'ecdsa', 'rsa'];
const authority = makeKey();
const sshd = await sshdFor(t);
// Dropbear knows no certificates.
const certifying = await sshdFor(t, {
  flavour: defaultFlavour === 'dropbear' ? 'openssh' : defaultFlavour,
  config: [`TrustedUserCAKeys ${authority.path}.pub`],
});

async function agentOf(t, ...keys) {
  const agent = await startAgent(...keys);
  t.teardown(() => agent.close());
  return agent.path;
}

for (const type of types) {
  t.test(`logs in with an agent's ${type} key, after one that the host does not know`, async (t) => {
    const key = makeKey({ type });
    sshd.authorize(key.publicKey);
    await t.resolves(logIn(sshd, { auth: { agent: await agentOf(t, makeKey(), key) } }));
  });

  t.test(`logs in with a certificate for an ${type} key`, async (t) => {
    const key = makeKey({ type });
    const { privateKey } = key;
    const keyOnly = await agentOf(t, key);
    const certificate = certify(authority, key, '-n', sshd.username, '-V', '-1h:+1h');
    t.match(await refusal(certifying, { auth: { privateKey } }), { reason: 'auth' }, 'the key alone fails');
    await t.resolves(logIn(certifying, { auth: { privateKey, certificate } }));
    await t.resolves(logIn(certifying, { auth: { agent: await agentOf(t, key) } }), 'held by an agent');
    await t.resolves(
      logIn(certifying, { auth: { agent: keyOnly, publicKeys: [certificate] } }),
      'whose key is held by an agent',
    );
  });
}

t.test('says why a certificate may have been refused', async (t) => {
  const key = makeKey();
  const cases = [
    [['-n', sshd.username, '-V', '20200101Z:20200102Z'], /expired at 2020-01-02T00:00:00Z/],
    [['-n', sshd.username, '-V', '+1d:+2d'], /not valid until/],
    [['-n', 'ann,bob'], /certificate \S+ for ann,bob/],
  ];
  for (const [flags, message] of cases) {
    const certificate = certify(authority, key, ...flags);
    for (const auth of [{ privateKey: key.privateKey, certificate }, { agent: await agentOf(t, key) }]) {
      t.match(await refusal(certifying, { auth }), { reason: 'auth', message });
    }
  }
});

t.test('falls back on the bare key where the host does not take its certificate', async (t) => {
  const key = makeKey();
  sshd.authorize(key.publicKey);
  const certificate = certify(authority, key, '-n', sshd.username);
  await t.resolves(logIn(sshd, { auth: { privateKey: key.privateKey, certificate } }));
});

t.test('logs in with a hardware key in an agent', async (t) => {
  const agent = await startSecurityKeyAgent();
  t.teardown(() => agent.close());
  sshd.authorize(agent.publicKey);
  await t.resolves(logIn(sshd, { auth: { agent: agent.address } }));
  await until(() => agent.sockets.size === 0, 'the connections to the agent to close');
});

t.test('publicKeys picks the right key from more than the host lets us try', async (t) => {
  const agent = await agentOf(t, ...Array.from({ length: 7 }, () => makeKey()), sshd.userKey);
  t.match(await refusal(certifying, { auth: { agent } }), { reason: 'auth', message: /too many/i });
  await t.resolves(logIn(certifying, { auth: { agent, publicKeys: [sshd.userKey.publicKey] } }));
  t.match(await refusal(sshd, { auth: { agent, publicKeys: [authority.publicKey] } }), {
    message: /holds none of publicKeys/,
  });
});

t.test('goes on past an agent that is gone, and names it if nothing else works', async (t) => {
  const agent = `${sshd.dir}/gone`;
  await t.resolves(logIn(sshd, { auth: [{ agent }, sshd.options.auth] }));
  t.match(await refusal(sshd, { auth: { agent } }), { reason: 'auth', message: /gone cannot be reached/ });
});

t.test('gives up on a silent agent at authMs, and closes the connection to it', async (t) => {
  const agent = await startFakeAgent(() => {});
  t.teardown(() => agent.close());
  const error = await refusal(sshd, { auth: { agent: agent.address }, deadlines: { authMs: 1000 } });
  t.match(error, { reason: 'timeout', phase: 'auth' });
  await until(() => agent.accepted === 1 && agent.sockets.size === 0, 'the connection to close');
});
