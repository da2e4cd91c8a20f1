// Holds on every server: CI runs it on each flavour.
import { once } from 'node:events';
import t from 'tap';
import { standstill } from '../../fixtures/barriers.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, isError, MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededChunks,
  seededDigest,
  seededStream,
  startEcho,
  startSink,
  startSource,
  startTarget,
} from '../../fixtures/targets.js';
import { record, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const LOST = { reason: 'lost', code: 'ECONNRESET', retryable: true };

async function relayed(t) {
  const relay = await own(t, startRelay(sshd));
  return { relay, tunnel: await tunnelTo(t, sshd, { address: relay.address }) };
}

t.test('64 MiB go each way at once, byte for byte, across rekeys', async (t) => {
  // Dropbear's rekey limit is fixed at 1 GiB.
  const rekeys = sshd.flavour !== 'dropbear';
  const server = rekeys ? await own(t, startSshd({ config: ['RekeyLimit 8M', 'LogLevel DEBUG1'] })) : sshd;
  const tunnel = await tunnelTo(t, server);
  const received = [];
  const target = await own(
    t,
    startTarget((socket) => {
      received.push(digestOf(socket));
      seededStream(64 * MiB, 2).pipe(socket);
    }),
  );
  const socket = await tunnel.dial(target.address, { allowHalfOpen: true });
  seededStream(64 * MiB, 1).pipe(socket);
  t.strictSame(await digestOf(socket), seededDigest(64 * MiB, 2));
  t.strictSame(await received[0], seededDigest(64 * MiB, 1));
  if (rekeys) t.ok(server.log().match(/SSH2_MSG_NEWKEYS received/g).length > 4, 'the server did rekey');
});

t.test('the answer to a half-closed upload arrives', async (t) => {
  const [tunnel, sink] = [await tunnelTo(t, sshd), await own(t, startSink())];
  const socket = await tunnel.dial(sink.address);
  socket.end(Buffer.concat([...seededChunks(5 * MiB)]));
  t.strictSame(JSON.parse(await readText(socket)), seededDigest(5 * MiB));
  t.equal(socket.bytesWritten, 5 * MiB);
});

t.test("with allowHalfOpen a socket writes on after the target's EOF", async (t) => {
  const heard = [];
  const target = await own(
    t,
    startTarget((socket) => heard.push(readText(socket.end('bye')))),
  );
  const socket = await (await tunnelTo(t, sshd)).dial(target.address, { allowHalfOpen: true });
  t.equal(await readText(socket), 'bye');
  socket.end('one more thing');
  t.equal(await heard[0], 'one more thing');
});

t.test("by default the target's EOF closes the socket, at both ends", async (t) => {
  const target = await own(
    t,
    startTarget((socket) => socket.resume().end('bye')),
  );
  const socket = await (await tunnelTo(t, sshd)).dial(target.address);
  t.equal(socket.allowHalfOpen, false);
  await within(once(socket.resume(), 'close'), 'close');
  await until(() => target.sockets.size === 0);
});

t.test('a download that is cut is an error, and never an end', async (t) => {
  const source = await own(t, startSource(Infinity));
  const cuts = {
    'a reset': (relay) => relay.reset(),
    'a clean FIN': (relay) => relay.connections[0].hangUp(),
  };
  for (const [name, cut] of Object.entries(cuts)) {
    const { relay, tunnel } = await relayed(t);
    const socket = await tunnel.dial(source.address);
    socket.on('end', () => t.fail(`${name} looked like an end`));
    const download = fails(t, digestOf(socket), { ...LOST, host: relay.address });
    await until(() => socket.bytesRead > MiB);
    cut(relay);
    await download;
    isError(t, await tunnel.closed, LOST);
  }
});

t.test('a download whose server is killed is an error', async (t) => {
  const [server, source] = [await own(t, startSshd()), await own(t, startSource(Infinity))];
  const socket = await (await tunnelTo(t, server)).dial(source.address);
  const download = fails(t, digestOf(socket), LOST);
  await once(socket, 'data');
  await server.stop();
  await download;
});

t.test('a download that had finished is read whole after the tunnel is lost', async (t) => {
  const { relay, tunnel } = await relayed(t);
  const source = await own(t, startSource(300_000));
  const socket = await tunnel.dial(source.address);
  socket.end();
  await until(
    () => source.accepted && source.sockets.size === 0 && relay.connections[0].down.delivered > 300_000,
  );
  // The EOF follows the data, and the answer to a later ping follows the EOF.
  await tunnel.ping();
  await tunnel.ping();
  relay.reset();
  isError(t, await tunnel.closed, LOST);
  t.strictSame(await digestOf(socket), seededDigest(300_000));
});

t.test('pending and later writes fail when the tunnel is lost, though nobody reads', async (t) => {
  const { relay, tunnel } = await relayed(t);
  const socket = await tunnel.dial((await own(t, startSink())).address);
  const errors = record(socket, 'error');
  const closed = new Promise((resolve) => socket.on('close', resolve));
  relay.blackHole();
  const write = (bytes) => new Promise((resolve) => socket.write(Buffer.alloc(bytes), resolve));
  const pending = [write(16 * MiB), write(1)];
  await relay.connections[0].stalled;
  relay.reset();
  for (const error of await within(Promise.all(pending), 'the callbacks')) isError(t, error, LOST);
  await within(closed, 'close');
  t.equal(errors.length, 1);
  t.type(await write(1), Error);
});

t.test('a tunnel lost together with the open fails the socket only once the caller can listen', async (t) => {
  const echo = await own(t, startEcho());
  const { relay, tunnel } = await relayed(t);
  const [connection] = relay.connections;
  await tunnel.ping();
  connection.down.hold();
  const dial = tunnel.dial(echo.address);
  await until(() => echo.accepted && connection.down.received > connection.down.delivered);
  connection.resume();
  connection.hangUp();
  await fails(t, dial.then(readText), LOST);
});

t.test('a reader that stops holds back the target and no other socket', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const [source, echo] = [await own(t, startSource(Infinity)), await own(t, startEcho())];
  const socket = await tunnel.dial(source.address);
  const sender = await until(() => [...source.sockets][0]);
  await standstill(tunnel, () => sender.bytesWritten);
  t.ok(sender.bytesWritten < 48 * MiB, `the target got rid of ${sender.bytesWritten} bytes`);
  t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
  socket.destroy();
  await until(() => source.sockets.size === 0);
});

t.test('a target that does not read holds back the writer', async (t) => {
  const deaf = await own(
    t,
    startTarget((socket) => socket.pause()),
  );
  const tunnel = await tunnelTo(t, sshd);
  const socket = await tunnel.dial(deaf.address);
  seededStream(Infinity).pipe(socket);
  await standstill(tunnel, () => socket.bytesWritten);
  t.ok(socket.bytesWritten < 48 * MiB, `it took ${socket.bytesWritten} bytes`);
  socket.destroy();
});

t.test('a half-open upload fails when its tunnel is lost', async (t) => {
  const relay = await own(t, startRelay(sshd));
  const quiet = await own(
    t,
    startTarget((socket) => socket.end('ready').resume()),
  );
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const socket = await tunnel.dial(quiet.address, { allowHalfOpen: true });
  await once(socket.resume(), 'end');
  relay.blackHole();
  await new Promise((resolve) => socket.write('never arrives', resolve));
  relay.reset();
  t.match(await once(socket, 'error'), [{ reason: 'lost' }]);
});
