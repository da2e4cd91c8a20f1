import { setTimeout as sleep } from 'node:timers/promises';
import { inspect } from 'node:util';
import t from 'tap';
import { connect, createPool } from 'tunnelpool';
import { countDecryptions } from '../../fixtures/key-thread.js';
import { PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { startRelay } from '../../fixtures/relay.js';
import { own } from '../../fixtures/scene.js';
import { defaultFlavour } from '../../fixtures/sshd.js';
import { nextEvent } from '../../fixtures/waits.js';

const password = 'hunter2 ünd more';
const sshd = await sshdFor(t, { password });
const prompting = await sshdFor(t, { flavour: 'openssh', password, keyboardInteractive: true });
const rightKey = sshd.options.auth;
const wrongKey = { privateKey: makeKey().privateKey };

t.test('logs in with a password, and never shows a wrong one', async (t) => {
  await t.resolves(logIn(sshd, { auth: { password } }));
  const error = await refusal(sshd, { auth: { password: 'hunter3' } });
  t.match(error, { reason: 'auth', message: /password/ });
  t.notMatch(inspect(error, { depth: 9, showHidden: true }), 'hunter3');
});

t.test('calls a password function only if the host takes a password, and gives it promptMs', async (t) => {
  const ask = t.captureFn(async () => password);
  t.match(await refusal(await sshdFor(t), { auth: { password: ask } }), { message: /not a method/ });
  await logIn(sshd, { auth: [rightKey, { password: ask }] });
  t.equal(ask.calls.length, 0);
  await logIn(sshd, { auth: { password: ask } });
  t.equal(ask.calls.length, 1);

  const cases = [
    [() => 987654, { reason: 'auth', message: /password \(its function gave no string\)/ }],
    [
      () => Promise.reject('no terminal'),
      { reason: 'auth', message: /function failed/, cause: 'no terminal' },
    ],
    [() => new Promise(() => {}), { reason: 'timeout', message: /prompt got no answer/ }],
  ];
  for (const [password, expected] of cases) {
    t.match(await refusal(sshd, { auth: { password }, deadlines: { promptMs: 300 } }), expected);
  }
});

t.test('tries credentials in order, and none after the one that works', async (t) => {
  await t.resolves(logIn(sshd, { auth: [wrongKey, { password: 'wrong' }, rightKey] }));
  await t.resolves(logIn(sshd, { auth: [wrongKey, { password }] }));
  const keyboardInteractive = t.captureFn(() => [password]);
  await logIn(prompting, { auth: [rightKey, { keyboardInteractive }] });
  t.equal(keyboardInteractive.calls.length, 0);
  await logIn(prompting, { auth: [{ keyboardInteractive }, rightKey] });
  t.equal(keyboardInteractive.calls.length, 1);
});

t.test('gives a prompt promptMs, in place of authMs', async (t) => {
  const asked = [];
  const slowly = (prompts) => {
    asked.push(...prompts);
    return sleep(2500, [password]);
  };
  await logIn(prompting, { auth: { keyboardInteractive: slowly }, deadlines: { authMs: 2000 } });
  t.match(asked, [{ prompt: /password/i, echo: false }]);

  const auth = { keyboardInteractive: () => new Promise(() => {}) };
  t.match(await refusal(prompting, { auth, deadlines: { promptMs: 100 } }), {
    reason: 'timeout',
    phase: 'auth',
  });
});

t.test('reports an answer that is wrong, malformed or thrown', async (t) => {
  const cases = [
    [() => ['wrong'], /keyboard-interactive/],
    [() => password, /keyboardInteractive|keyboard-interactive/],
    [() => Promise.reject(new Error('no terminal')), /keyboardInteractive failed/],
  ];
  for (const [keyboardInteractive, message] of cases) {
    const error = await refusal(prompting, { auth: { keyboardInteractive } });
    t.match(error, { name: 'TunnelError', phase: 'auth', message });
    t.notMatch(inspect(error, { depth: 9 }), 'hunter2');
  }
});

t.test('passes two factors, in whichever order they are given', async (t) => {
  const flavour = defaultFlavour === 'dropbear' ? 'openssh' : defaultFlavour;
  const strict = await sshdFor(t, {
    flavour,
    password,
    config: ['AuthenticationMethods publickey,password'],
  });
  await t.resolves(logIn(strict, { auth: [rightKey, { password }] }));
  await t.resolves(logIn(strict, { auth: [{ password }, rightKey] }));
  t.match(await refusal(strict, { auth: rightKey }), { reason: 'auth', message: /password/ });
  t.match(await refusal(strict, { auth: { password } }), { reason: 'auth', message: /publickey/ });
});

t.test('passes a key and then a prompt', async (t) => {
  const config = ['AuthenticationMethods publickey,keyboard-interactive'];
  const strict = await sshdFor(t, { flavour: 'openssh', password, keyboardInteractive: true, config });
  await t.resolves(logIn(strict, { auth: [rightKey, { keyboardInteractive: () => [password] }] }));
});

t.test('calls an auth function for every attempt, and decrypts its key once for the pool', async (t) => {
  const server = await sshdFor(t);
  const privateKey = rewrite(server.userKey, PASSPHRASE);
  const decryptions = countDecryptions();
  const auth = t.captureFn(async () => ({ privateKey, passphrase: PASSPHRASE }));
  const first = { name: 'first', host: server.address };
  const pool = createPool({ ...server.options, auth, hosts: [first] });
  t.teardown(() => pool.close());
  await pool.ready();
  const back = nextEvent(pool, 'state', { from: 'connecting', to: 'ready' });
  await server.restart();
  await back;
  t.ok(auth.calls.length >= 2);
  t.match(auth.calls[0].args, [{ host: 'first', signal: AbortSignal }]);

  pool.update([
    first,
    { name: 'second', host: server.address, auth: { privateKey, passphrase: PASSPHRASE } },
  ]);
  await pool.ready({ count: 2 });
  t.equal(decryptions(), 1);
});

t.test('an auth function may give nothing, and the error says what the host accepts', async (t) => {
  t.match(await refusal(sshd, { auth: () => [] }), {
    reason: 'auth',
    message: /asks for publickey or password$/,
  });
});

t.test('gives a password to a host that asks for it only by keyboard-interactive', async (t) => {
  const config = ['PasswordAuthentication no'];
  const server = await sshdFor(t, { flavour: 'openssh', password, keyboardInteractive: true, config });
  await t.resolves(logIn(server, { auth: { password } }));
});

t.test('reports an auth function that throws, gives a bad key or hangs', async (t) => {
  const cause = new Error('the vault is sealed');
  t.match(await refusal(sshd, { auth: () => Promise.reject(cause) }), {
    message: /auth function failed/,
    cause,
  });
  t.match(await refusal(sshd, { auth: () => ({ privateKey: '~/.ssh/id_rsa' }) }), {
    reason: 'config',
    message: /looks like a path/,
  });
  let signal;
  const auth = (context) => new Promise(() => ({ signal } = context));
  t.match(await refusal(sshd, { auth, deadlines: { authMs: 100 } }), { reason: 'timeout', phase: 'auth' });
  t.ok(signal.aborted);
});

t.test('a reset after one refused key is an outage, not a refused login', async (t) => {
  const relay = await own(t, startRelay(prompting));
  const auth = [wrongKey, { keyboardInteractive: () => new Promise(() => relay.reset()) }];
  await t.rejects(connect(relay.address, { ...prompting.options, auth }), {
    reason: 'unreachable',
    retryable: true,
  });
});

t.test('an sshd that wants no credential lets in a user with a key that it does not know', async (t) => {
  const flavour = defaultFlavour === 'dropbear' ? 'openssh' : defaultFlavour;
  const open = await sshdFor(t, { flavour, password: '', config: ['PermitEmptyPasswords yes'] });
  await logIn(open, { auth: wrongKey });
  t.match(open.log(), /Accepted none/);
});
