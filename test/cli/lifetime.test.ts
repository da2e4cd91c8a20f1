import { once } from 'node:events';
import { connect } from 'node:net';
import t from 'tap';
import { curl, echoThrough, tunnelpool } from '../fixtures/command.js';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText, roundTrip, startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const [a, b, echo] = await Promise.all([startSshd({ flavour: 'openssh' }), startSshd(), startEcho()]);
t.teardown(() => Promise.all([a.close(), b.close(), echo.close()]));

const config = sshConfig(
  ...loginBlock('a', a),
  ...loginBlock('b', b),
  ...loginBlock('piped', a, `ProxyCommand ${netcat} %h %p`),
);

async function start(t, ...args) {
  const [port, statusPort] = [await freePort(), await freePort()];
  const command = tunnelpool(t, [
    '-F',
    config,
    '-L',
    `${port}:${echo.address}`,
    '--status',
    `${statusPort}`,
    ...args,
  ]);
  const status = (path) => curl('-w', '%{http_code}', `http://127.0.0.1:${statusPort}${path}`);
  return { ...command, port, status };
}

async function openConnection(port) {
  const socket = connect(port, '127.0.0.1');
  socket.write('x');
  await once(socket, 'data');
  return socket;
}

t.test('--tunnels keeps that many to a destination, and says if it cannot', async (t) => {
  const relay = await startRelay(a);
  t.teardown(() => relay.close());
  relay.on('connection', (connection) => relay.connections.length === 3 && connection.reset());
  const command = await start(t, '--tunnels', '3:5', '-p', String(relay.port), 'a');
  await command.waitFor(/a: could not open another connection: /);
  t.equal(await echoThrough(command.port), 'hello');
  t.equal(relay.connections.filter(({ isClientClosed }) => !isClientClosed).length, 2);
});

t.test('fails over between destinations, and --status follows', async (t) => {
  const command = await start(t, 'a', 'b');
  await command.waitFor(/: ready/, 2);
  t.equal(await command.status('/readyz'), 'ok\na: ready\nb: ready\n200');

  await a.stop();
  await command.waitFor(/ a: backoff/);
  t.equal(await echoThrough(command.port), 'hello');
  t.match(await command.status('/metrics'), /^tunnelpool_hosts\{.*state="ready".*\} 1$/m);

  await b.stop();
  await command.waitFor(/ b: backoff/);
  t.match(await command.status('/readyz'), /^no destination is connected\n[^]*503$/);
  t.equal(await command.status('/healthz'), 'ok\n200');
  t.match(await command.status('/'), /404$/);

  const waiting = echoThrough(command.port);
  await Promise.all([a.start(), b.start()]);
  t.equal(await waiting, 'hello', 'a client that came during the outage is served after it');
});

t.test('drains on SIGTERM, and exits 0', async (t) => {
  const command = await start(t, 'piped');
  await command.waitFor(/: ready/);
  const socket = await openConnection(command.port);
  command.child.kill('SIGTERM');
  await command.waitFor(/SIGTERM/);
  t.match(await command.status('/readyz'), /^shutting down[^]*503$/);
  await t.rejects(echoThrough(command.port), { code: 'ECONNREFUSED' });
  t.equal(await roundTrip(socket, 'last words'), 'last words');
  t.match(await command.ended(), { exitCode: 0, stderr: /piped: closed\n$/ });
});

t.test('cuts with a reset what outlasts the drain, even if the host is frozen', async (t) => {
  const command = await start(t, '-R', `0:${echo.address}`, 'b');
  await command.waitFor(/b: listening/);
  const cut = t.rejects(readText(await openConnection(command.port)), { code: 'ECONNRESET' });
  b.freeze();
  t.teardown(() => b.thaw());
  t.equal((await command.stop()).exitCode, 0);
  await cut;
});

t.test('a second signal ends the drain, with a reset too', async (t) => {
  const command = await start(t, 'a');
  await command.waitFor(/: ready/);
  const cut = t.rejects(readText(await openConnection(command.port)), { code: 'ECONNRESET' });
  command.child.kill('SIGINT');
  await command.waitFor(/SIGINT/);
  const { exitCode, stderr } = await command.stop();
  const timeOf = (pattern) => Date.parse(stderr.match(pattern)[1]);
  t.ok(timeOf(/(\S+) a: closed/) - timeOf(/(\S+) SIGINT/) < 5000, 'before the drain would have ended');
  t.equal(exitCode, 0);
  await cut;
});

