import pg from 'pg';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { startBastion } from '../fixtures/bastion.js';
import { startPostgres } from '../fixtures/databases.js';
import { freePort } from '../fixtures/listen.js';
import { record, rejection, until } from '../fixtures/waits.js';

const [bastion, server] = await Promise.all([startBastion(), startPostgres()]);
t.teardown(() => Promise.all([bastion.close(), server.close()]));

function poolFor(t, options) {
  const stream = () => createSocket(bastion.pool);
  const db = new pg.Pool({
    port: server.port,
    user: 'app',
    database: 'postgres',
    max: 4,
    stream,
    ...options,
  });
  t.teardown(() => db.end().then(bastion.noOpenSockets));
  return db;
}

const ways = {
  TCP: [
    { host: '127.0.0.1', keepAlive: true },
    { ssl: false, unix: false },
  ],
  TLS: [
    { host: 'localhost', ssl: { ca: server.ca } },
    { ssl: true, unix: false },
  ],
  'a unix socket': [{ host: server.dir }, { ssl: false, unix: true }],
};

for (const [name, [options, seen]] of Object.entries(ways)) {
  t.test(`a pg pool over ${name} works across a reconnect`, async (t) => {
    const db = poolFor(t, options);
    const idleErrors = record(db, 'error');
    const numbers = Array.from({ length: 12 }, (_, index) => index);
    const queryAll = () =>
      Promise.all(numbers.map(async (n) => (await db.query('select $1::int n', [n])).rows[0].n));

    t.same(await queryAll(), numbers);
    t.equal(bastion.openSockets(), 4);
    const how = 'select ssl, inet_client_addr() is null unix from pg_stat_ssl where pid = pg_backend_pid()';
    t.same((await db.query(how)).rows, [seen]);

    const running = rejection(db.query('select pg_sleep(60)'));
    await until(() => db.idleCount === 3 && db.waitingCount === 0);
    await bastion.reconnect();
    t.match(await running, { reason: 'lost', code: 'ECONNRESET' });
    await until(() => db.totalCount === 0);
    // Over TLS, pg hears of a loss from both sockets, and may report it twice.
    t.match(idleErrors, Array(3).fill({ reason: 'lost' }));

    t.same(await queryAll(), numbers);
    const text = 'x'.repeat(5e6);
    t.ok((await db.query('select $1::text t', [text])).rows[0].t === text, '5 MB passes both ways');
  });
}

t.test('a database that is down is a refusal', async (t) => {
  const db = poolFor(t, { host: '127.0.0.1', port: await freePort() });
  await t.rejects(db.query('select 1'), { reason: 'target-unreachable', code: 'ECONNREFUSED' });
});
