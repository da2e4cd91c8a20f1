// Servers with login habits that sshd cannot be given. Each meets the real ssh, and us.
import { once } from 'node:events';
import { createServer } from 'node:net';
import ssh2 from 'ssh2';
import t from 'tap';
import { connect, pinnedHostKeys } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { encodeMessage } from '../../../dist/core/encoding.js';
import { tunnelpool, tunnelpoolOnTerminal } from '../../fixtures/command.js';
import { blobOf } from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
import { listen } from '../../fixtures/listen.js';
import { Peer } from '../../fixtures/scripted-host.js';
import { fileWith, sshConfig } from '../../fixtures/ssh-client.js';
import { BOTH_GET_IN, bothRefuse, verdicts } from '../../fixtures/verdicts.js';
import { rejection } from '../../fixtures/waits.js';

const [hostKey, first, second] = [makeKey(), makeKey(), makeKey()];
const rsa = makeKey({ type: 'rsa', bits: 1024 });
const password = 'hunter2';

/** `login` gets each request, and what it likes to remember of the connection. */
let habit;
const server = new ssh2.Server({ hostKeys: [hostKey.privateKey] }, (client) => {
  const { login = (request) => request.accept(), version, start } = habit;
  if (version)
    client._protocol._identRaw = Buffer.from(version.split('\n').at(-2).replace(/\r+$/, ''), 'latin1');
  const state = { peer: new Peer(client._protocol), protocol: client._protocol, requests: 0 };
  start?.(state);
  client.on('error', () => {}).on('session', () => client.end());
  client.on('authentication', (request) => (state.requests++, login(request, state)));
});
const host = await listen(
  createServer({ noDelay: true }, (socket) => {
    const [{ version }, { write }] = [habit, socket];
    if (version) socket.write = () => ((socket.write = write), socket.write(version, 'latin1'));
    server.injectSocket(socket);
  }),
);
t.teardown(() => host.close());

const knownHosts = fileWith(`* ${hostKey.publicKey}\n`);
const block = (...extra) => [
  ...['Host node', ...extra, 'HostName 127.0.0.1', `Port ${host.port}`, 'User ann'],
  ...[`UserKnownHostsFile ${knownHosts}`, `IdentityFile ${first.path}`, `IdentityFile ${second.path}`],
];
const both = (given, ...extra) => ((habit = given), verdicts(block(...extra), password));
async function logIn(given, options) {
  habit = given;
  await (await connect(host.address, { hostKeys: pinnedHostKeys([hostKey.publicKey]), ...options })).close();
}
async function logInAsking(askPrompt, ...extra) {
  const configFile = sshConfig(...block(...extra));
  await (await connect(await resolveHost('node', { configFile, askPrompt }))).close();
}
const isKey = (request, key) =>
  request.method === 'publickey' && request.key.data.equals(blobOf(key.publicKey));
const banner = (text) => encodeMessage(53, text, '');

/** Lists `password`, and takes it only in answer to this prompt. */
const atPrompt = (prompt, ...text) => ({
  login(request) {
    const refuse = () => request.reject(['password', 'keyboard-interactive']);
    if (request.method !== 'keyboard-interactive') return refuse();
    request.prompt([{ prompt, echo: false }], ...text, ([answer]) =>
      answer === password ? request.accept() : refuse(),
    );
  },
});

t.test('a host that wants no credential, and hangs up on any', async (t) => {
  const login = (request, { protocol }) =>
    request.method === 'none' ? request.accept() : protocol.disconnect(2);
  t.same(await both({ login }), BOTH_GET_IN);
  await t.resolves(logIn({ login }, { auth: [{ privateKey: first.privateKey }, { password }] }));
});

t.test('a host that lists password, and takes it only at a prompt', async (t) => {
  t.same(await both(atPrompt('Password: ')), BOTH_GET_IN);
  t.match(
    await both(atPrompt('Password: '), 'KbdInteractiveAuthentication no'),
    bothRefuse(/Tried password/),
  );
  const ask = t.captureFn(() => password);
  await t.resolves(logIn(atPrompt('Mot de passe : '), { auth: { password: ask } }));
  t.equal(ask.calls.length, 1, 'nobody is asked twice');
  await t.rejects(logIn(atPrompt('Code: '), { auth: { password } }), { message: /each prompt: "Code:"/ });
});

