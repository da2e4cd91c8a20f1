import { AsyncLocalStorage } from 'node:async_hooks';
import net from 'node:net';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { startRaceScene } from '../fixtures/pools.js';
import { MiB, tunnelTo } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { roundTrip } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const { sshd, echo, relayed, readyPool } = await startRaceScene(t);
const storage = new AsyncLocalStorage();

/** The contexts in which a socket's events run. */
function watch(socket, events) {
  const seen = {};
  for (const event of events) socket.on(event, () => (seen[event] ??= new Set()).add(storage.getStore()));
  return async () => {
    await until(() => events.every((event) => seen[event]), `${events}`);
    return [...new Set(Object.values(seen).flatMap((stores) => [...stores]))];
  };
}

t.test("a socket's events run in the context of its dial, and not that of the tunnel's maker", async (t) => {
  const relay = await relayed(t);
  const [pool, tunnel] = await storage.run('maker', () =>
    Promise.all([readyPool(t, { only: relay }), tunnelTo(t, sshd, { address: relay.address })]),
  );
  const dials = {
    pool: () => pool.dial(echo.address),
    tunnel: () => tunnel.dial(echo.address),
    createSocket: () => createSocket(pool).connect(echo.port, echo.host),
  };
  const cut = [];
  for (const [name, dial] of Object.entries(dials)) {
    const socket = await storage.run(name, dial);
    await new Promise(setImmediate);
    const contexts = watch(socket, ['drain', 'end', 'close']);
    const chunks = [];
    socket.on('data', () => chunks.push(storage.getStore()));
    socket.write(Buffer.alloc(4 * MiB));
    socket.once('drain', () => socket.end());
    t.strictSame([await contexts(), [...new Set(chunks)]], [[name], [name]]);
    const idle = await storage.run(name, dial);
    await until(() => !idle.connecting);
    cut.push(watch(idle, ['error', 'close']));
  }
  relay.reset();
  t.strictSame(
    await Promise.all(cut.map((contexts) => contexts())),
    Object.keys(dials).map((name) => [name]),
  );
});

t.test("so do route and the dial event, and an accepted socket's run in that of listen", async (t) => {
  const relay = await relayed(t);
  const seen = [];
  const note = () => seen.push(storage.getStore());
  const pool = await storage.run('maker', () =>
    readyPool(t, { only: relay }, { route: () => (note(), ['only']) }),
  );
  relay.reset();
  await roundTrip(await storage.run('dialer', () => pool.on('dial', note).dial(echo.address)));
  t.strictSame([...new Set(seen.splice(0))], ['dialer']);
  const { address } = await storage.run('listener', () =>
    pool.host('only').listen('127.0.0.1:0', (socket) => (note(), socket.on('data', note).pipe(socket))),
  );
  await roundTrip(net.connect(address));
  t.strictSame(seen, ['listener', 'listener']);
});

t.test("a tunnel keeps no caller's context alive", async (t) => {
  const script = runScript(
    sshd,
    `
    const { AsyncLocalStorage } = await import('node:async_hooks');
    const { knownHosts } = await import('tunnelpool');
    const storage = new AsyncLocalStorage();
    const stores = {};
    const as = (name, work) => new Promise((resolve) => {
      const store = { name };
      stores[name] = new WeakRef(store);
      storage.run(store, () => void work().then(resolve));
    });
    const use = async (dialer) => void (await (await dialer.dial(input.target)).end('x').toArray());
    const options = { ...login, hostKeys: knownHosts({ files: [input.knownHosts] }) };
    const pool = await as('createPool', async () => createPool({ ...options, hosts: [] }));
    await as('update', async () => pool.update([input.host]));
    const tunnel = await as('connect', () => connect(input.host, { ...options, jump: [input.host] }));
    await as('pool.dial', () => use(pool));
    await as('tunnel.dial', () => use(tunnel));
    await as('exec', async () => void (await pool.host(input.host).exec('true')));
    const alive = () => Object.keys(stores).filter((name) => stores[name].deref());
    for (let tries = 0; tries < 50 && alive().length > 0; tries++) {
      await tunnel.ping();
      gc();
    }
    console.log(JSON.stringify(alive()));
    await Promise.all([pool.close(), tunnel.close()]);`,
    { host: sshd.address, target: echo.address, knownHosts: `${sshd.dir}/known_hosts` },
  );
  t.strictSame(await script.ended(), { code: 0, stdout: '[]\n', stderr: '' });
});
