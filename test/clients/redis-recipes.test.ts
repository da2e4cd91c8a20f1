// examples/clients/ioredis.ts, and its block in docs/clients.md. The tests set the servers up through their unix sockets.
import { inspect } from 'node:util';
import { Redis } from 'ioredis';
import t from 'tap';
import { createCluster, through, throughSentinels } from '../../examples/clients/ioredis.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { runRecipe, watchedBastion } from '../fixtures/clients-page.js';
import { startRedis } from '../fixtures/databases.js';
import { freePort } from '../fixtures/listen.js';
import { isError, own } from '../fixtures/scene.js';
import { nextEvent, record, until } from '../fixtures/waits.js';

/** A sentinel that was kept off the CPU for 2 s does nothing for the next 30 s. */
const FAILOVER_MS = 120_000;

async function serverFor(t, options = {}) {
  const server = await own(t, startRedis(options));
  const admin = new Redis(server.path).on('error', () => {});
  t.teardown(() => admin.disconnect());
  return { ...server, admin };
}

/** Repeats a call until it gives something. */
const eventually = (call, ms?) => until(() => call().catch(() => undefined), String(call), ms);

/** A client of the master that the sentinels on these two ports name. */
async function sentinelClient(t, ports, sentinelOptions = {}, options = {}) {
  const watched = await watchedBastion(t);
  const logged = [];
  t.capture(console, 'error', (error) => void logged.push(error));
  const sentinels = ports.map((port, index) => `sentinel-${index + 1}.internal:${port}`);
  const Connector = throughSentinels(watched.bastion.pool, 'mymaster', sentinels, sentinelOptions);
  const redis = new Redis({ Connector, ...options }).on('error', console.error);
  t.teardown(() => redis.disconnect());
  return { ...watched, redis, logged };
}

t.test('one server', async (t) => {
  const server = await serverFor(t);
  const { exports, bastion, logged, direct } = await runRecipe(t, 'ioredis', ['redis'], {
    6379: server.port,
  });
  const { redis } = exports;
  t.teardown(() => redis.disconnect());
  t.equal(await redis.incr('n'), 1);

  await Promise.all([nextEvent(redis, 'close'), bastion.sshd.stop()]);
  isError(t, logged[0], { reason: 'lost' });
  const duringOutage = redis.incr('n');
  await bastion.sshd.start();
  t.equal(await duringOutage, 2, 'a command waits for the next tunnel');

  const onSocket = redis.duplicate({ path: server.path, port: await freePort() });
  t.equal(await onSocket.get('n'), '2', 'a unix socket works too');
  await Promise.all([redis.quit(), onSocket.quit()]);
  await bastion.noOpenSockets();

  await bastion.pool.close();
  const late = redis.duplicate({ retryStrategy: null });
  isError(t, await nextEvent(late, 'error'), { reason: 'closed' });
  t.strictSame(direct, []);
});

t.test('one server with TLS', async (t) => {
  const { ca, issue } = makeCertificates();
  const server = await serverFor(t, { tls: issue('cache.internal') });
  const edits = { 6379: server.port, '{ Connector': `{ tls: ${JSON.stringify({ ca })}, Connector` };
  const { exports, bastion, direct } = await runRecipe(t, 'ioredis', ['redis'], edits);
  const { redis } = exports;
  t.teardown(() => redis.disconnect());
  t.equal(await redis.incr('n'), 1);
  await Promise.all([nextEvent(redis, 'close'), bastion.reconnect()]);
  t.equal(await redis.incr('n'), 2);

  const misnamed = redis.duplicate({ host: 'db.internal', retryStrategy: null });
  t.match(await nextEvent(misnamed, 'error'), { code: 'ERR_TLS_CERT_ALTNAME_INVALID' });
  await redis.quit();
  await bastion.noOpenSockets();
  t.strictSame(direct, []);
});

t.test('Sentinel', async (t) => {
  const master = await serverFor(t, { config: ['repl-diskless-sync-delay 0'] });
  const replica = await serverFor(t, { config: [`replicaof 127.0.0.1 ${master.port}`] });
  await until(async () => (await replica.admin.info()).includes('master_link_status:up'));
  const config = [`sentinel monitor mymaster 127.0.0.1 ${master.port} 2`];
  const first = await serverFor(t, { config, sentinel: true });
  const second = await serverFor(t, { config, sentinel: true });
  const { redis, bastion, logged, direct } = await sentinelClient(t, [first.port, second.port]);
  await eventually(() => redis.set('written', 'before'));
  t.equal(await master.admin.get('written'), 'before');
  await until(() => replica.admin.get('written'));

  await until(async () => (await second.admin.call('SENTINEL', 'replicas', 'mymaster')).length);
  await Promise.all([first.close(), master.close()]);
  await eventually(() => second.admin.call('SENTINEL', 'failover', 'mymaster'), FAILOVER_MS);
  await eventually(() => redis.append('written', ' and after'), FAILOVER_MS);
  t.match(
    await replica.admin.get('written'),
    /^before and after/,
    'it follows a failover, with one sentinel down',
  );
  t.ok(logged.some((error) => error.reason === 'target-unreachable' && error.port === first.port));

  await Promise.all([nextEvent(redis, 'close'), bastion.reconnect()]);
  t.equal(await eventually(() => redis.ping()), 'PONG', 'it outlives a tunnel');

  await replica.admin.replicaof('127.0.0.1', master.port);
  const ready = record(redis, 'ready');
  const connects = record(redis, 'connect');
  await replica.admin.client('KILL', 'TYPE', 'normal');
  await until(() => connects.length >= 2);
  t.strictSame(ready, [], 'it does not settle on a replica that a sentinel still calls master');

  redis.disconnect();
  await bastion.noOpenSockets();
  t.strictSame(direct, []);
});

