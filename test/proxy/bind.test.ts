// Where and how the listeners bind. No dial here leaves its dialer.
import { once } from 'node:events';
import { existsSync, mkdirSync, readdirSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { connect, Server } from 'node:net';
import { join } from 'node:path';
import { Worker } from 'node:worker_threads';
import t from 'tap';
import { forwardLocal, serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { plainDialer } from '../fixtures/dialers.js';
import { freePort } from '../fixtures/listen.js';
import { needs } from '../fixtures/needs.js';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { ask } from '../fixtures/proxy-clients.js';
import { own } from '../fixtures/scene.js';
import { readText, startEcho } from '../fixtures/targets.js';

const dialer = plainDialer(await own(t, startEcho()));
const forward = (t, listen) => own(t, forwardLocal(dialer, { listen, to: 'db:1' }));
const echoAt = async (address) => String(await ask({ address }, 'hello'));
const modeOf = (path) => statSync(path).mode & 0o777;
const proxyModule = import.meta.resolve('tunnelpool/proxy');

t.test(
  'a bare port and localhost bind both loopback addresses, and an IP address only itself',
  needs.ipv6,
  async (t) => {
    for (const listen of [0, 'localhost:0', { host: 'LocalHost.', port: await freePort() }]) {
      const listener = await forward(t, listen);
      const { host, port } = listener.address;
      t.equal(host, '127.0.0.1');
      for (const host of ['127.0.0.1', '::1']) t.equal(await echoAt({ host, port }), 'hello');
      await listener.close();
      for (const host of ['127.0.0.1', '::1'])
        await t.rejects(echoAt({ host, port }), { code: 'ECONNREFUSED' });
    }
    const { port } = (await forward(t, '127.0.0.1:0')).address;
    await t.rejects(echoAt({ host: '::1', port }), { code: 'ECONNREFUSED' });
  },
);

t.test(
  "a port that is somebody else's on ::1 is busy, and is not held on 127.0.0.1",
  needs.ipv6,
  async (t) => {
    const { port } = await own(t, startEcho({ host: '::1', port: await freePort() }));
    await t.rejects(forward(t, port), { code: 'EADDRINUSE', message: `cannot listen on [::1]:${port}` });
    await t.rejects(echoAt({ host: '127.0.0.1', port }), { code: 'ECONNREFUSED' });
  },
);

t.test('port 0 takes a port that is free on both addresses', needs.ipv6, async (t) => {
  const { port } = await own(t, startEcho({ host: '::1', port: await freePort() }));
  // The kernel's first choice is the port that is taken on ::1.
  const { listen } = Server.prototype;
  const spy = t.capture(Server.prototype, 'listen', function (options) {
    spy.restore();
    return listen.call(this, { ...options, port });
  });
  const { address } = await forward(t, 0);
  t.not(address.port, port);
  t.equal(await echoAt({ host: '::1', port: address.port }), 'hello');
});

t.test("a unix socket is its owner's alone from the start, whatever the umask", async (t) => {
  const directory = tempDir();
  const path = join(directory, 'socket');
  const umask = process.umask();
  t.teardown(() => void process.umask(umask));
  const { listen } = Server.prototype;
  t.capture(Server.prototype, 'listen', function (options) {
    listen.call(this, options);
    t.notOk(existsSync(path), "it is not in place while it has the umask's mode");
    t.equal(modeOf(join(options.path, '..')), 0o700, 'and nobody else can get to it');
    return this;
  });
  for (const [mask, serve, more] of [
    [0, forwardLocal, { to: 'db:1' }],
    [0o022, serveSocks5],
    [0o177, serveHttpConnect],
  ]) {
    process.umask(mask);
    const listener = await serve(dialer, { listen: path, ...more });
    t.same([modeOf(path), readdirSync(directory), process.umask()], [0o600, ['socket'], mask]);
    await listener.close();
    t.same(readdirSync(directory), []);
  }
});

t.test('so it is in a worker thread, which cannot set the umask', async (t) => {
  const path = join(tempDir(), 'socket');
  const script = `import(${JSON.stringify(proxyModule)})
    .then(({ serveSocks5 }) => serveSocks5({ dial() {} }, { listen: ${JSON.stringify(path)} }))
    .then(() => require('worker_threads').parentPort.postMessage('listening'))`;
  const worker = new Worker(script, { eval: true, execArgv: [] });
  t.teardown(() => worker.terminate());
  await once(worker, 'message');
  t.equal(modeOf(path), 0o600);
});

t.test('closing leaves alone a socket that has taken over the path', async (t) => {
  const path = join(tempDir(), 'socket');
  const old = await forward(t, path);
  rmSync(path);
  await forward(t, path);
  await old.close();
  t.equal(await echoAt({ path }), 'hello');
});

t.test('of several that find a stale socket at once, one gets the path', async (t) => {
  const directory = tempDir();
  const path = join(directory, 'socket');
  const child = spawnOwned(process.execPath, [
    '-e',
    'net.createServer().listen(process.argv[1], console.log)',
    path,
  ]);
  await once(child.stdout, 'data');
  await killTree(child);
  const outcomes = await Promise.allSettled([1, 2, 3].map(() => forward(t, path)));
  t.same(outcomes.map(({ reason }) => reason?.code ?? 'bound').sort(), ['EADDRINUSE', 'EADDRINUSE', 'bound']);
  t.equal(await echoAt({ path }), 'hello');
  t.same(readdirSync(directory), ['socket']);
});

t.test('the longest path and directory work, and a longer one is refused', async (t) => {
  const [base, max] = [tempDir(), process.platform === 'linux' ? 107 : 103];
  const padded = (length) => `${base}/`.padEnd(length, 'a');
  mkdirSync(padded(max - 10));
  for (const path of [padded(max), `${padded(max - 10)}/s`]) {
    t.equal(await echoAt((await forward(t, path)).address), 'hello');
  }
  await t.rejects(forward(t, `${padded(max - 9)}/s`), {
    option: 'listen',
    message: /directory whose path is longer/,
  });
});

t.test('under node:cluster, no address is shared between workers', async (t) => {
  const directory = tempDir();
  const [port, path] = [await freePort(), join(directory, 'socket')];
  writeFileSync(
    join(directory, 'main.mjs'),
    `import cluster from 'node:cluster';
    import { once } from 'node:events';
    import { Duplex } from 'node:stream';
    import { forwardLocal, serveHttpConnect, serveSocks5 } from ${JSON.stringify(proxyModule)};
    if (cluster.isPrimary) {
      const results = [];
      for (const _ of [1, 2]) results.push(...(await once(cluster.fork(), 'message')).slice(0, 1));
      console.log(JSON.stringify(results));
    } else {
      const dialer = { dial: async () => Duplex.from({ readable: ['worker ' + cluster.worker.id], writable: async () => {} }) };
      const forward = (listen) => forwardLocal(dialer, { listen, to: 'db:1' });
      const outcome = (starting) => starting.then(({ address }) => address, ({ code, message }) => ({ code, message }));
      process.send({
        free: await Promise.all([forward(0), serveSocks5(dialer, { listen: 0 }), serveHttpConnect(dialer, { listen: 0 })].map(outcome)),
        fixed: await Promise.all([forward(${port}), forward(${JSON.stringify(path)})].map(outcome)),
      });
    }`,
  );
  const child = spawnOwned(process.execPath, [join(directory, 'main.mjs')], { env: {} });
  t.teardown(() => killTree(child));
  const [first, second] = JSON.parse(await once(child.stdout, 'data'));

  t.equal(new Set([...first.free, ...second.free].map(({ port }) => port)).size, 6);
  const busy = { code: 'EADDRINUSE', message: /node:cluster each worker needs its own/ };
  t.match(second.fixed, [busy, busy]);
  for (const [address, owner] of [
    [first.free[0], 1],
    [second.free[0], 2],
    ...first.fixed.map((each) => [each, 1]),
  ]) {
    const answers = await Promise.all([1, 2, 3, 4].map(() => readText(connect(address))));
    t.same(new Set(answers), new Set([`worker ${owner}`]));
  }
});
