import { copyFileSync, existsSync, mkdirSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost, sshSettings } from 'tunnelpool/ssh-config';
import { makeKey } from '../fixtures/keys.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { fileWith, hostBlock, isRunning, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { rejection, until } from '../fixtures/waits.js';

const sshd = await startSshd({ flavour: 'openssh' });
t.teardown(() => sshd.close());
const [hostKey] = sshd.hostKeys;

async function logIn(destination, lines, options = {}) {
  const tunnel = await connect(
    await resolveHost(destination, { configFile: sshConfig(...lines), ...options }),
  );
  await tunnel.close();
  return tunnel.info.fingerprint;
}

t.test('follows Include, patterns, Match and %h as ssh does', async (t) => {
  const included = fileWith('Host db-?\n HostName %h.internal\n Port 2200\n');
  const configFile = sshConfig(`Include ${included}`, 'Match !host web*', 'User ops');
  const host = await resolveHost('db-1', { configFile });
  t.has(host, { name: 'db-1', host: 'db-1.internal', port: 2200, username: 'ops' });
  t.same((await sshSettings('db-1', { configFile })).get('port'), ['2200']);
});

t.test('reads every form of a destination', async (t) => {
  const configFile = sshConfig('User ops', 'Port 2200');
  const forms = {
    'me@db': ['me', 'db', 2200],
    'db:23': ['ops', 'db', 23],
    'me@corp@db': ['me@corp', 'db', 2200],
    'CORP\\me@db': ['CORP\\me', 'db', 2200],
    '::1': ['ops', '::1', 2200],
    'me@[::1]:23': ['me', '::1', 23],
    'ssh://me%40corp@db:23/': ['me@corp', 'db', 23],
    'ssh://[::1]:23': ['ops', '::1', 23],
  };
  for (const [destination, expected] of Object.entries(forms)) {
    const { username, host, port } = await resolveHost(destination, { configFile });
    t.same([username, host, port], expected, destination);
  }
  t.has(await resolveHost('db', { configFile, options: ['Port=24', 'Port=25'] }), { port: 24 });
});

t.test('a name never becomes a flag or shell syntax', async (t) => {
  const ran = join(tempDir(), 'ran');
  const configFile = sshConfig(`Match exec "touch ${ran}"`, 'Port 22');
  for (const name of ['-v', 'a b', 'a;b', '$(true)', '-l@db', '`true`@db', 'ssh://a%3Bb@db', 'a\nb', '']) {
    await t.rejects(resolveHost(name, { configFile }), { reason: 'config' }, JSON.stringify(name));
  }
  t.notOk(existsSync(ran), 'ssh was never run');
  await t.rejects(resolveHost('$HOME@db', { configFile: sshConfig('ProxyCommand echo %r') }), {
    message: /%r in ProxyCommand .* not a plain word/,
  });
});

t.test('maps ConnectTimeout and ServerAlive*', async (t) => {
  const timesOf = async (...options) => {
    const { deadlines, keepalive } = await resolveHost('db', { configFile: sshConfig(), options });
    return { deadlines, keepalive };
  };
  t.same(await timesOf('ConnectTimeout=1m', 'ServerAliveInterval=30', 'ServerAliveCountMax=2'), {
    deadlines: { connectMs: 60_000, versionMs: 60_000, handshakeMs: 60_000 },
    keepalive: { intervalMs: 30_000, timeoutMs: 60_000 },
  });
  t.same(await timesOf('BatchMode=yes'), { deadlines: undefined, keepalive: undefined }, 'our defaults stay');
  t.equal((await timesOf('serveraliveinterval 0')).keepalive, false);
});

t.test('expands tokens and variables in paths, which may hold spaces', async (t) => {
  const folder = join(tempDir(), 'my keys');
  mkdirSync(folder);
  copyFileSync(sshd.userKey.path, join(folder, `${sshd.username}-node-${sshd.port}-5%`));
  copyFileSync(join(sshd.dir, 'known_hosts'), join(folder, 'known hosts'));
  process.env.KEY_FOLDER = folder;
  const files = `UserKnownHostsFile ${folder.replace(' ', '-')} "${folder}/known hosts"`;
  const lines = hostBlock('node', sshd, 'IdentityFile ${KEY_FOLDER}/%r-%n-%p-5%%', files);
  t.equal(await logIn('node', lines), hostKey.fingerprint);
});

t.test('%C is the hash that ssh makes', async (t) => {
  const folder = tempDir();
  const lines = hostBlock('node', sshd, `ControlPath ${folder}/%C`, `IdentityFile ${folder}/%C`);
  const [path] = (await sshSettings('node', { configFile: sshConfig(...lines) })).get('controlpath');
  copyFileSync(sshd.userKey.path, path);
  t.equal(await logIn('node', lines), hostKey.fingerprint);
});