t.test('a password goes to no prompt once it is taken, has expired, or OpenSSH has refused it', async (t) => {
  const methods = ['password', 'keyboard-interactive'];
  for (const [name, judge, version] of [
    ['taken', (request) => request.reject(['keyboard-interactive'], true)],
    ['expired', (request) => request.requestChange('It has expired', () => request.reject(methods))],
    ['refused', (request) => request.reject(methods), 'SSH-2.0-OpenSSH_9.2\r\n'],
  ]) {
    const heard = [];
    const login = (request) => {
      if (request.method === 'none') return request.reject(methods);
      if (request.method === 'password') return judge(request);
      request.prompt([{ prompt: 'One-time password: ', echo: false }], (answers) => {
        heard.push(answers);
        request.reject(methods);
      });
    };
    await t.rejects(logIn({ login, version }, { auth: { password } }), { reason: 'auth' }, name);
    t.same(heard, [], name);
  }
});

t.test('an askPrompt that repeats itself, or fails, does not use up its tries', async (t) => {
  const methods = ['password', 'keyboard-interactive'];
  const heard = [];
  habit = {
    login(request) {
      if (request.method === 'keyboard-interactive')
        return request.prompt('Password: ', () => (heard.push('prompt'), request.reject(methods)));
      if (request.method === 'password') heard.push('password');
      request.reject(methods);
    },
  };
  await t.rejects(
    logInAsking(async () => password),
    { reason: 'auth' },
  );
  t.same(heard, ['prompt', 'prompt', 'password']);

  const cancel = t.captureFn(() => Promise.reject(new Error('cancelled')));
  await t.rejects(logInAsking(cancel, 'PreferredAuthentications password'), {
    cause: { message: 'cancelled' },
  });
  t.equal(cancel.calls.length, 1);
});

t.test('a host that wants an expired password changed', async (t) => {
  const login = (request) => {
    if (request.method !== 'password') return request.reject(['password']);
    request.requestChange('It has expired', (replacement) =>
      replacement === password ? request.accept() : request.reject(),
    );
  };
  t.same(await both({ login }), BOTH_GET_IN);
  await t.rejects(logIn({ login }, { auth: { password } }), { message: /password \(it has expired\)/ });
});

t.test('a host that takes no password is sent none', async (t) => {
  const methods = [];
  const login = (request) => (methods.push(request.method), request.reject(['publickey']));
  await t.rejects(logIn({ login }, { auth: { password } }), { reason: 'auth' });
  t.same(methods, ['none']);
});

t.test('a host that wants two keys, in the other order', async (t) => {
  const login = (request, state) => {
    if (!isKey(request, state.half ? first : second)) return request.reject(['publickey']);
    if (state.half || !request.signature) return request.accept();
    state.half = true;
    request.reject(['publickey'], true);
  };
  t.same(await both({ login }), BOTH_GET_IN);
});

t.test('a host that wants keyboard-interactive twice, or for ever', async (t) => {
  const wanting = (factors) => ({
    login(request, { requests }) {
      if (request.method !== 'keyboard-interactive') return request.reject(['keyboard-interactive']);
      request.prompt('Code: ', () =>
        requests > factors ? request.accept() : request.reject(['keyboard-interactive'], true),
      );
    },
  });
  const auth = { keyboardInteractive: () => ['1'] };
  t.same(await both(wanting(2)), BOTH_GET_IN);
  await t.resolves(logIn(wanting(2), { auth }));
  await t.rejects(logIn(wanting(Infinity), { auth }), { reason: 'auth' });
});

/** Each step judges one method. The host lists `methods`, or else only that of its next step. */
const inSteps = (steps, { methods, version } = {}) => ({
  version,
  login(request, state) {
    state.step ??= 0;
    const listed = () => methods ?? [steps[state.step].method];
    const verdict = (passed) => {
      if (!passed) return request.reject(listed());
      return ++state.step === steps.length ? request.accept() : request.reject(listed(), true);
    };
    const { method, judge } = steps[state.step];
    return request.method === method ? judge(request, verdict) : verdict(false);
  },
});
const STEPS = {
  password: { method: 'password', judge: (request, verdict) => verdict(request.password === password) },
  key: {
    method: 'publickey',
    judge: (request, verdict) =>
      isKey(request, first) && !request.signature ? request.accept() : verdict(isKey(request, first)),
  },
  'no prompts': {
    method: 'keyboard-interactive',
    judge: (request, verdict) => request.prompt([], () => verdict(true)),
  },
  prompt: {
    method: 'keyboard-interactive',
    judge: (request, verdict) =>
      request.prompt([{ prompt: 'Password: ', echo: false }], ([answer]) => verdict(answer === password)),
  },
};
const stepsOf = (names, options?) =>
  inSteps(
    names.split(', ').map((name) => STEPS[name]),
    options,
  );

