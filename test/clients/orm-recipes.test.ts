// The Drizzle and Prisma recipes of docs/clients.md, and where each puts a TunnelError.
import { inspect } from 'node:util';
import { getPrismaClient } from '@prisma/client/runtime/client';
import { sql } from 'drizzle-orm';
import pg from 'pg';
import t from 'tap';
import { runRecipe } from '../fixtures/clients-page.js';
import { startPostgres } from '../fixtures/databases.js';
import { freePort } from '../fixtures/listen.js';
import { isError, own } from '../fixtures/scene.js';
import { nextEvent, rejection, until, within } from '../fixtures/waits.js';

const PATIENT = { maxWait: 60_000, timeout: 60_000 };

const server = await own(t, startPostgres());
const admin = new pg.Client({ host: server.dir, port: server.port, user: 'app', database: 'postgres' });
await admin.connect();
t.teardown(() => admin.end());
await admin.query('create database app');
const setup = new pg.Client({ host: server.dir, port: server.port, user: 'app' });
await setup.connect();
await setup.query('create table "User" (id int primary key); insert into "User" values (42)');
t.teardown(() => setup.end());

/** The error of a query of "User" whose tunnel is cut while it runs. */
async function cutDuring(query, bastion) {
  await setup.query('begin; lock table "User"');
  const failed = rejection(Promise.resolve(query()));
  await until(async () => (await admin.query('select from pg_locks where not granted')).rowCount);
  await bastion.reconnect();
  await setup.query('rollback');
  return failed;
}

// What `prisma generate` would set up for this schema. That command's package downloads a program as it installs.
const compiler = '@prisma/client/runtime/query_compiler_fast_bg.postgresql';
const PrismaClient = getPrismaClient({
  previewFeatures: [],
  clientVersion: '7',
  activeProvider: 'postgresql',
  inlineSchema: 'datasource db {\n provider = "postgresql"\n}\nmodel User {\n id Int @id\n}',
  runtimeDataModel: {
    models: { User: { fields: [{ name: 'id', kind: 'scalar', type: 'Int' }] } },
    enums: {},
    types: {},
  },
  parameterizationSchema: { strings: [], graph: 'AAAA' },
  compilerWasm: {
    importName: './query_compiler_fast_bg.js',
    getRuntime: () => import(`${compiler}.mjs`),
    getQueryCompilerWasmModule: async () =>
      new WebAssembly.Module(Buffer.from((await import(`${compiler}.wasm-base64.mjs`)).wasm, 'base64')),
  },
});

async function drizzleOn(t, port, edits = {}) {
  const recipe = await runRecipe(t, 'Drizzle', ['db'], { 5432: port, ...edits });
  const { db } = recipe.exports;
  t.teardown(() => within(db.$client.end(), 'the pool to end'));
  return { ...recipe, db, users: async (on = db) => (await on.execute(sql`select id from "User"`)).rows };
}

async function prismaOn(t, port, edits = {}) {
  const recipe = await runRecipe(t, 'Prisma 7', ['adapter'], { 5432: port, ...edits });
  const prisma = new PrismaClient({ adapter: recipe.exports.adapter });
  t.teardown(() => prisma.$disconnect());
  return { ...recipe, prisma, users: (on = prisma) => on.user.findMany() };
}

t.test('Drizzle has a lost tunnel as the cause, and goes on', async (t) => {
  const { db, users, bastion, logged, direct } = await drizzleOn(t, server.port);
  t.same(await users(), [{ id: 42 }]);
  isError(t, (await cutDuring(users, bastion)).cause, { reason: 'lost' });
  t.same(await db.transaction(users), [{ id: 42 }]);
  logged.length = 0;
  t.notMatch(inspect(await cutDuring(() => db.transaction(users), bastion), { depth: null }), /TunnelError/);
  t.ok(logged.some((error) => error.reason === 'lost'));
  t.same(await users(), [{ id: 42 }], 'a cut transaction does not crash the process');
  t.strictSame(direct, []);
});

t.test('Drizzle has a refused dial as the cause', async (t) => {
  const { db, users, direct } = await drizzleOn(t, await freePort());
  isError(t, (await rejection(users())).cause, { reason: 'target-unreachable' });
  isError(t, await rejection(db.transaction(users)), { reason: 'target-unreachable' });
  t.strictSame(direct, []);
});

t.test('Prisma gives P1017 for a lost tunnel, and goes on', async (t) => {
  const { prisma, users, bastion, logged, direct } = await prismaOn(t, server.port);
  t.same(await users(), [{ id: 42 }]);
  const error = await cutDuring(users, bastion);
  t.equal(error.code, 'P1017');
  t.notMatch(inspect(error, { depth: null }), /TunnelError/);
  isError(t, logged[0], { reason: 'lost' });
  t.same(await prisma.$transaction(users, PATIENT), [{ id: 42 }]);
  await cutDuring(() => prisma.$transaction(users, PATIENT), bastion);
  t.same(await users(), [{ id: 42 }], 'a cut transaction does not crash the process');
  t.strictSame(direct, []);
});

t.test('Prisma gives P1001 for a refused dial', async (t) => {
  const { users, logged, direct } = await prismaOn(t, await freePort());
  t.equal((await rejection(users())).code, 'P1001');
  isError(t, logged[0], { reason: 'target-unreachable' });
  t.strictSame(direct, []);
});

for (const [name, start] of Object.entries({ Drizzle: drizzleOn, Prisma: prismaOn })) {
  t.test(`${name} gets its place in pg's pool back when a transaction is cut as it begins`, async (t) => {
    const { db, prisma, users, bastion } = await start(t, server.port, { "'app'": "'app', max: 1" });
    const transaction = () => db?.transaction(users) ?? prisma.$transaction(users, PATIENT);
    await transaction();
    bastion.relay.forget();
    const stalled = nextEvent(bastion.relay, 'stall');
    const ended = transaction().catch(() => undefined);
    await stalled;
    await Promise.all([bastion.reconnect(), ended]);
    t.same(await within(transaction(), 'a place in the pool'), [{ id: 42 }]);
  });
}
