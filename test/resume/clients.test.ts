// Real clients through cuts, and what the pool counts meanwhile.
import { execFileSync } from 'node:child_process';
import { once } from 'node:events';
import { existsSync, readFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import pg from 'pg';
import { Registry } from 'prom-client';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { registerMetrics } from 'tunnelpool/metrics';
import { proxyCommand } from 'tunnelpool/ssh-config';
import WebSocket, { WebSocketServer } from 'ws';
import { startPostgres } from '../fixtures/databases.js';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { listen } from '../fixtures/listen.js';
import { debian } from '../fixtures/programs.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, own, poolOf } from '../fixtures/scene.js';
import { netcat } from '../fixtures/ssh-client.js';
import { digestOf, readText, roundTrip, seededStream, startEcho } from '../fixtures/targets.js';
import { nextEvent, record, rejection } from '../fixtures/waits.js';

const [sshd, echo] = [await own(t, startKeeperHost()), await own(t, startEcho())];
t.jobs = 3;

async function scene(t, options = {}) {
  const relay = await own(t, startRelay(sshd));
  return { relay, pool: poolOf(t, sshd, { hosts: [relay.address], resume: true, ...options }) };
}

t.test('a socket outlives an outage of 30 s, with default options', async (t) => {
  const { relay, pool } = await scene(t, { backoff: undefined });
  const socket = await pool.dial(echo.address, { allowHalfOpen: true });
  const states = record(pool, 'state');
  relay.blackHole();
  socket.write('before, ');
  await sleep(30_000);
  t.has(pool.status()[0], { state: 'ready', paused: 1 });
  relay.resume();
  relay.forget();
  t.same([await roundTrip(socket, 'after'), states], ['before, after', []]);
});

t.test('PostgreSQL', async (t) => {
  const { port, dir } = await own(t, startPostgres());
  const login = { host: '127.0.0.1', port, user: 'app', database: 'postgres' };

  await t.test('an open transaction commits after a cut', async (t) => {
    const { relay, pool } = await scene(t);
    const [client, witness] = [
      new pg.Client({ ...login, stream: () => createSocket(pool) }),
      new pg.Client(login),
    ];
    await Promise.all([client.connect(), witness.connect()]);
    const rows = async () => (await witness.query('select step from steps')).rows.map(({ step }) => step);
    await witness.query('create table steps (step text)');
    await client.query('begin');
    for (const fault of ['reset', 'forget']) {
      const inserted = client.query('insert into steps values ($1)', [fault]);
      relay[fault]();
      await inserted;
    }
    t.same(await rows(), []);
    await client.query('commit');
    t.same([await rows(), pool.status()[0].resumes >= 2], [['reset', 'forget'], true]);
    await witness.query('create table big as select n, md5(n::text) from generate_series(1, 200000) n');
    await Promise.all([client.end(), witness.end()]);
  });

  await t.test('pg_dump through spawn is whole after three cuts', async (t) => {
    const { root, env } = await debian('postgresql');
    const version = readFileSync(join(dir, 'data/PG_VERSION'), 'utf8').trim();
    // What the machine already has is not unpacked.
    const pgDump = [root, '/']
      .map((top) => join(top, `usr/lib/postgresql/${version}/bin/pg_dump`))
      .find(existsSync);
    const command = `LD_LIBRARY_PATH=${env.LD_LIBRARY_PATH} ${pgDump} -h 127.0.0.1 -p ${port} -U app postgres`;
    // Each dump has a random key of its own in these lines.
    const withoutKeys = (dump) => dump.replace(/^\\(un)?restrict .*/gm, '');
    const expected = withoutKeys(
      execFileSync('sh', ['-c', command], { encoding: 'utf8', maxBuffer: 16 * MiB }),
    );
    const { relay, pool } = await scene(t, { tunnels: { max: 1 } });
    await pool.ready();
    const cuts = ['reset', 'hold', 'hangUp'];
    const planCut = (connection) => {
      const how = cuts.shift();
      if (!how) return;
      connection.down.limit = 2 * MiB;
      connection.stalled.then(() => connection[how]());
    };
    planCut(relay.connections[0]);
    relay.on('connection', planCut);
    const { stdout, exited } = await pool.host(pool.status()[0].name).spawn(command);
    t.ok(withoutKeys(await readText(stdout)) === expected, 'the same as a dump made on the spot');
    t.same([(await exited).exitCode, pool.status()[0].resumes >= 3], [0, true]);
  });
});

t.test('a WebSocket sees no close', async (t) => {
  const server = createServer();
  const closes = [];
  new WebSocketServer({ server }).on('connection', (peer) =>
    peer.on('message', (data) => peer.send(data)).on('close', (code) => closes.push(code)),
  );
  const web = await own(t, listen(server));
  const { relay, pool } = await scene(t);
  const socket = new WebSocket(`ws://${web.address}`, { agent: httpAgent(pool) });
  await once(socket, 'open');
  for (const fault of ['reset', 'forget']) {
    relay[fault]();
    socket.send(fault);
    t.equal(String(await nextEvent(socket, 'message')), fault);
  }
  t.same(closes, []);
  socket.close(1000);
  t.equal(await nextEvent(socket, 'close'), 1000);
});

t.test('a socket outlives its ProxyCommand', async (t) => {
  const { relay, pool } = await scene(t, { via: proxyCommand(`${netcat} %h %p`) });
  const socket = await pool.dial(echo.address);
  for (const fault of ['reset', 'forget']) {
    relay[fault]();
    t.equal(await echoed(socket, fault), fault);
  }
  t.ok(pool.status()[0].resumes >= 2);
});

t.test("limits.socketsPerHost counts our sockets, and not the keeper's command", async (t) => {
  const { relay, pool } = await scene(t, { limits: { socketsPerHost: 2 } });
  const sockets = [await pool.dial(echo.address), await pool.dial(echo.address)];
  relay.reset();
  t.same(await Promise.all(sockets.map((socket) => echoed(socket))), ['x', 'x']);
  t.match((await rejection(pool.dial(echo.address, { timeoutMs: 300 }))).message, /socketsPerHost/);
  sockets[0].destroy();
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('a byte counts once, even if it is sent again', async (t) => {
  const { relay, pool } = await scene(t, { tunnels: { max: 1 } });
  const registry = new Registry();
  t.teardown(registerMetrics(pool, registry));
  const socket = await pool.dial(echo.address, { allowHalfOpen: true });
  const [first] = relay.connections;
  first.up.limit = MiB;
  first.stalled.then(() => first.reset());
  await digestOf(seededStream(3 * MiB).pipe(socket));
  const { values } = await registry.getSingleMetric('tunnelpool_bytes_total').get();
  t.same(
    [...values.map(({ value }) => value), socket.bytesRead, socket.bytesWritten],
    Array(4).fill(3 * MiB),
  );
  t.ok(pool.status()[0].resumes > 0);
});