t.test('exits 1 if what a client has written is lost', async (t) => {
  const command = await start(t, `127.0.0.1:${await freePort()}`);
  await command.waitFor(/backoff/);
  const client = connect(command.port, '127.0.0.1').on('error', () => {});
  await once(client.end('last words'), 'finish');
  await command.status('/healthz');
  t.match(await command.stop(), { exitCode: 1, stderr: /before it could pass on all that was written/ });
});

t.test('says so while a host holds the remote port for a connection that died in silence', async (t) => {
  const relay = await startRelay(a);
  t.teardown(() => relay.close());
  const port = await freePort();
  const keepalive = [
    '-o',
    'ServerAliveInterval=1',
    '-o',
    'ServerAliveCountMax=1',
    '-o',
    'ExitOnForwardFailure=yes',
  ];
  const command = await start(t, ...keepalive, '-R', `${port}:${echo.address}`, `a:${relay.port}`);
  await command.waitFor(/: listening on localhost/);
  relay.forget();
  await command.waitFor(/will be asked for again/);
  t.match(await command.status('/readyz'), /^no destination listens for -R[^]*503$/);
  relay.connections[0].resume();
  await command.waitFor(/: listening on localhost/, 2);
  t.equal(await echoThrough(port), 'hello');
  t.match(await command.status('/readyz'), /200$/);
});

t.test('exits 0 on SIGTERM while no host can be reached', async (t) => {
  const command = await start(t, '-R', `0:${echo.address}`, `127.0.0.1:${await freePort()}`);
  await command.waitFor(/backoff.*(ECONNREFUSED|refused)/);
  t.equal((await command.stop()).exitCode, 0);
});

t.test('tells of a dial that fails, with -v of every dial, and with -q of nothing', async (t) => {
  const [port, closed] = [await freePort(), await freePort()];
  const verbose = await start(t, '-v', '-L', `${port}:127.0.0.1:${closed}`, 'a');
  await verbose.waitFor(/a: attempt took .*handshake \d/);
  await echoThrough(verbose.port);
  await verbose.waitFor(new RegExp(`a: dialled ${echo.address} in`));
  await t.rejects(echoThrough(port));
  await verbose.waitFor(new RegExp(`dial to 127.0.0.1:${closed} failed`));

  const quiet = await start(t, '-q', 'a');
  await until(() => echoThrough(quiet.port).catch(() => ''));
  t.same(await quiet.stop(), { exitCode: 0, stdout: '', stderr: '' });
});

t.test('goes on when the reader of its log has gone', async (t) => {
  const command = await start(t, '-v', 'a');
  await command.waitFor(/: ready/);
  command.child.stderr.destroy();
  for (let round = 0; round < 3; round++) t.equal(await echoThrough(command.port), 'hello');
  t.equal((await command.stop()).exitCode, 0);
});

t.test('outlives SIGUSR1 as autossh does, and opens no debugger', async (t) => {
  const port = await freePort();
  const env = { NODE_OPTIONS: '--inspect-port=0' };
  const command = tunnelpool(t, ['-F', config, '-L', `${port}:${echo.address}`, 'a'], env);
  await command.waitFor(/: ready/);
  command.child.kill('SIGUSR1');
  await command.waitFor(/SIGUSR1: ignored/);
  t.equal(await echoThrough(port), 'hello');
  t.notMatch((await command.stop()).stderr, /Debugger/);
});

t.test('a forward of some destinations waits for whichever of them comes back', async (t) => {
  const port = await freePort();
  const forward = `LocalForward ${port} ${echo.address}`;
  const some = sshConfig(
    ...loginBlock('down', a, forward),
    ...loginBlock('late', b, forward),
    ...loginBlock('other', a),
  );
  await b.stop();
  const command = tunnelpool(t, ['-v', '-F', some, `down:${await freePort()}`, 'late', 'other']);
  await command.waitFor(/other: ready/);
  const waiting = echoThrough(port);
  await b.start();
  t.equal(await waiting, 'hello');
  await command.waitFor(/late: dialled/);
  t.notMatch(command.output(), /other: dialled/);
});