t.test('checks the host key', async (t) => {
  const withFile = (file, ...extra) =>
    logIn('node', loginBlock('node', sshd, `UserKnownHostsFile ${file}`, ...extra));
  const record = `[127.0.0.1]:${sshd.port}`;

  t.match(await rejection(withFile(fileWith(''))), {
    reason: 'host-key-unknown',
    message: /StrictHostKeyChecking=accept-new$/,
  });
  for (const mode of ['accept-new', 'no']) {
    const file = fileWith('');
    await withFile(file, `StrictHostKeyChecking ${mode}`);
    t.equal(readFileSync(file, 'utf8'), `${record} ${hostKey.publicKey}\n`, `${mode} records a new key`);
    const changed = fileWith(`${record} ${makeKey().publicKey}\n`);
    await t.rejects(withFile(changed, `StrictHostKeyChecking ${mode}`), { reason: 'host-key-changed' });
  }
  await t.resolves(withFile('/dev/null', 'StrictHostKeyChecking no'));
  await t.resolves(withFile('none', `GlobalKnownHostsFile ${fileWith(`${record} ${hostKey.publicKey}\n`)}`));
  await t.resolves(withFile('none', 'NoHostAuthenticationForLocalhost yes'));

  const global = fileWith('');
  await withFile('none', `GlobalKnownHostsFile ${global}`, 'StrictHostKeyChecking no');
  t.equal(readFileSync(global, 'utf8'), '', 'the global file is never written');

  const aliased = fileWith(`stable ${hostKey.publicKey}\n`);
  await t.resolves(withFile(aliased, 'HostKeyAlias Stable'));
  await t.rejects(withFile(aliased), { reason: 'host-key-unknown' });
});

t.test('a relative known_hosts file is read, also after one that does not exist yet', async (t) => {
  const changed = fileWith(`[127.0.0.1]:${sshd.port} ${makeKey().publicKey}\n`, 'known hosts');
  const cwd = process.cwd();
  process.chdir(dirname(changed));
  t.teardown(() => process.chdir(cwd));
  for (const first of [`${changed}.new`, 'new']) {
    const lines = [`UserKnownHostsFile "${first}" "known hosts"`, 'StrictHostKeyChecking accept-new'];
    await t.rejects(logIn('node', loginBlock('node', sshd, ...lines)), { reason: 'host-key-changed' });
  }
});

t.test('goes through each ProxyJump with its own settings', async (t) => {
  const key = makeKey();
  const bastion = await startSshd({
    flavour: 'openssh',
    host: '::1',
    username: 'gate',
    hostKeys: [makeKey()],
    authorizedKeys: [key.publicKey],
  });
  t.teardown(() => bastion.close());
  const lines = [
    ...loginBlock('node', sshd, 'ProxyJump outer,gate@bastion'),
    ...hostBlock('bastion', bastion, `IdentityFile ${key.path}`, 'User nobody'),
    ...loginBlock('outer', sshd, 'ProxyJump edge'),
    ...loginBlock('edge', sshd, `ProxyCommand ${netcat} %h %p`),
  ];
  const { jump } = await resolveHost('node', { configFile: sshConfig(...lines) });
  t.same(
    jump.map((hop) => [hop.name, 'via' in hop]),
    [
      ['edge', true],
      ['outer', false],
      ['gate@bastion', false],
    ],
  );
  t.equal(await logIn('node', lines), hostKey.fingerprint);
  t.match(bastion.log(), key.fingerprint);

  await t.rejects(logIn('node', ['Host bastion', 'UserKnownHostsFile none', ...lines]), {
    reason: 'host-key-unknown',
    message: /bastion/,
  });
  await t.rejects(logIn('node', ['ProxyJump bastion']), { reason: 'config', message: /loop/ });
});

t.test('a ProxyCommand gets its tokens, and its stderr reaches the error', async (t) => {
  const lines = loginBlock('node', sshd, 'ProxyCommand echo no route for %r %n %h %p >&2; exit 1');
  await t.rejects(logIn('node', lines), {
    message: new RegExp(`no route for ${sshd.username} node 127.0.0.1 ${sshd.port}`),
  });
});