t.test('logins in steps', async (t) => {
  const [byKey, byPassword] = [{ privateKey: first.privateKey }, { password }];
  const byPrompt = { keyboardInteractive: () => [password] };
  const all = { methods: ['publickey', 'password', 'keyboard-interactive'] };
  const openSsh = { version: 'SSH-2.0-OpenSSH_9.2\r\n' };
  for (const [names, auth, options, ssh = true] of [
    ['password, no prompts', byPassword],
    // Where the host lists every method at each step, ssh has given prompts up by the time they are wanted.
    ['password, no prompts', byPassword, all, false],
    ['password, prompt', [byPrompt, byPassword], all, false],
    ['password, no prompts, no prompts', byPassword],
    ['key, no prompts', byKey, openSsh],
    ['no prompts', byKey, openSsh],
    ['no prompts', byKey, all],
    ['no prompts, key', byKey],
    ['prompt, no prompts', byPassword],
    ['prompt, password', byPassword],
    ['password, password', byPassword],
    ['password, key, no prompts', [byKey, byPassword]],
  ]) {
    const name = `${names} ${JSON.stringify(options ?? {})}`;
    t.same(await both(stepsOf(names, options)), { ssh, ours: true }, name);
    await t.resolves(logIn(stepsOf(names, options), { auth }), name);
  }
});

t.test('a round with no prompts keeps to the configuration, and needs nobody to ask', async (t) => {
  const habit = stepsOf('key, no prompts');
  for (const line of [
    'KbdInteractiveAuthentication no',
    'BatchMode yes',
    'PreferredAuthentications publickey',
  ])
    t.match(await both(habit, line), bothRefuse(/wants more/), line);
  await t.resolves(logInAsking(undefined));
});

t.test(
  'a step that we cannot answer is named, and a wrong key starts no conversation with OpenSSH',
  async (t) => {
    await t.rejects(logIn(stepsOf('key, prompt'), { auth: { privateKey: first.privateKey } }), {
      reason: 'auth',
      message: /wants more\); keyboard-interactive, for which auth has no answer .*"Password:"/,
    });
    const heard = [];
    const login = (request) => (
      heard.push(request.method),
      request.reject(['publickey', 'keyboard-interactive'])
    );
    const auth = { privateKey: first.privateKey };
    await t.rejects(logIn({ login, version: 'SSH-2.0-OpenSSH_9.2\r\n' }, { auth }), { reason: 'auth' });
    t.same(heard, ['none', 'publickey']);
  },
);

t.test('NumberOfPasswordPrompts and KbdInteractiveDevices', async (t) => {
  for (const method of ['password', 'keyboard-interactive']) {
    const judge = (request, answer) => (answer === '3' ? request.accept() : request.reject([method]));
    habit = {
      login(request) {
        if (request.method !== method) return request.reject([method]);
        if (method === 'password') return judge(request, request.password);
        request.prompt('Code: ', ([answer]) => judge(request, answer));
      },
    };
    const counting =
      (count = 0) =>
      async () =>
        String(++count);
    await t.resolves(logInAsking(counting()));
    await t.rejects(logInAsking(counting(), 'NumberOfPasswordPrompts 2'), {
      message: new RegExp(`Tried ${method}; ${method}[;.]`),
    });
  }
  const device = {
    login: (request) =>
      String(request.submethods) === 'token' ? request.accept() : request.reject(['keyboard-interactive']),
  };
  t.same(await both(device, 'KbdInteractiveDevices token'), BOTH_GET_IN);
  t.match(await both(device), bothRefuse(/Tried keyboard-interactive;? ?(publickey|\.)/));
});

t.test('a host that names no signature algorithms', async (t) => {
  const silent = (hashAlgo, version) => ({
    version,
    start: ({ protocol }) => {
      const { _onHandshakeComplete: done } = protocol;
      protocol._onHandshakeComplete = (...args) => (
        (protocol._kex.remoteExtInfoEnabled = false),
        done(...args)
      );
    },
    login: (request) =>
      isKey(request, rsa) && request.hashAlgo === hashAlgo ? request.accept() : request.reject(['publickey']),
  });
  const key = `IdentityFile ${rsa.path}`;
  t.same(await both(silent(undefined), key, 'PubkeyAcceptedAlgorithms ssh-rsa'), BOTH_GET_IN);
  t.match(await both(silent(undefined), key), bothRefuse(/the host takes ssh-rsa, and Pubkey/));
});

t.test(
  'a host that lets us in while a prompt is open, or accepts the service without naming it',
  async (t) => {
    const login = (request, { protocol }) => {
      if (request.method !== 'keyboard-interactive') return request.reject(['keyboard-interactive']);
      request.prompt('Code, or approve on your phone: ', () => {});
      protocol.authSuccess();
    };
    t.same(await both({ login }), BOTH_GET_IN);
    const start = ({ protocol, peer }) => (protocol.serviceAccept = () => peer.send(Buffer.of(6)));
    t.same(await both({ start }), BOTH_GET_IN);
  },
);

