// Runs the two recipes for a forgotten tunnel as they stand on the page, with this test's servers in place of theirs.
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
const recipes = blocks.map(([, code]) => code).filter((code) => code.includes("'./impatient.js'"));
mkdirSync(join(root, '.cache'), { recursive: true });
const folder = mkdtempSync(join(root, '.cache/recipe-'));
t.teardown(() => rmSync(folder, { recursive: true }));

/** Loads the recipe that names `client`, on a new pool, and exports more of its names. */
async function load(t, client, edit, exports) {
  const bastion = await own(t, startBastion({ keepalive: { replacedMs: 500, timeoutMs: NEVER_MS } }));
  globalThis.impatientPool = bastion.pool;
  const code = recipes.find((each) => each.includes(`from '${client}'`));
  const source = edit(code).replace(/^import .*impatient.*$/m, 'const pool = globalThis.impatientPool;');
  const file = join(folder, `${client}.mjs`);
  writeFileSync(file, (await transform(`${source}\nexport { ${exports} };`, { loader: 'ts' })).code);
  return { ...(await import(file)), relay: bastion.relay };
}

const four = (call) => within(Promise.all([call(), call(), call(), call()]), 'four calls');

t.test('fetch', async (t) => {
  const web = await own(
    t,
    startHttp((_, response) => response.end('42')),
  );
  web.server.keepAliveTimeout = NEVER_MS;
  const url = `http://${web.address}/`;
  const edit = (code) => code.replace('https://api.internal/users', url).replace('console.log', 'void');
  const { fetch, dispatcher, relay } = await load(t, 'undici', edit, 'fetch, dispatcher');
  t.teardown(() => dispatcher.destroy());
  const get = async () => (await fetch(url, { dispatcher })).json();
  await four(get);
  await new Promise(setImmediate);
  relay.forget();
  t.strictSame(await four(get), [42, 42, 42, 42]);
  await t.resolves(
    within(relay.connections[0].clientClosed, 'the close'),
    'the requests had been on the old tunnel',
  );
});

t.test('pg', async (t) => {
  const server = await own(t, startPostgres());
  const edit = (code) =>
    code
      .replace("host: 'db.internal'", `host: '127.0.0.1', port: ${server.port}, database: 'postgres'`)
      .replace('console.error', '() => {}');
  const { read, db, relay } = await load(t, 'pg', edit, 'db');
  t.teardown(() => db.end());
  const answer = async () => (await read('select 42 n')).rows[0].n;
  await Promise.all([four(answer), four(answer)]);
  relay.forget();
  t.strictSame(await four(answer), [42, 42, 42, 42]);
});
