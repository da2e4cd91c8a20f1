// Which machine a forward leads to, and who may use it.
import { statSync } from 'node:fs';
import { createServer } from 'node:net';
import { join } from 'node:path';
import ssh2 from 'ssh2';
import t from 'tap';
import { curl, echoThrough, tunnelpool } from '../../fixtures/command.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort, listen } from '../../fixtures/listen.js';
import { tempDir } from '../../fixtures/processes.js';
import { socksRequest } from '../../fixtures/proxy-clients.js';
import { own } from '../../fixtures/scene.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho, startHttp } from '../../fixtures/targets.js';

const a = await own(t, startSshd({ flavour: 'openssh' }));
const b = await own(t, startSshd({ flavour: 'openssh', host: '127.0.0.2' }));
const [echo, web] = [await own(t, startEcho()), await own(t, startHttp())];
const both = (...linesOfA) => [
  '-F',
  sshConfig(...loginBlock('a', a, ...linesOfA), ...loginBlock('b', b)),
  'a',
  'b',
];
const ambiguous = /is a different place on each destination\. Give one destination, or add --replicas/;

t.test("a forward to each destination's own machine is refused before anything logs in", async (t) => {
  const lines = ['localhost:1', '127.0.0.3:1', '[::1]:1', join(tempDir(), 'socket')].map((to) => [
    '-L',
    `0:${to}`,
  ]);
  for (const flags of [...lines, ['-o', 'LocalForward 5432 localhost:1']]) {
    t.match(await tunnelpool(t, [...flags, ...both()]).ended(), { exitCode: 2, stderr: ambiguous }, flags[1]);
  }
  const behindJump = both(`ProxyJump ${b.address}`);
  t.match(await tunnelpool(t, ['-L', `0:${echo.address}`, ...behindJump]).ended(), {
    exitCode: 2,
    stderr: ambiguous,
  });
  t.notMatch(a.log() + b.log(), 'Accepted publickey');
});

t.test('it is served with --replicas, or if only one destination has it', async (t) => {
  const [port, to] = [await freePort(), `localhost:${echo.port}`];
  for (const args of [['--replicas', '-L', `${port}:${to}`, ...both()], both(`LocalForward ${port} ${to}`)]) {
    const command = tunnelpool(t, args);
    await command.waitFor(/: ready/, 2);
    t.equal(await echoThrough(port), 'hello');
    await command.stop();
  }
});

t.test("a destination's own loopback address is reached through it alone", async (t) => {
  const command = tunnelpool(t, ['-v', '-L', `0:${echo.address}`, ...both()]);
  const [, port] = await command.waitFor(/listening on 127\.0\.0\.1:(\d+)/);
  await command.waitFor(/: ready/, 2);
  await Promise.all([1, 2, 3, 4].map(() => echoThrough(Number(port))));
  await command.waitFor(/a: dialled/, 4);
  t.notMatch(command.output(), 'b: dialled');
});

t.test("a proxy's client gets localhost only with --replicas", async (t) => {
  const [socks, http, url] = [await freePort(), await freePort(), `http://localhost:${web.port}/x`];
  const args = ['-D', `${socks}`, '--http-connect', `${http}`, ...both()];
  const clients = [
    ['-x', `socks5h://127.0.0.1:${socks}`, url],
    ['-px', `http://127.0.0.1:${http}`, url],
  ];
  const strict = tunnelpool(t, args);
  await strict.waitFor(/: ready/, 2);
  for (const client of clients) await t.rejects(curl(...client));
  await strict.waitFor(ambiguous, 2);
  await strict.stop();

  await tunnelpool(t, ['--replicas', ...args]).waitFor(/: ready/);
  for (const client of clients) t.equal(await curl(...client), 'hello from /x');
});

t.test('StreamLocalBindMask and StreamLocalBindUnlink apply to forwards and to --status', async (t) => {
  const [path, status] = ['forward', 'status'].map((name) => join(tempDir(), name));
  const args = ['-L', `${path}:${echo.address}`, '--status', status, ...both().slice(0, -1)];
  const modes = () => [path, status].map((each) => statSync(each).mode & 0o777);
  const first = tunnelpool(t, args);
  await first.waitFor(/: ready/);
  t.same(modes(), [0o600, 0o600]);
  t.match(await tunnelpool(t, args).ended(), { exitCode: 1, stderr: /already in use/ });

  const second = tunnelpool(t, ['-oStreamLocalBindUnlink=yes', '-oStreamLocalBindMask=0117', ...args]);
  await second.waitFor(/: ready/);
  await first.stop();
  t.same(modes(), [0o660, 0o660]);
  t.equal(await echoThrough(path), 'hello');

  second.child.kill('SIGKILL');
  await second.ended();
  await tunnelpool(t, args).waitFor(/: ready/);
  t.equal(
    await curl('--unix-socket', status, 'http://localhost/healthz'),
    'ok\n',
    'stale sockets are replaced',
  );
});

// A real sshd reports another machine only for a client that is on one.
async function hostWithClients(t, ...flags) {
  let connection;
  const server = new ssh2.Server({ hostKeys: [makeKey().privateKey] }, (client) => {
    connection = client.on('error', () => {}).on('authentication', (login) => login.accept());
    client.on('request', (accept) => accept?.());
  });
  const { port } = await own(t, listen(createServer((socket) => server.injectSocket(socket))));
  const command = tunnelpool(t, [
    ...[
      '-F',
      sshConfig(),
      '-oStrictHostKeyChecking=no',
      '-oUserKnownHostsFile=/dev/null',
      '-i',
      a.userKey.path,
    ],
    ...[...flags, '-R', '1080', `me@127.0.0.1:${port}`],
  ]);
  await command.waitFor(/SOCKS5 proxy/);
  const isServed = (from) =>
    new Promise((resolve, reject) => {
      connection.forwardOut('localhost', 1080, from, 50_000, (error, stream) => {
        if (error) return reject(error);
        let heard = '';
        stream.on('data', (chunk) => (heard += chunk).endsWith('hello') && resolve(true));
        stream.on('end', () => resolve(heard === '' ? false : heard));
        stream.write(Buffer.concat([socksRequest(echo.host, echo.port), Buffer.from('hello')]));
      });
    });
  return { command, isServed };
}

t.test('-R port serves only clients that the host reports as loopback', async (t) => {
  const { command, isServed } = await hostWithClients(t);
  for (const from of [
    '192.0.2.1',
    '2001:db8::1',
    '::ffff:192.0.2.1',
    '0.0.0.0',
    'UNKNOWN',
    '127.0.0.1.example',
    '',
  ]) {
    t.equal(await isServed(from), false, from);
  }
  for (const from of ['127.0.0.1', '127.0.0.2', '::1', '::ffff:127.0.0.1'])
    t.equal(await isServed(from), true, from);
  t.equal(
    (await command.stop()).stderr.match(/refuses clients from other machines.*--insecure-open-proxy/g).length,
    1,
  );

  const open = await hostWithClients(t, '--insecure-open-proxy');
  t.equal(await open.isServed('192.0.2.1'), true);
});
