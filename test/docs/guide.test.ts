// The program of docs/guide.md, with the default key and known_hosts, against a real sshd and PostgreSQL.
import { once } from 'node:events';
import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import pg from 'pg';
import t from 'tap';
import { startPostgres } from '../fixtures/databases.js';
import { startKeeperHost } from '../fixtures/keepers.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { own } from '../fixtures/scene.js';
import { until, within } from '../fixtures/waits.js';
import { root } from './pages.js';

t.test('the first query survives a cut', async (t) => {
  const [sshd, { port }] = await Promise.all([own(t, startKeeperHost()), own(t, startPostgres())]);
  const relay = await own(t, startRelay(sshd));
  const home = tempDir();
  mkdirSync(join(home, '.ssh'));
  writeFileSync(join(home, '.ssh/id_ed25519'), sshd.userKey.privateKey);
  writeFileSync(
    join(home, '.ssh/known_hosts'),
    `[${relay.host}]:${relay.port} ${sshd.hostKeys[0].publicKey}`,
  );

  // The query waits for a lock in place of a time, so that it ends only after the cut.
  const holder = new pg.Client({ host: '127.0.0.1', port, user: 'app', database: 'postgres' });
  await holder.connect();
  await holder.query('select pg_advisory_lock(1)');
  const code = /^```js\n(.*?)^```$/ms
    .exec(readFileSync(join(root, 'docs/guide.md'), 'utf8'))[1]
    .replace('ops@bastion', `${sshd.username}@${relay.address}`)
    .replace("'db.internal'", "'127.0.0.1'")
    .replace('pg_sleep(30)', 'pg_advisory_lock(1)');
  const env = { HOME: home, PGUSER: 'app', PGDATABASE: 'postgres', PGPORT: String(port) };
  const child = spawnOwned(process.execPath, ['--input-type=module', '-e', code], { cwd: root, env });
  t.teardown(() => killTree(child));
  const closed = once(child, 'close');
  let output = '';
  for (const stream of [child.stdout, child.stderr]) stream.on('data', (chunk) => (output += chunk));

  await until(async () => (await holder.query('select from pg_locks where not granted')).rowCount);
  output = '';
  relay.reset();
  await until(() => output.endsWith('resumed\n'));
  await holder.end();
  t.strictSame(await within(closed, 'the program'), [0, null]);
  t.match(output, /paused\nresumed\n(paused\n|resumed\n)*done\n/);
});