t.test('odd version lines', async (t) => {
  for (const version of [
    'SSH-2.1-next\r\n',
    'SSH-2.0-x\r\r\n',
    'SSH-2.0- x\n',
    'SSH-2.0-caf\xe9 \xa9\r\n',
    'SSH-\r\nSSH-1.99-x\r\n',
  ]) {
    t.same(await both({ version }), BOTH_GET_IN, JSON.stringify(version));
  }
  for (const version of ['SSH-3.0-x\r\n', 'SSH-2.0-\r\n', 'SSH-2.0-a\0b\r\n']) {
    t.match(await both({ version }), bothRefuse(/version line/), JSON.stringify(version));
  }
});

const NOTICE = 'Notice\r\n\x1b[2JSign in at\thttps://login.example/a1\r\n';
const announcing = (then) => ({
  login(request, state) {
    if (state.requests === 1) state.peer.send(banner(NOTICE));
    then(request, state);
  },
});
const anyKey = { auth: { privateKey: first.privateKey } };

t.test("onBanner hears the host's text, made harmless, and a timeout quotes it", async (t) => {
  const heard = [];
  const onBanner = (...args) => heard.push(args);
  await logIn(
    announcing((request) => request.accept()),
    { ...anyKey, onBanner },
  );
  t.same(heard, [['Notice\n\\x1b[2JSign in at\thttps://login.example/a1\n', { host: host.address }]]);

  const error = await rejection(
    logIn(
      announcing(() => {}),
      { ...anyKey, deadlines: { authMs: 700 } },
    ),
  );
  t.match(error, {
    reason: 'timeout',
    message: 'The host said: "Notice \\x1b[2JSign in at https://login.example/a1"',
  });
  await t.rejects(logIn({}, { onBanner: 'yes' }), {
    reason: 'config',
    message: /onBanner must be a function/,
  });
});

t.test('a banner waits for the verdict on the host key, and has a limit', async (t) => {
  for (const trusted of [false, true]) {
    let heard = 0;
    let sent;
    const start = ({ peer }) => {
      sent = once(peer, '5').then(async () => {
        for (let count = 0; count < 3; count++) peer.send(banner('a'.repeat(30_000)));
        // Our answer to this shows that we have read the banners.
        peer.send(Buffer.of(192));
        await once(peer, '3');
      });
    };
    const hostKeys = { verify: () => sent.then(() => trusted) };
    const outcome = logIn({ start }, { ...anyKey, hostKeys, onBanner: (text) => (heard += text.length) });
    await (trusted ? outcome : t.rejects(outcome, { reason: 'host-key-unknown' }));
    t.equal(heard, trusted ? 64 * 1024 : 0);
  }
});

t.test('a prompt has its name and instructions, and text with no prompt is a banner', async (t) => {
  const login = (request) => {
    if (request.method !== 'keyboard-interactive') return request.reject(['keyboard-interactive']);
    request.prompt(['User: ', 'Code: '], 'Gate', 'Open\x07 the app', () =>
      request.prompt([], 'Gate', 'Approve it', () => request.accept()),
    );
  };
  const heard = [];
  const keyboardInteractive = (prompts) => (heard.push(...prompts), ['a', 'b']);
  await logIn({ login }, { auth: { keyboardInteractive }, onBanner: (text) => heard.push(text) });
  t.strictSame(heard, [
    { prompt: 'User: ', echo: true, name: 'Gate', instructions: 'Open\\x07 the app' },
    { prompt: 'Code: ', echo: true },
    'Gate\nApprove it',
  ]);
});

t.test('the command shows both, as plain text under the name of the host', async (t) => {
  habit = announcing(atPrompt('Password: ', 'Gate\x1b]0;title\x07', 'First line\nSecond line').login);
  const command = await tunnelpoolOnTerminal(t, ['check', '-F', sshConfig(...block()), 'node']);
  await command.waitFor(/\(node\) Password: /);
  command.child.stdin.write(`${password}\r`);
  const { exitCode, stdout } = await command.ended();
  t.equal(exitCode, 0);
  t.match(stdout, '(node) \\x1b[2JSign in at    https://login.example/a1');
  t.match(stdout, '(node) Gate\\x1b]0;title\\x07\r\n(node) First line\r\n(node) Second line\r\n');
  t.notOk(['\x1b[2J', '\x1b]', '\x07'].some((control) => stdout.includes(control)));

  habit = announcing((request) => request.accept());
  const hushed = tunnelpool(t, ['check', '-F', sshConfig(...block('LogLevel ERROR')), 'node']);
  t.has(await hushed.ended(), { exitCode: 0, stderr: '' });
});