t.test('uses the algorithms that the configuration names', async (t) => {
  const old = await startSshd({ flavour: 'openssh', config: ['Ciphers aes128-cbc'] });
  t.teardown(() => old.close());
  await t.rejects(logIn('old', loginBlock('old', old)), { reason: 'protocol' });
  await t.resolves(logIn('old', loginBlock('old', old, 'Ciphers +aes128-cbc')));
  t.notOk((await resolveHost('db', { configFile: sshConfig() })).algorithms, "ssh's defaults leave ours");
  await t.rejects(logIn('old', ['MACs umac-64@openssh.com']), { reason: 'config', message: /MACs.*umac-64/ });
});

t.test('warns of a key exchange that we lack, and fails if no other is left', async (t) => {
  const lacking = 'sntrup761x25519-sha512@openssh.com';
  const warningsOf = async (list) => {
    const warnings = [];
    const configFile = sshConfig(...loginBlock('db', sshd, `KexAlgorithms ${list}`));
    await resolveHost('db', { configFile, onWarning: (message) => warnings.push(message) });
    return warnings;
  };
  t.same(await warningsOf(`${lacking},curve25519-sha256`), [
    `db: KexAlgorithms has ${lacking}, which we lack. We offer curve25519-sha256`,
  ]);
  t.same(await warningsOf('+diffie-hellman-group14-sha1'), []);
  await t.rejects(warningsOf(lacking), { reason: 'config', message: /KexAlgorithms allows only sntrup/ });
});

t.test('names a setting that it cannot obey', async (t) => {
  await t.rejects(logIn('db', ['RevokedHostKeys /revoked']), {
    reason: 'config',
    message: /RevokedHostKeys/,
  });
  await t.rejects(logIn('db', ['ProxyUseFdpass yes']), { reason: 'config', message: /ProxyUseFdpass/ });
  const warnings = [];
  const onWarning = (message) => warnings.push(message);
  await logIn('node', loginBlock('node', sshd, 'BindInterface lo'), { onWarning });
  t.same(warnings, ['node: BindInterface is not supported, and has no effect']);
});

t.test('says what is wrong', async (t) => {
  const configFile = sshConfig();
  await t.rejects(resolveHost('db', { configFile: '/no/such/file' }), {
    reason: 'config',
    message: /\/no\/such/,
  });
  await t.rejects(resolveHost('db', { configFile, options: ['Prot=1'] }), {
    message: /Bad configuration option/,
  });
  await t.rejects(resolveHost('db', { config: configFile }), { message: /unknown option "config"/ });
  await t.rejects(resolveHost('db', { configFile, askPassphrase: 'x' }), { message: /must be a function/ });

  const { PATH } = process.env;
  t.teardown(() => void (process.env.PATH = PATH));
  process.env.PATH = tempDir();
  await t.rejects(resolveHost('db', { configFile }), { reason: 'config', message: /no ssh is on the PATH/ });
});

t.test('an abort ends the wait for ssh', async (t) => {
  const configFile = sshConfig('Match exec "sleep 3"', 'Port 22');
  await t.rejects(resolveHost('db', { configFile, signal: AbortSignal.timeout(50) }), {
    name: 'TimeoutError',
  });
});

t.test('with no terminal, an abort or an exit also ends a Match exec that hangs', async (t) => {
  for (const ending of ['stop.abort()', 'process.exit()']) {
    const file = fileWith('');
    const configFile = sshConfig(`Match exec "sleep 60 & echo $$ $! > ${file}; wait"`);
    const script = `import { sshSettings } from 'tunnelpool/ssh-config';
      const stop = new AbortController();
      sshSettings('db', { configFile: '${configFile}', signal: stop.signal }).catch(() => {});
      process.stdin.once('data', () => ${ending});`;
    const child = spawnOwned(process.execPath, ['--input-type=module', '-e', script], { detached: true });
    t.teardown(() => killTree(child));
    const pids = await until(() => /(\d+) (\d+)\n/.exec(readFileSync(file, 'utf8'))?.slice(1).map(Number));
    child.stdin.write('\n');
    await t.resolves(
      until(() => !pids.some(isRunning)),
      ending,
    );
  }
});

t.test('a daemon that a Match exec has started is left running', async (t) => {
  const file = fileWith('');
  const configFile = sshConfig(`Match exec "sleep 60 >&- & echo $! > ${file}"`);
  await sshSettings('db', { configFile });
  const daemon = Number(readFileSync(file, 'utf8'));
  t.ok(isRunning(daemon));
  process.kill(daemon);
});

t.test('ssh runs once for each hop, and once for its own defaults', async (t) => {
  const asked = [];
  await resolveHost('node', {
    configFile: sshConfig('Host node', 'ProxyJump outer,inner'),
    readSettings: (name, options) => (asked.push(name), sshSettings(name, options)),
  });
  t.same(asked.sort(), ['inner', 'node', 'outer', 'user@host']);
});
