// What the keeper is on its host, seen from outside: who can reach it, what it holds, and when it goes.
import { execFile } from 'node:child_process';
import { chmodSync, readdirSync, readFileSync, readlinkSync, statSync } from 'node:fs';
import { join } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { echoed, KEEPER, pathWith, startKeeperHost, systemPython } from '../fixtures/keepers.js';
import { need } from '../fixtures/needs.js';
import { spawnOwned, tempDir } from '../fixtures/processes.js';
import { canGetCondaForge, condaForge } from '../fixtures/programs.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { digestOf, seededDigest, seededStream, startEcho, startTarget } from '../fixtures/targets.js';
import { nextEvent, until } from '../fixtures/waits.js';

const echo = await own(t, startEcho());
t.jobs = 3;

async function scene(t, options) {
  const server = await own(t, startKeeperHost(options));
  const relay = await own(t, startRelay(server));
  const pool = poolOf(t, server, {
    hosts: [relay.address],
    resume: { forMs: NEVER_MS },
    tunnels: { max: 1 },
  });
  await pool.ready();
  return { server, relay, pool, pid: server.processes().find(({ detached }) => detached).pid };
}

for (const sshdLearns of [true, false]) {
  t.test(
    `nothing stays once we are killed, ${sshdLearns ? 'if sshd' : 'even if sshd never'} learns of it`,
    async (t) => {
      const server = await own(t, startKeeperHost());
      const relay = await own(t, startRelay(server));
      const script = runScript(
        server,
        `await createPool({ ...login, hosts: [input.host], resume: { forMs: 3000 } }).dial(input.target);
      console.log('open');`,
        { host: relay.address, target: echo.address },
      );
      await script.printed('open');
      t.same([server.folders().length, server.processes().length], [1, 2]);
      if (!sshdLearns) relay.blackHole();
      script.child.kill('SIGKILL');
      await t.resolves(server.isClean());
    },
  );
}

for (const what of ['a close', 'a reset']) {
  t.test(`nothing stays after ${what} before the second login is done`, async (t) => {
    const server = await own(t, startKeeperHost());
    const relay = await own(t, startRelay(server, { delayMs: 100 }));
    const backoff = { initialMs: NEVER_MS, maxMs: NEVER_MS };
    const pool = poolOf(t, server, { hosts: [relay.address], resume: { forMs: NEVER_MS }, backoff });
    await until(() => server.folders().length > 0);
    if (what === 'a reset') {
      const { up } = relay.connections[0];
      const before = up.delivered;
      await until(() => up.delivered > before + 500, 'the second login to begin');
      relay.reset();
    }
    await pool.close();
    await t.resolves(server.isClean());
  });
}

t.test('it has a private folder, and no TCP socket but the one to sshd', async (t) => {
  const { server, pid } = await scene(t);
  const folder = join(server.tmp, server.folders()[0]);
  t.same([statSync(folder).mode & 0o7777, readdirSync(folder)], [0o700, ['socket']]);
  const open = readdirSync(`/proc/${pid}/fd`).map((fd) => readlinkSync(`/proc/${pid}/fd/${fd}`));
  const peerPorts = readdirSync('/proc/net')
    .filter((table) => /^(tcp|udp)6?$/.test(table))
    .flatMap((table) => readFileSync(`/proc/net/${table}`, 'utf8').split('\n'))
    .map((row) => row.trim().split(/ +/))
    .filter((row) => open.includes(`socket:[${row[9]}]`))
    .map((row) => parseInt(row[2].split(':')[1], 16));
  t.same([...new Set(peerPorts)], [server.port]);
});

// Only root can become another account. For anybody else, the folder's mode above stands for this.
if (process.getuid() === 0) {
  t.test('another account cannot attach to it, read from it or end it', async (t) => {
    const { server, relay, pool, pid } = await scene(t);
    const socket = await pool.dial(echo.address);
    chmodSync(server.tmp, 0o1777);
    const folder = join(server.tmp, server.folders()[0]);
    const script = `
      process.setgroups([]), process.setgid(65534), process.setuid(65534);
      const tries = {
        seeTmp: () => fs.readdirSync('${server.tmp}'),
        attach: () => events.once(net.connect('${folder}/socket'), 'connect'),
        replace: () => fs.renameSync('${folder}', '${folder}-old'),
        readCarrier: () => fs.readdirSync('/proc/${pid}/fd'),
        readMemory: () => fs.openSync('/proc/${pid}/mem'),
        end: () => process.kill(${pid}),
      };
      const outcome = async ([name, act]) => { try { await act(); return [name, 'ok']; } catch ({ code }) { return [name, code]; } };
      Promise.all(Object.entries(tries).map(outcome)).then((all) => {
        console.log(JSON.stringify(Object.fromEntries(all)));
        process.exit();
      });`;
    const { stdout } = await promisify(execFile)(process.execPath, ['-e', script]);
    t.strictSame(JSON.parse(stdout), {
      seeTmp: 'ok',
      attach: 'EACCES',
      replace: 'EPERM',
      readCarrier: 'EACCES',
      readMemory: 'EACCES',
      end: 'EPERM',
    });
    relay.reset();
    t.equal(await echoed(socket), 'x');
  });
}

t.test('it holds 16 MiB for a client that acknowledges nothing, and lets the rest wait', async (t) => {
  let peer;
  const source = await own(
    t,
    startTarget((socket) => seededStream(Infinity).pipe((peer = socket.resume()))),
  );
  const env = { SSH_CONNECTION: `- 1 ${source.host} ${source.port}`, TMPDIR: tempDir() };
  const command = spawnOwned(await systemPython(), ['-IS', KEEPER], { env });
  let bytes = 0;
  command.stdout.on('data', (chunk) => (bytes += chunk.length));
  command.stdin.write('name 1 0 2000 1000\n');
  // Empty frames are its heartbeat. Once they stop, it has 3 s in which to go on, and then leaves.
  await until(() => {
    if (bytes > 0) command.stdin.write(Buffer.alloc(12));
    return bytes >= 16 * MiB;
  });
  await nextEvent(command, 'close');
  t.ok(bytes < 17 * MiB, `it passed on ${bytes} bytes`);
  t.ok(peer.bytesWritten > bytes, 'there was more');
});

t.test(
  'it runs on Python 3.6',
  need(canGetCondaForge('python=3.6'), 'Python 3.6 needs micromamba on the PATH'),
  async (t) => {
    const python = (await condaForge('python=3.6')).bin('python3');
    const { server, relay, pool, pid } = await scene(t, { path: pathWith(`exec ${python} "$@"`) });
    t.match(readlinkSync(`/proc/${pid}/exe`), /python3\.6/);
    const socket = await pool.dial(echo.address, { allowHalfOpen: true });
    const [first] = relay.connections;
    first.down.limit = MiB;
    first.stalled.then(() => first.reset());
    seededStream(4 * MiB).pipe(socket);
    t.strictSame([await digestOf(socket), pool.status()[0].resumes > 0], [seededDigest(4 * MiB), true]);
    await pool.close();
    await server.isClean();
  },
);
