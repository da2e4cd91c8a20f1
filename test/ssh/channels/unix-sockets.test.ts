import net from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { tempDir } from '../../fixtures/processes.js';
import { fails, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const tunnel = await tunnelTo(t, sshd);

t.test('dials a unix socket by each form', async (t) => {
  const { address: path } = await own(t, startEcho({ path: join(tempDir(), 'a b.sock') }));
  t.equal(await roundTrip(await tunnel.dial(path)), 'hello');
  t.equal(await roundTrip(await tunnel.dial({ path })), 'hello');
  t.equal(await roundTrip(createSocket(tunnel).connect(path)), 'hello');
  t.equal(await roundTrip(createSocket(tunnel).connect({ path })), 'hello');
});

t.test('a path where nothing listens is named', async (t) => {
  await fails(t, tunnel.dial(join(tempDir(), 'none.sock')), { reason: 'target-unreachable' }, /none\.sock/);
});

t.test('listens on a unix socket of the host', async (t) => {
  const path = join(tempDir(), 'back.sock');
  const listener = await tunnel.listen(path, (socket) => socket.pipe(socket));
  t.strictSame(listener.address, { path });
  t.equal(await roundTrip(net.connect(path)), 'hello');
  await listener.close();
  await until(() =>
    roundTrip(net.connect(path)).then(
      () => false,
      () => true,
    ),
  );
});

t.test("a pool's unix listener comes back after a reconnect", async (t) => {
  const server = await own(t, startSshd({ flavour: 'openssh', config: ['StreamLocalBindUnlink yes'] }));
  const path = join(tempDir(), 'back.sock');
  await poolOf(t, server)
    .host(server.address)
    .listen({ path }, (socket) => socket.pipe(socket));
  await server.restart();
  t.equal(await until(() => roundTrip(net.connect(path)).catch(() => '')), 'hello');
});
