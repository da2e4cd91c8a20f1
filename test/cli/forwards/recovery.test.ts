// What becomes of the command's forwards when a tunnel goes silent or is lost.
import { once } from 'node:events';
import { connect } from 'node:net';
import { join } from 'node:path';
import t, { type Test } from 'tap';
import { type Command, curl, echoThrough, tunnelpool } from '../../fixtures/command.js';
import { freePort } from '../../fixtures/listen.js';
import { tempDir } from '../../fixtures/processes.js';
import { type Relay, startRelay } from '../../fixtures/relay.js';
import { own } from '../../fixtures/scene.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';

const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const echo = await own(t, startEcho());

interface Scene {
  relay: Relay;
  command: Command;
  readyz: () => Promise<string>;
}

async function scene(t: Test, ...flags: string[]): Promise<Scene> {
  const relay = await own(t, startRelay(sshd));
  const status = await freePort();
  const config = sshConfig(...loginBlock('node', sshd));
  const command = tunnelpool(t, ['-F', config, '--status', `${status}`, ...flags, `node:${relay.port}`]);
  return { relay, command, readyz: () => curl('-w', '%{http_code}', `http://127.0.0.1:${status}/readyz`) };
}

t.test('a LocalForward that two of three destinations have fails over from a silent one', async (t) => {
  const [a, b] = [await own(t, startRelay(sshd)), await own(t, startRelay(sshd))];
  const port = await freePort();
  const forward = `LocalForward ${port} ${echo.address}`;
  const config = sshConfig(
    ...loginBlock('other', sshd),
    ...loginBlock('a', sshd, forward),
    ...loginBlock('b', sshd, forward),
  );
  const command = tunnelpool(t, ['-v', '-F', config, 'other', `a:${a.port}`, `b:${b.port}`]);
  await command.waitFor(/: ready/, 3);

  // Whichever of the two the pool prefers, one of these dials starts on a silent tunnel.
  a.blackHole();
  t.equal(await echoThrough(port), 'hello');
  await command.waitFor(/ b:\d+: dialled/);
  a.resume();
  b.blackHole();
  t.equal(await echoThrough(port), 'hello');
  await command.waitFor(/ a:\d+: dialled/);
  t.notMatch(command.output(), /other: dialled|dial to .* failed/);
});

t.test('two ports that the host picked are each renewed once, and /readyz follows', async (t) => {
  const second = await own(t, startEcho());
  // For localhost sshd picks a port that is free on ::1, which another server may have on 127.0.0.1.
  const { relay, command, readyz } = await scene(
    t,
    '-v',
    '-R',
    `127.0.0.1:0:${echo.address}`,
    '-R',
    `127.0.0.1:0:${second.address}`,
  );
  const granted = (): string[] => command.output().match(/(?<=: listening on 127.0.0.1:).*/g) ?? [];
  await command.waitFor(/: listening on 127.0.0.1/, 2);
  const before = granted().sort();

  relay.blackHole();
  relay.reset();
  await command.waitFor(/is down, and will be renewed/, 2);
  t.match(await readyz(), /503$/);
  relay.resume();
  await command.waitFor(/: listening on 127.0.0.1/, 4);
  t.match(await readyz(), /200$/);
  for (const line of before) t.equal(await echoThrough(Number.parseInt(line)), 'hello');
  t.equal(second.accepted, 1, 'each leads to its own target');
  await command.stop();
  t.strictSame(granted().slice(2).sort(), before);
});

t.test('a refusal of one -R is not taken for that of another at the same address', async (t) => {
  const listen = `127.0.0.1:${await freePort()}`;
  const forwards = ['-R', `${listen}:${echo.address}`, '-R', `${listen}:localhost:${echo.port}`];
  const { command, readyz } = await scene(t, '-v', ...forwards);
  await command.waitFor(/is refused/, 2);
  const refused = new Set(command.output().match(/-R \S+(?= is refused)/g));
  t.strictSame([...refused], [`-R ${forwards[3]}`]);
  t.match(await readyz(), /^no destination listens for -R \S+:localhost:/);
});

t.test('a unix socket and its streams outlast a silence, and are drained on SIGTERM', async (t) => {
  const [local, path] = [await freePort(), join(tempDir(), 'socket')];
  const forwards = ['-L', `${local}:${echo.address}`, '-R', `${path}:${echo.address}`];
  // A long keepalive, so that the silent tunnel is not given up first.
  const { relay, command, readyz } = await scene(t, '-o', 'ServerAliveInterval=600', ...forwards);
  await command.waitFor(/: listening on \//);
  const stream = connect(path);
  stream.write('x');
  await once(stream, 'data');

  relay.forget();
  t.equal(await echoThrough(local), 'hello', 'a dial replaces the silent tunnel');
  await command.waitFor(/is refused/);
  t.match(await readyz(), /503$/);
  relay.resume();
  await command.waitFor(/: listening on \//, 2);
  t.match(await readyz(), /200$/);
  t.equal(await echoThrough(path), 'hello');

  command.child.kill('SIGTERM');
  await command.waitFor(/SIGTERM/);
  t.equal(await roundTrip(stream, 'last words'), 'last words');
  const { exitCode, stderr } = await command.ended();
  t.equal(exitCode, 0);
  t.equal(stderr.match(/refused to listen/g)?.length, 1);
  t.notMatch(stderr, /warning/);
});
