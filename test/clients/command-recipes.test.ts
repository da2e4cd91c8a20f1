// Runs the recipes of docs/recipes.md that use spawn, with a pool that logs in to a real sshd.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { appendFileSync, existsSync, mkdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { transformSync } from 'esbuild';
import t from 'tap';
import { download, upload } from '../../examples/commands/copy.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { until, within } from '../fixtures/waits.js';

const root = join(import.meta.dirname, '../..');
const page = readFileSync(join(root, 'docs/recipes.md'), 'utf8');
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

/** Saves a recipe, with something else in place of what only its reader's host has. */
function recipe(name, theirs = '', ours = '') {
  const [, code] = new RegExp(`^// ${name}\\.ts\n(.*?)^\`\`\`$`, 'ms').exec(page);
  const file = join(project, `${name}.js`);
  writeFileSync(
    file,
    transformSync(
      code.replace(theirs, () => ours),
      { loader: 'ts' },
    ).code,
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
  const dump = (line) => run(t, recipe('dump', 'pg_dump -Fc app', line)).ended;

  const cut = dump(`cat ${source}; exec sleep 10`);
  await until(() => existsSync(`${saved}.part`));
  relay.reset();
  t.match(await cut, { code: 1, stderr: /the tunnel was lost/ });
  t.match(await dump('echo no such database >&2; exit 2'), {
    code: 1,
    stderr: /no such database.*ended with 2/s,
  });
  t.notOk(existsSync(saved));
  t.strictSame(await dump(`cat ${source}`), { code: 0, stderr: '' });
  t.ok(readFileSync(saved).equals(bytes));
});

t.test('a tail prints lines as they come, ends on SIGINT, and throws if it is cut', async (t) => {
  const log = join(onHost, 'app.log');
  writeFileSync(log, 'old\n');
  const file = recipe('tail', '/var/log/app.log', log);
  const tail = run(t, file);
  await until(() => tail.stdout === 'old\n');
  appendFileSync(log, 'new\n');
  await until(() => tail.stdout === 'old\nnew\n');
  tail.child.kill('SIGINT');
  t.equal((await tail.ended).code, 0);

  const cut = run(t, file);
  await until(() => cut.stdout);
  relay.reset();
  t.match(await cut.ended, { code: 1, stderr: /the tunnel was lost/ });
  // A tail that has lost its reader ends at its next line.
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
