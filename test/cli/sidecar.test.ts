// --probe, --drain and --log-format.
import { once } from 'node:events';
import { chmodSync, readFileSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import t from 'tap';
import { echoThrough, tunnelpool } from '../fixtures/command.js';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { own } from '../fixtures/scene.js';
import { fileWith, loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startSynDropper } from '../fixtures/stalls.js';
import { readText, startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const banner = fileWith('"},{"level":"fatal"}\n\x1b[2J\u2028\u202e\\ end\n');
const [open, closed, echo] = await Promise.all([
  own(t, startSshd({ flavour: 'openssh', config: [`Banner ${banner}`] })),
  own(t, startSshd({ flavour: 'openssh', config: ['AllowTcpForwarding no'] })),
  own(t, startEcho()),
]);
const config = sshConfig(...loginBlock('open', open), ...loginBlock('closed', closed));

async function start(t, ...args) {
  const [port, status] = [await freePort(), await freePort()];
  const flags = ['-F', config, '-L', `${port}:${echo.address}`, '--status', `${status}`];
  const command = tunnelpool(t, [...flags, ...args]);
  await command.waitFor(/: ready/);
  const get = async (path) => {
    const response = await fetch(`http://127.0.0.1:${status}${path}`);
    return `${response.status} ${await response.text()}`;
  };
  return { ...command, port, get };
}

async function openConnection(port) {
  const socket = connect(port, '127.0.0.1');
  await echoed(socket);
  return socket;
}

/** Throws for a line that is not JSON. */
const linesOf = (text) =>
  text
    .replace(/\n$/, '')
    .split('\n')
    .map((line) => JSON.parse(line));

t.test('/readyz fails while the only tunnel is paused', async (t) => {
  const host = await own(t, startKeeperHost());
  const relay = await own(t, startRelay(host));
  const viaRelay = sshConfig(...loginBlock('kept', host));
  const { get, port } = await start(t, '-F', viaRelay, '-p', `${relay.port}`, '--resume', 'kept');
  const socket = await openConnection(port);
  t.teardown(() => socket.destroy());
  relay.blackHole();
  const answer = echoed(socket);
  await until(async () => (await get('/readyz')).startsWith('503 no destination is connected'));
  relay.resume();
  relay.forget();
  t.equal(await answer, 'x');
  await until(async () => (await get('/readyz')).startsWith('200'));
});

t.test('--probe fails /readyz while the host forbids forwards, unless another allows them', async (t) => {
  const alone = await start(t, '--probe', echo.address, 'closed');
  t.match(await alone.get('/readyz'), /^503 --probe \S+ fails: .*AllowTcpForwarding.*\nclosed: ready\n$/);
  t.equal(await alone.get('/healthz'), '200 ok\n');

  const both = await start(t, '--probe', echo.address, '--replicas', 'closed', 'open');
  await both.waitFor(/: ready/, 2);
  for (let round = 0; round < 4; round++) t.match(await both.get('/readyz'), /^200 ok\n/);
});

t.test('/readyz follows every probed target', async (t) => {
  const port = await freePort();
  const command = await start(t, '--probe', echo.address, '--probe', `127.0.0.1:${port}`, 'open');
  t.match(await command.get('/readyz'), `503 --probe 127.0.0.1:${port} fails: `);
  const target = await own(t, startEcho({ port }));
  t.match(await command.get('/readyz'), /^200 ok/);
  await target.close();
  t.match(await command.get('/readyz'), /^503 --probe/);
});

t.test('a target that never answers fails /readyz, and requests share a probe', async (t) => {
  const { port } = await own(t, startSynDropper());
  const command = await start(t, '--probe', `127.0.0.1:${port}`, 'open');
  const answers = await Promise.all(Array.from({ length: 20 }, () => command.get('/readyz')));
  t.same(
    answers.filter((answer) => !/^503 --probe .* 5 s/.test(answer)),
    [],
  );
  const { exitCode, stderr } = await command.stop();
  t.equal(exitCode, 0);
  t.ok(stderr.match(/dial to \S+ failed/g).length < answers.length);
});

t.test('wrong usage of the three flags exits 2', async (t) => {
  for (const [line, stderr] of [
    ['--probe db:5432 open', /--probe db:5432 needs --status/],
    ['--status 0 --probe db open', /--probe db: expected host:port/],
    ['--status 0 --probe localhost:1 open closed', /--probe localhost:1: .*--replicas/],
    ['--drain -1 open', /--drain -1: expected a number of seconds, from 0/],
    ['--drain 5s open', /--drain 5s: expected a number of seconds/],
    ['--log-format xml open', /expected text or json/],
  ]) {
    t.match(await tunnelpool(t, ['-F', config, ...line.split(' ')]).ended(), { exitCode: 2, stderr }, line);
  }
});

t.test('--drain gives open connections longer, and the command ends with the last', async (t) => {
  const command = await start(t, '--drain', '600', 'open');
  const socket = await openConnection(command.port);
  command.child.kill('SIGTERM');
  await command.waitFor(/SIGTERM: open connections have 600 s/);
  await sleep(5500);
  t.equal(await echoed(socket), 'x');
  t.match(await command.get('/readyz'), /^503 shutting down/);
  socket.end();
  t.equal((await command.ended()).exitCode, 0);
});

t.test('--drain resets what outlasts it', async (t) => {
  const command = await start(t, '--drain', '1', 'open');
  const cut = t.rejects(readText(await openConnection(command.port)), { code: 'ECONNRESET' });
  t.equal((await command.stop()).exitCode, 0);
  await cut;
});

t.test("in JSON each line is an object, with an event's fields, and a host's text stays text", async (t) => {
  const relay = await own(t, startRelay(open));
  const [port, refusing] = [await freePort(), await freePort()];
  const flags = ['-vvC', '--log-format', 'json', '-L', `${port}:127.0.0.1:${refusing}`];
  const command = await start(t, ...flags, '-p', `${relay.port}`, 'open');
  await t.rejects(echoThrough(port));
  const cut = once(await openConnection(command.port), 'error');
  for (const connection of relay.connections) connection.reset();
  await cut;
  await command.waitFor(/"open: ready/, 2);
  const lines = linesOf((await command.stop()).stderr);
  const find = (pattern) => lines.find(({ msg }) => pattern.test(msg));

  t.ok(lines.every(({ time, level }) => Date.parse(time) && /^(debug|info|warn)$/.test(level)));
  t.match(find(/ignoring -C/), { level: 'warn' });
  t.match(find(/^tunnelpool:ssh /), { level: 'debug' });
  t.match(find(/^open: ready/), { level: 'info', event: 'state', host: 'open', to: 'ready' });
  t.match(find(/^dial to .* failed/), {
    ...{ level: 'warn', event: 'dial', target: `127.0.0.1:${refusing}` },
    error: { reason: 'target-unreachable', code: 'ECONNREFUSED', message: /127.0.0.1/ },
  });
  t.match(find(/^open: a tunnel closed, and cut/), {
    ...{ level: 'warn', event: 'tunnel', host: 'open', open: false, sockets: 1 },
    error: { reason: 'lost' },
  });
  t.match(find(/^\(open\) "/), { level: 'info', msg: '(open) "},{"level":"fatal"}' });
  t.match(find(/\\ end$/).msg, /^[ -~]+$/);
});

t.test('so are the errors of the command line and of the start', async (t) => {
  for (const [line, exitCode, ...messages] of [
    ['--frob --log-format json -p 0 open', 2, /^--frob is not/, /^-p 0/],
    ['--log-format=json', 2, /^no destination/],
    ['--log-format json -o ConnectTimeout=soon open', 2, /ssh refuses its configuration/],
    ['--log-format json -E /no/such/folder/log open', 1, /^cannot open the log file/],
    [`--log-format json -D ${echo.port} open`, 1, /^-D /],
    [`--log-format json -f -D ${echo.port} open`, 1, /^-D /],
  ]) {
    const outcome = await tunnelpool(t, ['-F', config, ...line.split(' ')]).ended();
    t.equal(outcome.exitCode, exitCode, line);
    t.match(
      linesOf(outcome.stderr),
      messages.map((msg) => ({ level: 'fatal', msg })),
    );
  }
});

t.test("so is a log file under -f, with a ProxyCommand's words, Node's warning and a crash", async (t) => {
  const log = join(tempDir(), 'log');
  const preload = fileWith(
    `if (require('worker_threads').isMainThread) process.on('SIGUSR2', () => {
      process.emitWarning('two\\nlines');
      setImmediate(() => { throw new Error('a bug'); });
    });`,
    'crash.cjs',
  );
  const args = ['-f', '--log-format', 'json', '-E', log, '-F', config, '-D', '0'];
  const proxy = ['-o', 'ProxyCommand=echo plain words >&2'];
  const command = tunnelpool(t, [...args, ...proxy, 'open'], { NODE_OPTIONS: `--require "${preload}"` });
  const { msg } = linesOf((await command.ended()).stderr).find((line) => /as process/.test(line.msg));
  process.kill(Number(/\d+/.exec(msg)[0]), 'SIGUSR2');
  const lines = linesOf(await until(() => /^[^]*a bug.*\n/.exec(readFileSync(log, 'utf8'))?.[0]));
  t.ok(lines.some((line) => line.msg.includes('plain words')));
  t.match(
    lines.filter(({ msg }) => /lines|a bug/.test(msg)),
    [
      { level: 'warn', msg: 'warning: two\\x0alines' },
      { level: 'fatal', msg: /^Error: a bug.* at / },
    ],
  );
});

t.test("so are the words of SSH_ASKPASS's program", async (t) => {
  const SSH_ASKPASS = fileWith('#!/bin/sh\necho the vault is sealed >&2\nexit 1\n');
  chmodSync(SSH_ASKPASS, 0o700);
  const args = [
    'check',
    '-q',
    '--log-format',
    'json',
    '-F',
    config,
    '-i',
    makeKey({ passphrase: 'secret' }).path,
  ];
  const { stderr } = await tunnelpool(t, [...args, 'open'], {
    SSH_ASKPASS,
    SSH_ASKPASS_REQUIRE: 'force',
  }).ended();
  t.equal(linesOf(stderr)[0].msg, '(SSH_ASKPASS) the vault is sealed');
});
