// The command's --resume and --resume-for, and `check --resume`.
import { connect } from 'node:net';
import t from 'tap';
import { tunnelpool } from '../fixtures/command.js';
import { echoed, pathWith, startKeeperHost } from '../fixtures/keepers.js';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { own } from '../fixtures/scene.js';
import { loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { readText, startEcho } from '../fixtures/targets.js';
import { rejection } from '../fixtures/waits.js';

const echo = await own(t, startEcho());
t.jobs = 2;

async function forwarding(t, ...flags) {
  const server = await own(t, startKeeperHost());
  const [relay, port] = [await own(t, startRelay(server)), await freePort()];
  const config = sshConfig(...loginBlock('a', server, `Port ${relay.port}`));
  const command = tunnelpool(t, ['-F', config, '-L', `${port}:${echo.address}`, ...flags, 'a']);
  await command.waitFor(/a: (ready|connected)/);
  const socket = connect(port, '127.0.0.1');
  t.teardown(() => socket.destroy());
  await echoed(socket);
  return { server, relay, command, socket };
}

t.test('--resume keeps a connection through a cut, logs that, and leaves nothing behind', async (t) => {
  const { server, relay, command, socket } = await forwarding(t, '--resume');
  relay.reset();
  t.equal(await echoed(socket, 'after'), 'after');
  await command.waitFor(/a: paused: .*needs a new connection.*\n.*a: resumed/);
  await readText(socket.end());
  t.same([(await command.stop()).exitCode, server.folders()], [0, []]);
  await server.isClean();
});

t.test('after --resume-for, the connection is reset', async (t) => {
  const { server, relay, command, socket } = await forwarding(t, '--resume-for', '3');
  relay.blackHole();
  socket.write('x');
  t.equal((await rejection(readText(socket))).code, 'ECONNRESET');
  await command.waitFor(/could not be resumed within 3 s/);
  await server.isClean();
});

t.test('--resume-for takes whole seconds', async (t) => {
  for (const value of ['0', '2m']) {
    const { exitCode, stderr } = await tunnelpool(t, ['--resume-for', value, 'a']).ended();
    t.not(exitCode, 0);
    t.match(stderr, `--resume-for ${value}: expected a number of seconds`);
  }
});

t.test('check --resume tells a fit host from an unfit one', async (t) => {
  const [fit, unfit] = [await own(t, startKeeperHost()), await own(t, startKeeperHost({ path: pathWith() }))];
  const config = sshConfig(...loginBlock('fit', fit), ...loginBlock('unfit', unfit));
  const check = (...args) =>
    tunnelpool(t, ['check', '-F', config, '--target', echo.address, ...args]).ended();
  const { exitCode, stdout } = await check('--resume', 'fit', 'unfit');
  t.match(stdout, /^fit +ok.*\nunfit +failed/m);
  t.match(stdout, /^unfit.*has no python3\. Install Python 3\.6/m);
  t.same([exitCode, fit.log().match(/Accepted publickey/g).length, fit.folders()], [1, 2, []]);
  t.equal((await check('unfit')).exitCode, 0);
});
