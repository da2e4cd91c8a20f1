import t from 'tap';
import { freePort } from '../fixtures/listen.js';
import { logIn } from '../fixtures/logins.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall, startSynDropper } from '../fixtures/stalls.js';
import { startEcho } from '../fixtures/targets.js';
import { nextEvent, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

t.test('an open pool keeps the process alive, even an empty one', async (t) => {
  const script = runScript(
    sshd,
    `
    const pool = createPool({ ...login, hosts: [] });
    setTimeout(() => (console.log('alive'), pool.close()), 300).unref();`,
  );
  t.strictSame(await script.ended(), { code: 0, stdout: 'alive\n', stderr: '' });
});

t.test('close ends attempts, backoffs, probes and waits, and then the process exits', async (t) => {
  const auth = await own(t, startRelay(sshd, { stallAt: 'auth' }));
  const hosts = named({
    auth,
    syn: await own(t, startSynDropper()),
    version: await own(t, startStall('dripped-version')),
    resolve: { host: 'node.test', port: 22 },
    backoff: { host: '127.0.0.1', port: await freePort() },
    probed: sshd,
  });
  const script = runScript(
    sshd,
    `
    const { never, hosts, target } = input;
    const pool = createPool({
      ...login,
      hosts,
      lookup() {},
      deadlines: { resolveMs: never, connectMs: never, versionMs: never, authMs: never, dialMs: never },
      backoff: { initialMs: never, maxMs: never },
      healthCheck: { probe: () => new Promise(() => console.log('probing')), intervalMs: 10, timeoutMs: never },
    });
    const stuck = pool.host('syn');
    const waits = [stuck.dial(target), stuck.exec('true'), stuck.listen('127.0.0.1:0', () => {}), pool.ready({ count: 6 })];
    const reasons = Promise.all(waits.map((wait) => wait.catch((error) => error.reason)));
    await once(process.stdin.resume(), 'end');
    await pool.close({ drainMs: never });
    console.log(...(await reasons));`,
    { never: NEVER_MS, hosts, target: echo.address },
  );
  await Promise.all([nextEvent(auth, 'stall'), script.printed('probing')]);
  script.child.stdin.end();
  t.strictSame(await within(script.ended(), 'the exit', 8000), {
    code: 0,
    stdout: 'probing\nclosed closed closed closed\n',
    stderr: '',
  });
});

t.test('a closed pool takes no new host', async (t) => {
  const peer = await own(t, startStall('silence'));
  const pool = poolOf(t, sshd);
  await pool.close();
  try {
    pool.update([peer.address]);
  } catch (error) {
    isError(t, error, { reason: 'closed' });
  }
  await fails(t, pool.ready(), { reason: 'closed' });
  // A connect that had begun would arrive before a whole login ends.
  await logIn(sshd);
  t.equal(peer.accepted, 0);
});

t.test('callbacks that throw harm no other socket, and crash nothing', async (t) => {
  const script = runScript(
    sshd,
    `
    const net = await import('node:net');
    const boom = () => { throw new Error('boom'); };
    const at = (name, more) => ({ name, host: '127.0.0.1', port: input.port, ...more });
    const hosts = [at('good'), at('auth', { auth: boom }), at('async', { auth: async () => boom() }),
      at('lookup', { host: 'node.test', lookup: boom }), at('via', { via: { dial: boom } })];
    const pool = createPool({ ...login, hosts });
    let heard = 0;
    for (const name of ['state', 'attempt', 'dial']) pool.on(name, boom).on(name, async () => boom());
    pool.on('dial', () => heard++);
    const bystander = await pool.dial(input.target);
    for (const onSocket of [boom, async () => boom()]) {
      const { address } = await pool.host('good').listen('127.0.0.1:0', onSocket);
      await new Promise((resolve) => net.connect(address).on('error', () => {}).on('close', resolve).resume());
    }
    while (pool.status().some(({ name, lastError }) => name !== 'good' && !lastError)) await new Promise((resolve) => setTimeout(resolve, 10));
    const blamed = pool.status().filter(({ lastError }) => /boom/.test(lastError?.cause?.message)).map(({ name }) => name);
    console.log(heard, String(await bystander.end('fine').toArray()), ...blamed);
    await pool.close();`,
    { port: sshd.port, target: echo.address },
  );
  const { code, stdout, stderr } = await script.ended();
  t.strictSame([code, stdout], [0, '1 fine auth async lookup via\n'], stderr.slice(-300));
  t.match(stderr, /TunnelpoolWarning: .*boom/);
});

t.test("a throw in a socket's own handler harms no other socket", async (t) => {
  const script = runScript(
    sshd,
    `
    const pool = createPool({ ...login, hosts: [input.host] });
    const bystander = await pool.dial(input.target);
    // As with net.Socket, the throw is the caller's own uncaught exception.
    process.on('uncaughtException', (error) => error.message === 'boom' || console.log(error));
    for (const event of ['data', 'end', 'close']) {
      const socket = await pool.dial(input.target);
      await new Promise((resolve) => {
        socket.on('error', () => {}).on(event, () => { resolve(); throw new Error('boom'); }).resume().end('x');
      });
      socket.destroy();
    }
    console.log(String(await bystander.end('fine').toArray()), pool.status()[0].failures);
    await pool.close({ drainMs: input.never });`,
    { host: sshd.address, target: echo.address, never: NEVER_MS },
  );
  t.hasStrict(await script.ended(), { code: 0, stdout: 'fine 0\n' });
});