t.test('Sentinel, with a master that nobody knows', async (t) => {
  const sentinel = await serverFor(t, {
    config: [`sentinel monitor other 127.0.0.1 ${await freePort()} 1`],
    sentinel: true,
  });
  const { logged } = await sentinelClient(t, [sentinel.port, sentinel.port]);
  await t.resolves(until(() => inspect(logged, { depth: null }).includes('knows no master of that name')));
});

t.test('Sentinel with TLS and passwords', async (t) => {
  const { ca, caFile, issue } = makeCertificates();
  const master = await serverFor(t, { tls: issue('cache.internal'), config: ['requirepass one'] });
  const sentinel = await serverFor(t, {
    config: [
      `sentinel monitor mymaster 127.0.0.1 ${master.port} 1`,
      'sentinel auth-pass mymaster one',
      'requirepass two',
      'tls-replication yes',
      `tls-ca-cert-file ${caFile}`,
    ],
    tls: issue('sentinel-1.internal', 'sentinel-2.internal'),
    sentinel: true,
  });
  const { redis, direct } = await sentinelClient(
    t,
    [sentinel.port, sentinel.port],
    { password: 'two', tls: { ca } },
    { password: 'one', tls: { ca, servername: 'cache.internal' } },
  );
  await eventually(() => redis.set('written', 'yes'));
  t.equal(await redis.config('GET', 'tls-port').then(([, port]) => Number(port)), master.port);
  t.strictSame(direct, []);
});

t.test('Cluster', async (t) => {
  const slots = [
    [0, 5460],
    [5461, 10922],
    [10923, 16383],
  ];
  /** One in each range of slots. */
  const keys = ['b', 'c', 'a'];
  const nodes = [];
  for (const [index, range] of slots.entries()) {
    const busPort = await freePort();
    const node = await serverFor(t, { config: ['cluster-enabled yes', `cluster-port ${busPort}`] });
    await node.admin.cluster('ADDSLOTSRANGE', ...range);
    await node.admin.cluster('SET-CONFIG-EPOCH', index + 1);
    for (const { admin } of nodes) await admin.cluster('MEET', '127.0.0.1', node.port, busPort);
    nodes.push(node);
  }
  for (const { admin } of nodes)
    await until(async () => (await admin.cluster('INFO')).includes('cluster_state:ok'));
  const seeds = [{ host: 'cache.internal', port: nodes[0].port }];

  t.test('without the default, commands use the pool and only a subscriber goes around it', async (t) => {
    const { bastion, direct } = await watchedBastion(t);
    const cluster = createCluster(bastion.pool, seeds, { setDefault: false }).on('error', () => {});
    const subscriber = new Redis(nodes[1].port, 'cache.internal', { Connector: through(bastion.pool) });
    t.teardown(() => (cluster.disconnect(), subscriber.disconnect()));
    await subscriber.subscribe('news');
    await Promise.all(keys.map((key) => cluster.get(key)));
    await Promise.all([nextEvent(subscriber, 'message'), cluster.publish('news', 'hello')]);
    t.strictSame(direct, []);
    await cluster.subscribe('news');
    t.not(direct.length, 0, 'the recipe still needs the default, and the watch sees a direct connection');
  });

  t.test('every node and the subscriber use the pool, also after a cut', async (t) => {
    const { bastion, direct } = await watchedBastion(t);
    const cluster = createCluster(bastion.pool, seeds).on('error', () => {});
    t.teardown(() => (cluster.disconnect(), delete Redis['defaultOptions'].Connector));
    const messages = [];
    cluster.on('message', (_channel, message) => messages.push(message));
    await cluster.subscribe('news');

    async function useEveryNode(value) {
      await Promise.all(keys.map((key) => eventually(() => cluster.set(key, value))));
      const stored = await Promise.all(nodes.map(({ admin }, index) => admin.get(keys[index])));
      t.strictSame(stored, [value, value, value]);
      await eventually(() => cluster.publish('news', value).then(() => messages.includes(value)));
    }
    await useEveryNode('before');
    await bastion.reconnect();
    await useEveryNode('after');

    cluster.disconnect();
    await bastion.noOpenSockets();
    t.strictSame(direct, []);
  });
});
