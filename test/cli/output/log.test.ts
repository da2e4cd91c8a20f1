// What the command says, and what it leaves unsaid.
import { once } from 'node:events';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { curl, echoThrough, tunnelpool } from '../../fixtures/command.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { fileWith, hostBlock, loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const [sshd, echo] = await Promise.all([startSshd({ flavour: 'openssh' }), startEcho()]);
t.teardown(() => Promise.all([sshd.close(), echo.close()]));
const node = ['-F', sshConfig(...loginBlock('node', sshd))];

t.test(
  'one line tells of a remote port that a replaced tunnel still holds, and /readyz follows',
  async (t) => {
    const relay = await startRelay(sshd);
    t.teardown(() => relay.close());
    const [local, remote, status] = [await freePort(), await freePort(), await freePort()];
    const forwards = ['-L', `${local}:${echo.address}`, '-R', `${remote}:${echo.address}`];
    const command = tunnelpool(t, [...node, ...forwards, '--status', `${status}`, `node:${relay.port}`]);
    const readyz = () => curl('-w', '%{http_code}', `http://127.0.0.1:${status}/readyz`);
    await command.waitFor(/: listening on localhost/);

    relay.forget();
    t.equal(await echoThrough(local), 'hello', 'a dial replaces the silent tunnel');
    await command.waitFor(/refused to listen/);
    t.match(await readyz(), /^no destination listens for -R[^]*503$/);

    relay.connections[0].resume();
    await command.waitFor(/: listening on localhost/, 2);
    t.equal(await echoThrough(remote), 'hello');
    t.match(await readyz(), /200$/);
    const { stderr } = await command.stop();
    t.equal(stderr.match(/refused to listen/g).length, 1);
    t.match(stderr, /^(\d{4}-\S+Z .*\n)+$/, 'every line is a line of the log');
  },
);

t.test('a process warning is one line of the log, and -q hushes it', async (t) => {
  const preload = join(tempDir(), 'warn.cjs');
  const warn = "process.emitWarning('two\\nlines', { type: 'TunnelpoolWarning', detail: 'a stack' })";
  // tap's module loader has a thread of its own, which runs the preload too.
  writeFileSync(
    preload,
    `if (require('worker_threads').isMainThread) process.once('beforeExit', () => ${warn});`,
  );
  const stderrOf = async (...flags) => {
    const env = { NODE_OPTIONS: `--require "${preload}"` };
    return (await tunnelpool(t, ['check', ...flags, ...node, 'node'], env).ended()).stderr;
  };
  t.match(await stderrOf(), /^\S+Z warning: two\\x0alines\n$/);
  t.equal(await stderrOf('-q'), '');
});

t.test('-q also hushes what is found while the configuration is read', async (t) => {
  const env = { HOME: tempDir(), PATH: tempDir() };
  mkdirSync(join(env.HOME, '.ssh'));
  writeFileSync(join(env.HOME, '.ssh', 'config'), '');
  const args = ['-i', sshd.userKey.path, `127.0.0.1:${await freePort()}`];
  t.match((await tunnelpool(t, ['check', ...args], env).ended()).stderr, /config is not read/);
  t.equal((await tunnelpool(t, ['check', '-q', ...args], env).ended()).stderr, '');
});

t.test('under -q, a refused login, host key or remote port is printed once', async (t) => {
  const config = sshConfig(
    ...hostBlock('locked', sshd, `IdentityFile ${makeKey().path}`),
    ...loginBlock('stranger', sshd, 'UserKnownHostsFile none'),
    ...loginBlock('busy', sshd, `RemoteForward /no/such/folder/socket ${echo.address}`),
    ...loginBlock('down', sshd, `Port ${await freePort()}`),
  );
  const status = await freePort();
  const command = tunnelpool(t, [
    '-qC',
    '-F',
    config,
    '--status',
    `${status}`,
    'locked',
    'stranger',
    'busy',
    'down',
  ]);
  await command.waitFor(/\n/, 3);
  await until(async () => {
    const metrics = await curl(`http://127.0.0.1:${status}/metrics`);
    return metrics.match(/attempts_total\{.*outcome="(auth|host-key-unknown)".*\} [2-9]/g)?.length === 2;
  }, 'a second refusal of each');
  const lines = (await command.stop()).stderr.trimEnd().split('\n');
  t.equal(lines.length, 3);
  t.match(lines.map((line) => line.replace(/^\S+ /, '')).sort(), [
    /^RemoteForward .* is refused/,
    /^locked: .*login as \S+ refused/,
    /^stranger: .*StrictHostKeyChecking=accept-new/,
  ]);
});

