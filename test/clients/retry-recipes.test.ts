// Runs the recipes for a forgotten or draining tunnel against real servers: the fetch block of docs/recipes.md, and the files for pg.
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { transform } from 'esbuild';
import pg from 'pg';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { createDrainingPool } from '../../examples/clients/pg-draining.js';
import { read } from '../../examples/clients/pg-retry.js';
import { startBastion } from '../fixtures/bastion.js';
import { startPostgres } from '../fixtures/databases.js';
import { NEVER_MS, own } from '../fixtures/scene.js';
import { startHttp } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const root = join(import.meta.dirname, '../..');
const blocks = [...readFileSync(join(root, 'docs/recipes.md'), 'utf8').matchAll(/^```ts\n(.*?)^```$/gms)];
const recipes = blocks.map(([, code]) => code);
mkdirSync(join(root, '.cache'), { recursive: true });
const folder = mkdtempSync(join(root, '.cache/recipe-'));
t.teardown(() => rmSync(folder, { recursive: true }));
const server = await own(t, startPostgres());

const connection = { host: '127.0.0.1', port: server.port, user: 'app', database: 'postgres' };
const impatient = (t) => own(t, startBastion({ keepalive: { replacedMs: 500, timeoutMs: NEVER_MS } }));

/** Loads the recipe that holds `mark`, on a new pool, and exports more of its names. */
async function load(t, mark, edit, exports) {
  const bastion = await impatient(t);
  globalThis.pool = bastion.pool;
  const code = recipes.find((each) => each.includes(mark));
  const source = `const { pool } = globalThis;\n${edit(code)}`;
  const file = join(folder, `${recipes.indexOf(code)}.mjs`);
  writeFileSync(file, (await transform(`${source}\nexport { ${exports} };`, { loader: 'ts' })).code);
  return { ...(await import(file)), ...bastion };
}

const four = (call) => within(Promise.all([call(), call(), call(), call()]), 'four calls');

t.test('fetch outlives a forgotten tunnel', async (t) => {
  const web = await own(
    t,
    startHttp((_, response) => response.end('42')),
  );
  web.server.keepAliveTimeout = NEVER_MS;
  const url = `http://${web.address}/`;
  const edit = (code) => code.replace('https://api.internal/users', url).replace('console.log', 'void');
  const { dispatcher, relay } = await load(t, 'createDispatcher(pool)', edit, 'dispatcher');
  t.teardown(() => dispatcher.destroy());
  const get = async () => (await fetch(url, { dispatcher })).json();
  await four(get);
  relay.forget();
  t.strictSame(await four(get), [42, 42, 42, 42]);
});

t.test('pg leaves a draining tunnel, and fails no query', async (t) => {
  const { pool } = await impatient(t);
  const db = createDrainingPool(pool, { ...connection, idleTimeoutMillis: 0 }, () => {});
  t.teardown(() => db.end());
  const query = () => db.query('select pg_sleep(0.01)');
  await Promise.all([four(query), four(query)]);
  let running = true;
  const busy = four(async () => {
    while (running) await query();
  });
  // Four connections are idle, and four busy. Any that stayed would hold this drain for ever.
  await t.resolves(within(pool.reconnect('bastion', { drainMs: NEVER_MS }), 'the drain'));
  running = false;
  await t.resolves(busy);
});

t.test('pg reads again after a forgotten tunnel', async (t) => {
  const { pool, relay } = await impatient(t);
  const db = new pg.Pool({ ...connection, stream: () => createSocket(pool) }).on('error', () => {});
  t.teardown(() => db.end());
  const answer = async () => (await read(db, 'select 42 n')).rows[0].n;
  await Promise.all([four(answer), four(answer)]);
  relay.forget();
  t.strictSame(await four(answer), [42, 42, 42, 42]);
});
