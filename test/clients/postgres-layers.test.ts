import knex from 'knex';
import postgres from 'postgres';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { startBastion } from '../fixtures/bastion.js';
import { startPostgres } from '../fixtures/databases.js';

const [bastion, server] = await Promise.all([startBastion(), startPostgres()]);
t.teardown(() => Promise.all([bastion.close(), server.close()]));

const { pool } = bastion;
const login = { host: 'localhost', port: server.port, user: 'app', database: 'postgres' };
const IS_ENCRYPTED = 'select ssl from pg_stat_ssl where pid = pg_backend_pid()';

const clients = {
  'postgres.js'(ssl) {
    const sql = postgres({ ...login, ssl, socket: (_options, host, port) => pool.dial({ host, port }) });
    return { query: async (text) => [...(await sql.unsafe(text))], close: () => sql.end() };
  },
  knex(ssl) {
    const db = knex({ client: 'pg', connection: { ...login, ssl, stream: () => createSocket(pool) } });
    return { query: async (text) => (await db.raw(text)).rows, close: () => db.destroy() };
  },
};

for (const [name, open] of Object.entries(clients)) {
  for (const ssl of [false, { ca: server.ca }]) {
    t.test(`${name} ${ssl ? 'with' : 'without'} TLS works across a reconnect`, async (t) => {
      const { query, close } = open(ssl);
      t.teardown(() => close().then(bastion.noOpenSockets));
      t.same(await query(IS_ENCRYPTED), [{ ssl: Boolean(ssl) }]);
      t.equal(bastion.openSockets(), 1);
      await bastion.reconnect();
      t.same(await query(IS_ENCRYPTED), [{ ssl: Boolean(ssl) }]);
      t.equal(bastion.openSockets(), 1);
    });
  }
}
