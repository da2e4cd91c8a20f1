// A ProxyCommand, side by side with ssh.
import { existsSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { tunnelpool, tunnelpoolOnTerminal } from '../fixtures/command.js';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { own, poolOf } from '../fixtures/scene.js';
import { fileWith, hostBlock, isRunning, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startEcho } from '../fixtures/targets.js';
import { BOTH_GET_IN, verdicts } from '../fixtures/verdicts.js';
import { until } from '../fixtures/waits.js';

const sshd = await startSshd({ flavour: 'openssh' });
t.teardown(() => sshd.close());

const LINK = 'https://sso.example/device?code=AB-12';
const relay = `${netcat} ${sshd.host} ${sshd.port}`;
const wrapper = (...lines) => `ProxyCommand sh ${fileWith(['set -eu', ...lines, ''].join('\n'))}`;
const resolve = (lines, options = {}) => resolveHost('node', { configFile: sshConfig(...lines), ...options });
const logIn = async (host) => (await connect(await host)).close();

/** Prints a link in two pieces and in colour, and connects once `signedIn` exists. */
function signIn() {
  const signedIn = join(tempDir(), 'signed-in');
  const line = wrapper(
    `printf 'Open \\033[1m' >&2; printf '${LINK}\\033[0m\\n' >&2`,
    `until [ -e ${signedIn} ]; do sleep 0.1; done`,
    `exec ${relay}`,
  );
  return { lines: loginBlock('node', sshd, line), finish: () => writeFileSync(signedIn, '') };
}

t.test('a key that it writes for each login is the one that is offered', async (t) => {
  const key = join(tempDir(), 'key');
  const mint = wrapper(
    `rm -f ${key} ${key}.pub; ssh-keygen -q -t ed25519 -N '' -f ${key}.new; mv ${key}.new ${key}`,
    `{ cat ${key}.new.pub ${sshd.userKey.path}.pub; } > ${join(sshd.dir, '.ssh/authorized_keys')}`,
    `exec ${relay}`,
  );
  const direct = hostBlock('node', sshd, `IdentityFile ${key}`, mint);
  const behindJump = [
    ...hostBlock('node', sshd, `IdentityFile ${key}`, 'ProxyJump edge'),
    ...loginBlock('edge', sshd, mint),
  ];
  for (const lines of [direct, behindJump]) {
    rmSync(key, { force: true });
    t.same(await verdicts(lines), BOTH_GET_IN);
    rmSync(key);
    const warnings = [];
    const host = resolve(lines, { onWarning: (line) => warnings.push(line) });
    await logIn(host);
    await logIn(host);
    t.same(warnings, []);
  }
});

t.test('a host key that it writes to known_hosts counts, whatever its type', async (t) => {
  const hostKeys = [makeKey(), makeKey({ type: 'ecdsa' })];
  const host = await own(t, startSshd({ flavour: 'openssh', hostKeys }));
  const known = fileWith('');
  const writing = ({ publicKey }) =>
    loginBlock(
      'node',
      host,
      ...[`UserKnownHostsFile ${known}`, 'HostKeyAlias node'],
      wrapper(`echo 'node ${publicKey.trim()}' > ${known}`, `exec ${netcat} ${host.host} ${host.port}`),
    );
  t.same(await verdicts(writing(hostKeys[1])), BOTH_GET_IN);
  writeFileSync(known, '');
  await t.resolves(logIn(resolve(writing(hostKeys[1]))));
  writeFileSync(known, '');
  await t.rejects(logIn(resolve(writing(makeKey({ type: 'ecdsa' })))), { reason: 'host-key-changed' });
});

t.test('with resume, both logins and each new carrier use the key that it last wrote', async (t) => {
  const host = await own(t, startKeeperHost());
  const [link, echo] = [await own(t, startRelay(host)), await own(t, startEcho())];
  const key = join(tempDir(), 'key');
  const mint = wrapper(
    `rm -f ${key}; ssh-keygen -q -t ed25519 -N '' -f ${key}`,
    `cat ${key}.pub > ${join(host.dir, '.ssh/authorized_keys')}`,
    `exec ${netcat} ${link.host} ${link.port}`,
  );
  const entry = await resolve(hostBlock('node', host, `IdentityFile ${key}`, mint));
  const socket = await poolOf(t, host, { hosts: [entry], resume: true }).dial(echo.address);
  const first = readFileSync(key, 'utf8');
  link.reset();
  t.equal(await echoed(socket), 'x');
  t.not(readFileSync(key, 'utf8'), first);
});

t.test('it has pipes, which a script can open by name', async (t) => {
  const line = wrapper('echo starting >/dev/stderr', `exec ${relay} </dev/stdin >/dev/stdout`);
  await t.resolves(logIn(resolve(loginBlock('node', sshd, line))));
  const withoutStderr = wrapper(`exec ${relay} </dev/stdin >/dev/stdout`);
  t.same(await verdicts(loginBlock('node', sshd, withoutStderr)), BOTH_GET_IN);
});

t.test('it ends by SIGHUP, and has time to clean up', async (t) => {
  const log = fileWith('');
  const line = wrapper(
    `trap 'sleep 0.7; echo cleaned >> ${log}; exit' HUP`,
    `exec 3<&0; ${relay} <&3 & while :; do sleep 0.1 & wait $! || :; done`,
  );
  t.same(await verdicts(loginBlock('node', sshd, line)), BOTH_GET_IN);
  await until(() => readFileSync(log, 'utf8') === 'cleaned\n'.repeat(2), 'both to clean up');
});

t.test('one that ignores SIGHUP is killed', async (t) => {
  const file = fileWith('');
  const line = wrapper(`trap '' HUP; echo $$ > ${file}`, `${relay} || :`, 'exec sleep 600');
  await logIn(resolve(loginBlock('node', sshd, line)));
  const pid = Number(readFileSync(file, 'utf8'));
  t.ok(pid > 0);
  await until(() => !isRunning(pid));
});

t.test('onBanner hears a link while the command waits, and the person has promptMs', async (t) => {
  const { lines, finish } = signIn();
  const host = await resolve(lines);
  const heard = [];
  const onBanner = (text, context) => {
    heard.push({ text, ...context });
    if (text.includes(LINK)) setTimeout(finish, 2500);
  };
  await t.resolves(logIn({ ...host, onBanner, deadlines: { versionMs: 2000 } }));
  t.equal(heard.map(({ text }) => text).join(''), `Open ${LINK}\n`);
  t.has(heard[0], { host: 'node', fromCommand: true });
});

t.test(
  'the wait for a sign-in ends, and is not begun if nobody saw the link or ConnectTimeout is set',
  async (t) => {
    const { lines } = signIn();
    const [host, limited] = await Promise.all([resolve(lines), resolve(['ConnectTimeout 2', ...lines])]);
    const [deadlines, onBanner] = [{ versionMs: 2000, promptMs: 100 }, () => {}];
    const late = { reason: 'timeout', phase: 'version', message: /no SSH version line.*sso\.example/ };
    await Promise.all([
      t.rejects(logIn({ ...host, deadlines, onBanner }), { ...late, message: /showed a link.*sso\.example/ }),
      t.rejects(logIn({ ...host, deadlines }), late),
      t.rejects(logIn({ ...limited, onBanner }), late),
    ]);
  },
);

t.test('a spinner neither hides a link nor lengthens the wait', async (t) => {
  const line = wrapper(`printf 'Open ${LINK} ' >&2`, `while :; do printf '\\r${LINK}' >&2; sleep 0.1; done`);
  const host = await resolve(loginBlock('node', sshd, line));
  await t.rejects(logIn({ ...host, onBanner() {}, deadlines: { versionMs: 2000, promptMs: 500 } }), {
    reason: 'timeout',
    message: /showed a link/,
  });
});

t.test('the command shows the link at once, even under -q', async (t) => {
  const { lines, finish } = signIn();
  const command = tunnelpool(t, ['check', '-q', '-F', sshConfig(...lines), 'node']);
  await command.waitFor(/\(node\) .*sso\.example/);
  finish();
  t.equal((await command.ended()).exitCode, 0);
});

t.test("a jump host's command is shown too, as text that cannot steer a terminal", async (t) => {
  const line = wrapper(`printf 'a\\033[2Jb\\033]0;title\\007c\\bd\\re\\n' >&2`, `exec ${relay}`);
  const lines = [...loginBlock('node', sshd, 'ProxyJump edge'), ...loginBlock('edge', sshd, line)];
  const { exitCode, stderr } = await tunnelpool(t, ['check', '-F', sshConfig(...lines), 'node']).ended();
  t.equal(exitCode, 0);
  t.match(stderr, /\(edge\) abc\\x08d\n.*\(edge\) e\n/);
});

t.test('on a terminal it can prompt', async (t) => {
  const answered = join(tempDir(), 'answered');
  const line = wrapper(
    `printf 'MFA code: ' >&2; read code </dev/tty; touch ${answered}$code`,
    `exec ${relay}`,
  );
  const config = sshConfig(...loginBlock('node', sshd, line));
  const command = await tunnelpoolOnTerminal(t, ['check', '-F', config, 'node']);
  await command.waitFor(/MFA code:/);
  command.child.stdin.write('4711\r');
  t.equal((await command.ended()).exitCode, 0);
  t.ok(existsSync(`${answered}4711`));
});
