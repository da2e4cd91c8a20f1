// The pool's `listener` event, and which tunnel a remote listener stays on.
import { once } from 'node:events';
import { connect } from 'node:net';
import { join } from 'node:path';
import t, { type Test } from 'tap';
import type { BoundListener, PoolEvents, PoolOptions, TunnelPool, TunnelSocket } from 'tunnelpool';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { type Relay, startRelay } from '../fixtures/relay.js';
import { fails, isError, named, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { startSynDropper } from '../fixtures/stalls.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { nextEvent, record, until, within } from '../fixtures/waits.js';

type ListenerEvent = PoolEvents['listener'];

/** On a loaded machine, a slow answer must not pass for silence. */
const NEVER_SILENT = { hedgeMs: NEVER_MS };

const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const echo = await own(t, startEcho());
const warnings: Error[] = [];
process.removeAllListeners('warning').on('warning', (warning) => warnings.push(warning));

function echoBack(socket: TunnelSocket): void {
  socket.allowHalfOpen = true;
  socket.on('error', () => undefined).pipe(socket);
}

function ask({ address }: BoundListener): Promise<string> {
  return within(roundTrip(connect(address)), 'an echo');
}

function summary(events: ListenerEvent[]): string[] {
  return events.map(({ listening, error }) => (listening ? 'granted' : String(error?.reason)));
}

interface Scene {
  relay: Relay;
  pool: TunnelPool;
  events: ListenerEvent[];
}

/** Keepalive is out of reach, so a silent tunnel is kept until the test ends it. */
async function scene(t: Test, options: Partial<PoolOptions> = {}): Promise<Scene> {
  const relay = await own(t, startRelay(sshd));
  const keepalive = { intervalMs: NEVER_MS, timeoutMs: NEVER_MS };
  const pool = poolOf(t, sshd, { hosts: named({ a: relay }), keepalive, ...options });
  warnings.length = 0;
  return { relay, pool, events: record<ListenerEvent>(pool, 'listener') };
}

/** Has a dial find the tunnel silent, and waits until its successor is refused the address. */
async function silence({ relay, pool }: Scene): Promise<void> {
  const refused = nextEvent(pool, 'listener', { listening: false });
  relay.forget();
  await roundTrip(await pool.dial(echo.address));
  await refused;
}

t.test('tells of a grant, a loss, each refusal and the next grant', async (t) => {
  const { relay, pool, events } = await scene(t, NEVER_SILENT);
  const port = await freePort();
  const listener = await pool.host('a').listen(port, echoBack);
  t.strictSame(events, [{ host: 'a', address: { host: '127.0.0.1', port }, listening: true }]);

  // Only the client sees the connection end, so sshd keeps the port.
  const [first] = relay.connections;
  first?.up.hold();
  first?.inject(Buffer.alloc(2 ** 17));
  await until(() => events.length >= 4, 'a loss and two refusals');
  const granted = nextEvent(pool, 'listener', { listening: true });
  first?.reset();
  await granted;

  t.match(summary(events).join(' '), /^granted (lost|protocol)( target-prohibited){2,} granted$/);
  isError(t, events[2]?.error, { host: 'a', phase: 'channel' });
  t.equal(await ask(listener), 'hello');
  t.equal(warnings.length, 1, 'one warning for all the refusals');
  t.equal(warnings[0]?.name, 'TunnelpoolWarning');
  t.equal(warnings[0]?.cause, events[2]?.error);
});

t.test('tells of a first refusal, and whose event it is', async (t) => {
  const { relay, pool, events } = await scene(t, NEVER_SILENT);
  const listener = await pool.host('a').listen(0, echoBack);
  const port = 'port' in listener.address ? listener.address.port : 0;
  const error = await fails(t, pool.host('a').listen(port, echoBack), { reason: 'target-prohibited' });
  t.strictSame(events[1], { host: 'a', address: listener.address, listening: false, error });
  t.not(events[1]?.address, listener.address);

  const granted = nextEvent(pool, 'listener', { listening: true });
  Object.assign(listener.address, { port: 0 });
  relay.reset();
  await granted;
  t.strictSame(
    events.filter(({ address }) => address !== listener.address),
    [events[1]],
    "every other event has the listener's own address",
  );
  t.equal(await roundTrip(connect(port, '127.0.0.1')), 'hello', 'a change to that object moves nothing');
});

t.test('a silent tunnel that speaks again keeps the listener', async (t) => {
  const here = await scene(t);
  const { relay, pool, events } = here;
  const listener = await pool.host('a').listen(join(tempDir(), 'socket'), echoBack);
  await silence(here);

  // The news must not wait for the answer to a request on the successor.
  const successor = relay.connections.at(-1);
  successor?.hold();
  await within(successor?.stalled ?? Promise.resolve(), 'another request');
  const granted = nextEvent(pool, 'listener', { listening: true });
  relay.connections[0]?.resume();
  await granted;
  t.equal(await ask(listener), 'hello');

  relay.resume();
  await pool.host('a').exec('true');
  t.match(summary(events).join(' '), /^granted( target-prohibited)+ granted$/, 'a late refusal is no news');
});

t.test('a request is not sent into a tunnel that is known to be silent', async (t) => {
  const { relay, pool } = await scene(t);
  await pool.ready();
  const [first] = relay.connections;
  // The host still hears this tunnel, and would bind the path for good.
  first?.down.hold();
  relay.link.stallAt = 'version';
  const dial = pool.dial(echo.address);
  const second = await until(() => relay.connections[1], 'a second tunnel');
  await within(second.stalled, 'its version line');
  const listening = pool.host('a').listen(join(tempDir(), 'socket'), echoBack);
  relay.link.stallAt = undefined;
  second.resume();
  (await dial).destroy();
  t.equal(await ask(await listening), 'hello');
});

t.test('tells of nothing after a close', async (t) => {
  const here = await scene(t);
  const { relay, pool, events } = here;
  const refused = await pool.host('a').listen(0, echoBack);
  await silence(here);
  await refused.close();
  const granted = await pool.host('a').listen(0, echoBack);
  await granted.close();
  events.length = 0;

  const ready = nextEvent(pool, 'state', { to: 'ready' });
  relay.reset();
  await ready;
  await pool.host('a').listen(0, echoBack);
  await pool.close({ drainMs: 0 });
  t.strictSame(summary(events), ['granted'], "nor of the pool's own close");
});

t.test('listeners outlast the replacement of a tunnel with 256 abandoned dials', async (t) => {
  const dropper = await own(t, startSynDropper());
  const { relay, pool, events } = await scene(t, NEVER_SILENT);
  const unix = await pool.host('a').listen(join(tempDir(), 'socket'), echoBack);
  const tcp = await pool.host('a').listen(0, echoBack);
  const kept = connect(tcp.address);
  kept.write('x');
  await once(kept, 'data');

  let isReplaced = false;
  const answers = new Set<string>();
  const clients = (async (): Promise<void> => {
    while (!isReplaced) answers.add(await ask(tcp).catch(String));
  })();
  const giveUp = new AbortController();
  const dials = Array.from({ length: 256 }, () => pool.dial(dropper.address, { signal: giveUp.signal }));
  // Opens are sent in order, so the host has had them all once it answers a later one.
  await roundTrip(await pool.dial(echo.address));
  const replaced = nextEvent(pool, 'attempt');
  giveUp.abort();
  await Promise.allSettled(dials);
  await replaced;
  await pool.host('a').exec('true');
  isReplaced = true;
  await clients;

  t.equal(relay.connections.length, 2);
  t.strictSame([...answers], ['hello'], 'no client was dropped');
  t.equal(await roundTrip(kept), 'hello');
  t.equal(await ask(unix), 'hello');
  t.strictSame(summary(events), ['granted', 'granted']);

  await Promise.all([unix.close(), tcp.close()]);
  await until(() => relay.connections[0]?.isClientClosed, 'the old tunnel to close with its last listener');
});
