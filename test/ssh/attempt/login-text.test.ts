// The text that a login carries, from the host to a callback and from the caller to the host.
import { createServer } from 'node:net';
import ssh2 from 'ssh2';
import t from 'tap';
import { connect, pinnedHostKeys } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { makeKey } from '../../fixtures/keys.js';
import { listen } from '../../fixtures/listen.js';
import { fileWith, sshConfig } from '../../fixtures/ssh-client.js';

const hostKey = makeKey();
const RAW = 'a\x1b]0;b\x07\x9b\0\u202e\r\n\tc\rd';
const SHOWN = 'a\\x1b]0;b\\x07\\x9b\\x00\\u202e\n\tc\nd';
const LONGEST = 'é'.repeat(8192);

/** The secrets that have reached the host. */
const heard = [];
t.beforeEach(() => void (heard.length = 0));
const server = new ssh2.Server({ hostKeys: [hostKey.privateKey], banner: `${RAW}\r\n` }, (client) => {
  client.on('error', () => {});
  client.on('authentication', (request) => {
    const accept = (secrets) => (heard.push(...[secrets].flat()), request.accept());
    if (request.method === 'keyboard-interactive') {
      const prompts = [true, false].map((echo) => ({ prompt: RAW, echo }));
      request.prompt(prompts, RAW, RAW, (answers) => Array.isArray(answers) && accept(answers));
    } else if (request.method !== 'password') request.reject(['password', 'keyboard-interactive']);
    else if (request.password === 'expired') request.requestChange(RAW, accept);
    else accept(request.password);
  });
});
const host = await listen(createServer({ noDelay: true }, (socket) => server.injectSocket(socket)));
t.teardown(() => host.close());

async function logIn(auth, options) {
  const hostKeys = pinnedHostKeys([hostKey.publicKey]);
  await (await connect(host.address, { hostKeys, auth, ...options })).close();
}
async function logInByConfig(options, ...lines) {
  const configFile = sshConfig(
    ...['Host node', 'HostName 127.0.0.1', `Port ${host.port}`, 'NumberOfPasswordPrompts 1', ...lines],
    `UserKnownHostsFile ${fileWith(`* ${hostKey.publicKey}\n`)}`,
  );
  await (await connect(await resolveHost('node', { configFile, ...options }))).close();
}
const changePassword = (askNew) =>
  logInByConfig(
    { askPrompt: async (question) => (/^New/.test(question.prompt) ? askNew(question) : 'expired') },
    'PreferredAuthentications password',
  );

t.test("no callback gets a host's control characters", async (t) => {
  const keyboardInteractive = t.captureFn(() => ['a', 'b']);
  const onBanner = t.captureFn(() => {});
  await logIn({ keyboardInteractive }, { onBanner });
  t.strictSame(keyboardInteractive.calls[0].args[0], [
    { prompt: SHOWN, echo: true, name: SHOWN, instructions: SHOWN },
    { prompt: SHOWN, echo: false },
  ]);
  t.equal(onBanner.calls[0].args[0], `${SHOWN}\n`);

  const askPrompt = t.captureFn(async () => 'a');
  await logInByConfig({ askPrompt }, 'PreferredAuthentications keyboard-interactive');
  t.has(askPrompt.calls[0].args[0], { prompt: SHOWN, name: SHOWN, instructions: SHOWN });
  const askNew = t.captureFn(() => 'new');
  await changePassword(askNew);
  t.equal(askNew.calls[0].args[0].instructions, SHOWN);
});

t.test('a secret of 16 KiB is sent', async (t) => {
  await logIn({ password: LONGEST });
  await logIn({ keyboardInteractive: () => [LONGEST, ''] });
  await changePassword(() => LONGEST);
  t.same(heard, [LONGEST, LONGEST, '', LONGEST]);
});

t.test('a longer one is refused, and never sent', async (t) => {
  const locked = makeKey({ passphrase: 'right' });
  const message = /is longer than 16 KiB/;
  for (const long of [`${LONGEST}a`, 'a'.repeat(50_000_000)]) {
    for (const [option, auth] of [
      ['auth.password', { password: long }],
      ['auth.password', () => ({ password: long })],
      ['auth.agent', { agent: long }],
      ['auth[0].passphrase', [{ privateKey: locked.privateKey, passphrase: long }]],
    ])
      await t.rejects(logIn(auth), { reason: 'config', option, message });
    await t.rejects(logIn({ password: () => long }), { reason: 'auth', message });
    await t.rejects(logIn({ keyboardInteractive: () => ['', long] }), { reason: 'auth', message });
    await t.rejects(
      changePassword(() => long),
      { reason: 'auth', message },
    );
    const onWarning = t.captureFn(() => {});
    const askPassphrase = async () => long;
    await t.rejects(logInByConfig({ askPassphrase, onWarning }, `IdentityFile ${locked.path}`));
    t.match(onWarning.calls[0].args[0], message);
  }
  await t.rejects(
    logIn({ keyboardInteractive: () => [LONGEST, 'a'] }),
    { message },
    'answers count together',
  );
  t.same(heard, []);
});

t.test('so is a list of over 1,024 credentials or public keys', async (t) => {
  const message = /has over 1024 items/;
  await t.rejects(logIn(Array(1025).fill({ password: 'a' })), { option: 'auth', message });
  const publicKeys = Array(1025).fill(hostKey.publicKey);
  await t.rejects(logIn({ agent: 'unused', publicKeys }), { option: 'auth.publicKeys', message });
});
