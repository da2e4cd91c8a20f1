// Runs the files of examples/commands, with a pool that logs in to a real sshd.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { appendFileSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { transformSync } from 'esbuild';
import t from 'tap';
import { download, upload } from '../../examples/commands/copy.js';
import { dump } from '../../examples/commands/dump.js';
import { tail } from '../../examples/commands/tail.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { until, within } from '../fixtures/waits.js';

const root = join(import.meta.dirname, '../..');
const [project, onHost] = [tempDir(), tempDir()];
const sshd = await own(t, startSshd());
const relay = await own(t, startRelay(sshd));
const bytes = randomBytes(5 * MiB);

mkdirSync(join(project, 'node_modules'));
symlinkSync(root, join(project, 'node_modules/tunnelpool'));
writeFileSync(join(project, 'package.json'), '{ "type": "module" }');
const { username, auth } = sshd.options;
const hosts = [{ name: 'deploy@bastion.example.com', host: relay.host, port: relay.port, username, auth }];
writeFileSync(
  join(project, 'pool.js'),
  `import { createPool, pinnedHostKeys } from 'tunnelpool';
  const hostKeys = pinnedHostKeys(${JSON.stringify([sshd.hostKeys[0].publicKey])});
  export const pool = createPool({ hosts: ${JSON.stringify(hosts)}, hostKeys });`,
);

/** Copies an example into the project, and saves a program that calls its function. */
function program(name, code) {
  const source = readFileSync(join(root, `examples/commands/${name}.ts`), 'utf8');
  writeFileSync(join(project, `${name}.js`), transformSync(source, { loader: 'ts' }).code);
  const file = join(project, 'main.js');
  writeFileSync(
    file,
    `import { ${name} } from './${name}.js';
    import { pool } from './pool.js';
    const host = pool.host('deploy@bastion.example.com');
    ${code}
    await pool.close();`,
  );
  return file;
}

function run(t, file) {
  const child = spawnOwned(process.execPath, [file], { cwd: project, env: {} });
  t.teardown(() => killTree(child));
  const result = { child, stdout: '' };
  child.stdout.on('data', (chunk) => (result.stdout += chunk));
  const ended = Promise.all([once(child, 'close'), text(child.stderr)]);
  return Object.assign(result, {
    ended: within(ended, 'the recipe').then(([[code], stderr]) => ({ code, stderr })),
  });
}

t.test('a dump gets its name only if it is whole', async (t) => {
  const [source, saved] = [join(onHost, 'dump'), join(project, 'app.dump')];
  writeFileSync(source, bytes);
  const dumpOf = (line) =>
    run(t, program('dump', `await dump(host, ${JSON.stringify(line)}, 'app.dump');`)).ended;

  const cut = dumpOf(`cat ${source}; exec sleep 10`);
  await until(() => existsSync(`${saved}.part`));
  relay.reset();
  t.match(await cut, { code: 1, stderr: /the tunnel was lost/ });
  t.match(await dumpOf('echo no such database >&2; exit 2'), {
    code: 1,
    stderr: /no such database.*ended with 2/s,
  });
  t.notOk(existsSync(saved));
  t.strictSame(await dumpOf(`cat ${source}`), { code: 0, stderr: '' });
  t.ok(readFileSync(saved).equals(bytes));
});

t.test('a tail prints lines as they come, ends on SIGINT, and throws if it is cut', async (t) => {
  const log = join(onHost, `the app's.log`);
  writeFileSync(log, 'old\n');
  const file = program(
    'tail',
    `const stop = new AbortController();
    process.once('SIGINT', () => stop.abort());
    for await (const line of tail(host, ${JSON.stringify(log)}, stop.signal)) console.log(line);`,
  );
  const reader = run(t, file);
  await until(() => reader.stdout === 'old\n');
  appendFileSync(log, 'new\n');
  await until(() => reader.stdout === 'old\nnew\n');
  reader.child.kill('SIGINT');
  t.equal((await reader.ended).code, 0);

  const cut = run(t, file);
  await until(() => cut.stdout);
  relay.reset();
  t.match(await cut.ended, { code: 1, stderr: /the tunnel was lost/ });
  // A tail that has lost its reader ends at its next line.
  appendFileSync(log, 'last\n');
});

t.test('leaving the loop ends a tail', async (t) => {
  const log = join(onHost, 'left.log');
  writeFileSync(log, 'first\nsecond\n');
  const tunnel = await tunnelTo(t, sshd);
  let command;
  const host = { spawn: async (...args) => (command = await tunnel.spawn(...args)) };
  for await (const line of tail(host, log)) {
    t.equal(line, 'first');
    break;
  }
  await t.resolves(within(Promise.allSettled([command.exited]), 'the command to end'));
});

t.test('a tail or a dump that is cut leaves no listener on stderr', async (t) => {
  const log = join(onHost, 'cut.log');
  writeFileSync(log, 'line\n');
  const listeners = () => process.stderr.listenerCount('unpipe');
  const before = listeners();
  const calls = [
    (host) => text(tail(host, log)),
    (host) => dump(host, 'exec sleep 10', join(project, 'cut.dump')),
  ];
  for (const call of calls) {
    const tunnel = await tunnelTo(t, sshd, { address: relay.address });
    const spawn = (...args) => tunnel.spawn(...args).finally(() => relay.reset());
    await t.rejects(call({ spawn }), { reason: 'lost' });
    t.equal(listeners(), before);
  }
  appendFileSync(log, 'last\n');
});

t.test('a file is copied both ways, and a copy that fails never gets its name', async (t) => {
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const [original, copy] = [join(project, 'original'), join(project, 'copy')];
  const remote = join(onHost, `it's a "$(name)"`);
  writeFileSync(original, bytes);
  await upload(tunnel, original, remote);
  await download(tunnel, remote, copy);
  t.ok(readFileSync(copy).equals(bytes));

  const [missing, never] = [join(onHost, 'no/file'), join(onHost, 'never')];
  await t.rejects(download(tunnel, missing, never), /Could not read.*no\/file/);
  await t.rejects(upload(tunnel, original, missing), /Could not write.*no\/file\.part/);
  await t.rejects(upload(tunnel, project, never), { cause: { code: 'EISDIR' } });

  const cutShort = {
    async spawn(line) {
      const command = await tunnel.spawn(`${line}; touch ${onHost}/over`);
      command.stdin.once('pipe', (file) => file.once('data', () => setImmediate(() => relay.reset())));
      relay.connections.at(-1).down.hold();
      return command;
    },
  };
  await t.rejects(upload(cutShort, original, never), { reason: 'lost' });
  await until(() => existsSync(join(onHost, 'over')));
  t.notOk(existsSync(never));
});