t.test('under -q, a login that has no usable key is a refusal too', async (t) => {
  const config = sshConfig(
    ...hostBlock('keyless', sshd),
    ...hostBlock('encrypted', sshd, `IdentityFile ${makeKey({ passphrase: 'unknown' }).path}`),
    ...hostBlock('agentless', sshd, 'IdentityAgent /no/such/agent'),
  );
  const { exitCode, stderr } = await tunnelpool(t, [
    '-fq',
    '-F',
    config,
    'keyless',
    'encrypted',
    'agentless',
  ]).ended();
  t.equal(exitCode, 1);
  for (const name of ['keyless', 'encrypted', 'agentless']) t.match(stderr, `Z ${name}: backoff`);
});

t.test('says once, even under -q, that a word which may be a command was taken as a host', async (t) => {
  // No query may leave this machine.
  const noNames = fileWith(
    `const dns = require('node:dns');
    const { lookup } = dns;
    dns.lookup = (name, ...rest) =>
      require('node:net').isIP(name) ? lookup(name, ...rest) : rest.at(-1)(new Error('ENOTFOUND'));
    require('node:module').syncBuiltinESMExports();`,
    'no-names.cjs',
  );
  const config = sshConfig(
    ...loginBlock('node', sshd),
    ...['Host proxied', 'ProxyCommand false', 'Host alias', 'HostName gone.invalid'],
  );
  const status = await freePort();
  const words = ['first', 'node', 'myscript', 'proxied', 'alias', 'ops@named'];
  const command = tunnelpool(t, ['-q', '-F', config, '--status', `${status}`, ...words], {
    NODE_OPTIONS: `--require "${noNames}"`,
  });
  await command.waitFor(/\n/, 2);
  await until(async () => {
    const metrics = await curl(`http://127.0.0.1:${status}/metrics`);
    return Number(/attempts_total\{outcome="unreachable"\} (\d+)/.exec(metrics)[1]) >= 15;
  }, 'about three failures of each');
  const lines = (await command.stop()).stderr.trimEnd().split('\n');
  t.same(
    lines
      .map((line) => /"(.*)" was taken as another destination.*runs no remote command/.exec(line)?.[1])
      .sort(),
    ['myscript', 'proxied'],
  );
});

t.test('all that is ignored shares one warning', async (t) => {
  const args = ['-M', '20000', '-Ctt', '-oIPQoS=af21', '-D', '0', ...node, 'node', 'sleep', '3600'];
  const command = tunnelpool(t, args, { AUTOSSH_POLL: '60', AUTOSSH_PORT: '0' });
  await command.waitFor(/node: ready/);
  const { stderr } = await command.stop();
  t.match(
    stderr,
    /warning: ignoring -M 20000, -C, -t, -o IPQoS, the remote command "sleep 3600" \(.*\), AUTOSSH_POLL\n/,
  );
  t.same(stderr.match(/warning|\S+: connecting/g), ['warning', 'node: connecting']);
});

t.test('-E takes the log, and stderr only the error that ends the command', async (t) => {
  const log = join(tempDir(), 'log');
  const args = [
    '-vv',
    '-E',
    log,
    '-oExitOnForwardFailure=yes',
    '-R',
    `/no/such/folder/socket:${echo.address}`,
  ];
  t.match(await tunnelpool(t, [...args, ...node, 'node']).ended(), {
    exitCode: 1,
    stderr: /^tunnelpool: -R .*\n$/,
  });
  t.match(readFileSync(log, 'utf8'), /tunnelpool:ssh [^]*node: ready\n[^]*tunnelpool: -R /);
});

t.test('a client that leaves during its dial is no failure', async (t) => {
  const port = await freePort();
  const command = tunnelpool(t, [...node, '-D', `${port}`, `node:${await freePort()}`]);
  await command.waitFor(/backoff/);
  const client = connect(port, '127.0.0.1');
  client.write(Buffer.of(5, 1, 0, 5, 1, 0, 1, 127, 0, 0, 1, echo.port >> 8, echo.port & 0xff));
  await once(client, 'data');
  client.resetAndDestroy();
  t.notMatch((await command.stop()).stderr, /dial to/);
});
