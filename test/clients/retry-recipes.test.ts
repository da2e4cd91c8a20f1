// Runs the recipes for a forgotten or draining tunnel as they stand on the page, with this test's servers in place of theirs.
import { mkdirSync, mkdtempSync, readFileSync, rmSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { transform } from 'esbuild';
import t from 'tap';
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

/** Loads the recipe that holds `mark`, on a new pool, and exports more of its names. */
async function load(t, mark, edit, exports) {
  const bastion = await own(t, startBastion({ keepalive: { replacedMs: 500, timeoutMs: NEVER_MS } }));
  globalThis.pool = bastion.pool;
  const code = recipes.find((each) => each.includes(mark));
  const source = `const { pool } = globalThis;\n${edit(code).replace(/^import { pool }.*$/m, '')}`;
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

const toPostgres = (code) =>
  code
    .replace("host: 'db.internal'", `host: '127.0.0.1', port: ${server.port}, database: 'postgres'`)
    .replace('console.error', '() => {}');

t.test('pg leaves a draining tunnel, and fails no query', async (t) => {
  const edit = (code) => toPostgres(code).replace('Client }', `Client, idleTimeoutMillis: 0 }`);
  const { db, pool } = await load(t, '// draining.ts', edit, '');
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
  const { read, db, relay } = await load(t, 'function read(', toPostgres, 'db');
  t.teardown(() => db.end());
  const answer = async () => (await read('select 42 n')).rows[0].n;
  await Promise.all([four(answer), four(answer)]);
  relay.forget();
  t.strictSame(await four(answer), [42, 42, 42, 42]);
});
