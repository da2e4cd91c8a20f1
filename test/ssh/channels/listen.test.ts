// Holds on every server: CI runs it on each flavour.
import { once } from 'node:events';
import net from 'node:net';
import t from 'tap';
import { freePort } from '../../fixtures/listen.js';
import { hasIpv6 } from '../../fixtures/needs.js';
import { fails, isError, named, NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';
import { rejection, until, within } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echoBack = (socket) => socket.on('error', () => {}).pipe(socket);
const ask = (address, text?) => roundTrip(net.connect({ ...address, allowHalfOpen: true }), text);
const refuses = (address) =>
  until(() =>
    ask(address).then(
      () => false,
      (error) => error.code === 'ECONNREFUSED',
    ),
  );

t.test('listens on a free port of the host, and hands over each connection', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const sockets = [];
  const listener = await tunnel.listen('127.0.0.1:0', (socket) => sockets.push(echoBack(socket)));
  t.equal(listener.address.host, '127.0.0.1');
  const client = net.connect(listener.address);
  await once(client, 'connect');
  const { localPort } = client;
  t.equal(await roundTrip(client), 'hello');
  t.strictSame(
    [sockets[0].remoteAddress, sockets[0].remotePort, sockets[0].via],
    ['127.0.0.1', localPort, sshd.address],
  );
});

t.test('each listener gets its own connections', async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const port = await freePort();
  const one = await tunnel.listen({ host: '127.0.0.1', port }, (socket) => socket.resume().end('one'));
  const two = await tunnel.listen('127.0.0.1:0', (socket) => socket.resume().end('two'));
  t.strictSame(one.address, { host: '127.0.0.1', port });
  t.strictSame(await Promise.all([one, two].map(({ address }) => readText(net.connect(address)))), [
    'one',
    'two',
  ]);
});

t.test('a port that is taken is refused by name, and the tunnel lives on', async (t) => {
  const [tunnel, taken] = [await tunnelTo(t, sshd), await own(t, startEcho())];
  // Dropbear binds ::1 in its place, so both must be taken.
  if (hasIpv6) await own(t, startEcho({ host: '::1', port: taken.port }));
  await fails(t, tunnel.listen(taken.address, echoBack), { host: sshd.address }, new RegExp(taken.address));
  t.equal(await roundTrip(await tunnel.dial(taken.address)), 'hello');
});

t.test('close lets open sockets finish, and takes no new ones', async (t) => {
  const listener = await (await tunnelTo(t, sshd)).listen(`127.0.0.1:${await freePort()}`, echoBack);
  const client = net.connect(listener.address);
  client.write('a');
  await once(client, 'data');
  const closing = listener.close({ drainMs: NEVER_MS });
  t.equal(await roundTrip(client, 'still here'), 'still here');
  await within(closing, 'close');
  // Dropbear keeps the port bound after a cancel.
  if (sshd.flavour === 'dropbear') t.equal(await ask(listener.address).catch(() => ''), '');
  else await refuses(listener.address);
});

t.test('close cuts the sockets that outlast drainMs', async (t) => {
  const reads = [];
  const listener = await (
    await tunnelTo(t, sshd)
  ).listen('127.0.0.1:0', (socket) => reads.push(rejection(readText(socket))));
  const client = net.connect(listener.address).on('error', () => {});
  t.teardown(() => client.destroy());
  await until(() => reads.length);
  await within(listener.close({ drainMs: 50 }), 'close');
  isError(t, await reads[0], { reason: 'closed' });
});

t.test("a pool's listener comes back on the same port after each reconnect", async (t) => {
  const server = await own(t, startSshd());
  const pool = poolOf(t, server, { hosts: named({ a: server }) });
  const listener = await pool.host('a').listen(`127.0.0.1:${await freePort()}`, echoBack);
  for (const round of ['first', 'second']) {
    await server.restart();
    t.equal(await until(() => ask(listener.address, round).catch(() => '')), round);
  }
});
