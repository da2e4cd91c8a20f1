import { createPool } from 'mysql2/promise';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { startBastion } from '../fixtures/bastion.js';
import { startMariadb } from '../fixtures/databases.js';
import { freePort } from '../fixtures/listen.js';
import { rejection, until } from '../fixtures/waits.js';

const [bastion, server] = await Promise.all([startBastion(), startMariadb()]);
t.teardown(() => Promise.all([bastion.close(), server.close()]));

function poolFor(t, options) {
  const db = createPool({
    user: 'app',
    connectionLimit: 4,
    stream: ({ config }) => createSocket(bastion.pool).connect(config.port, config.host),
    ...options,
  });
  t.teardown(() => db.end().then(bastion.noOpenSockets));
  return db;
}

for (const [name, options] of Object.entries({
  TCP: { host: '127.0.0.1', port: server.port },
  TLS: { host: 'localhost', port: server.port, ssl: { ca: server.ca, verifyIdentity: true } },
  'a unix socket': { stream: () => createSocket(bastion.pool).connect(server.path) },
})) {
  t.test(`a mysql2 pool over ${name} works across a reconnect`, async (t) => {
    const db = poolFor(t, options);
    const value = async (sql, ...values) => (await db.query(sql, values))[0][0]?.value;
    const numbers = Array.from({ length: 12 }, (_, index) => index);
    const queryAll = () => Promise.all(numbers.map((number) => value('select ? value', number)));

    t.same(await queryAll(), numbers);
    t.equal(bastion.openSockets(), 4);

    const slow = `select sleep(60), '${name}'`;
    const running = rejection(db.query(slow));
    await until(() => value('select id value from information_schema.processlist where info = ?', slow));
    await bastion.reconnect();
    t.match(await running, { code: 'ECONNRESET', fatal: true, message: /bastion/ });

    t.same(await queryAll(), numbers);
    const text = 'x'.repeat(5e6);
    t.ok((await value('select ? value', text)) === text, '5 MB passes both ways');
  });
}

t.test('a database that is down is a refusal', async (t) => {
  await t.rejects(poolFor(t, { host: '127.0.0.1', port: await freePort() }).query('select 1'), {
    code: 'ECONNREFUSED',
  });
});
