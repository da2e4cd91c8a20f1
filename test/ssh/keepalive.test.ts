import { pipeline } from 'node:stream/promises';
import t from 'tap';
import { deliveries } from '../fixtures/barriers.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, NEVER_MS, own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededDigest,
  seededStream,
  startEcho,
  startSink,
  startSource,
} from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());

t.test('finds a black hole, fails the sockets and closes the connection', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, {
    address: relay.address,
    keepalive: { intervalMs: 100, timeoutMs: 700 },
  });
  const socket = await tunnel.dial(echo.address);
  relay.blackHole();
  await fails(t, readText(socket), { reason: 'lost', code: 'ECONNRESET' });
  isError(t, await tunnel.closed, { reason: 'lost', phase: 'keepalive' });
  await within(relay.connections[0].clientClosed, 'the close');
});

t.test('finds a black hole under an endless upload', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, {
    address: relay.address,
    keepalive: { intervalMs: 100, timeoutMs: 700 },
  });
  const socket = await tunnel.dial((await own(t, startSink())).address);
  relay.blackHole();
  await fails(t, pipeline(seededStream(Infinity), socket), { reason: 'lost' });
});

t.test('pings an idle tunnel, and keeps it', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, {
    address: relay.address,
    keepalive: { intervalMs: 50, timeoutMs: 1000 },
  });
  await deliveries(relay.connections[0].down, 5);
  t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
});

t.test("answers the server's own keepalive", async (t) => {
  const server = await own(t, startSshd({ config: ['ClientAliveInterval 1', 'ClientAliveCountMax 1'] }));
  const relay = await own(t, startRelay(server));
  const tunnel = await tunnelTo(t, server, { address: relay.address, keepalive: { intervalMs: NEVER_MS } });
  const socket = await tunnel.dial(echo.address);
  await tunnel.ping();
  // Had the first gone unanswered, the server would have hung up in place of the second.
  await deliveries(relay.connections[0].down, 3);
  t.equal(await roundTrip(socket), 'hello');
});

// In both, a ping or its answer queues behind three times as much data as the link carries in timeoutMs.
const keepalive = { intervalMs: 100, timeoutMs: 1000 };
const bytesPerSecond = 500_000;

t.test('keeps a tunnel that a download saturates', async (t) => {
  const relay = await own(t, startRelay(sshd, { bytesPerSecond }));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address, keepalive });
  const socket = await tunnel.dial((await own(t, startSource(1_700_000))).address);
  t.strictSame(await digestOf(socket), seededDigest(1_700_000));
});

t.test('keeps a tunnel that an upload saturates', async (t) => {
  const relay = await own(t, startRelay(sshd, { bytesPerSecond }));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address, keepalive });
  const socket = await tunnel.dial((await own(t, startSink())).address);
  seededStream(1_700_000).pipe(socket);
  t.strictSame(JSON.parse(await readText(socket)), seededDigest(1_700_000));
});

t.test('keeps a tunnel whose upload is so slow that the host has nothing to say', async (t) => {
  // sshd acknowledges an upload only every 100 kB or so, which here takes longer than keepalive waits.
  const relay = await own(t, startRelay(sshd, { bytesPerSecond: 40_000 }));
  const tunnel = await tunnelTo(t, sshd, {
    address: relay.address,
    keepalive: { intervalMs: 100, timeoutMs: 2000 },
  });
  const socket = await tunnel.dial((await own(t, startSink())).address);
  seededStream(200_000).pipe(socket);
  t.strictSame(JSON.parse(await readText(socket)), seededDigest(200_000));
});
