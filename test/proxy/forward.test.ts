import { join } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { forwardLocal, forwardRemote } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { ask, clientOf } from '../fixtures/proxy-clients.js';
import { digestOf, readText, seededDigest, startEcho, startSource } from '../fixtures/targets.js';
import { nextEvent, until } from '../fixtures/waits.js';

const bastion = await startBastion();
const { pool } = bastion;
const echo = await startEcho();
t.teardown(() => Promise.all([bastion.close(), echo.close()]));

const closing = (t, listener) => (t.teardown(() => listener.close({ drainMs: 0 })), listener);

t.test(
  "forwardLocal keeps its port through an outage, and a client waits for the host's return",
  async (t) => {
    const listener = closing(t, await forwardLocal(pool, { listen: 0, to: echo.address }));
    t.equal(String(await ask(listener, 'before')), 'before');
    await Promise.all([nextEvent(pool, 'state', { to: 'backoff' }), bastion.sshd.stop()]);
    const during = ask(listener, 'during');
    await bastion.sshd.start();
    t.equal(String(await during), 'during');
  },
);

t.test('forwardLocal resets a client whose target refuses', async (t) => {
  const listener = closing(t, await forwardLocal(pool, { listen: 0, to: `127.0.0.1:${await freePort()}` }));
  await t.rejects(readText(clientOf(listener)), { code: 'ECONNRESET' });
});

t.test('a download that had its EOF reaches a late reader whole, though the tunnel is lost', async (t) => {
  const source = await startSource(1_500_000);
  t.teardown(() => source.close());
  let socket;
  const dialer = { dial: async (to, options) => (socket = await pool.dial(to, options)) };
  const client = clientOf(closing(t, await forwardLocal(dialer, { listen: 0, to: source.address })));
  await until(() => socket?.readableEnded);
  await bastion.reconnect();
  t.same(await digestOf(client), seededDigest(1_500_000));
  client.destroy();
});

t.test('forwardRemote is set up again after each reconnect', async (t) => {
  const listen = await freePort();
  const listener = closing(t, await forwardRemote(pool.host('bastion'), { listen, to: echo.address }));
  for (const word of ['first', 'second', 'third']) {
    t.equal(String(await until(() => ask(listener, word).catch(() => false))), word);
    t.same(listener.address, { host: '127.0.0.1', port: listen });
    await bastion.reconnect();
  }
});

t.test('forwardRemote closes a client whose target refuses, and serves the next', async (t) => {
  const port = await freePort();
  const listener = closing(
    t,
    await forwardRemote(pool.host('bastion'), { listen: 0, to: `127.0.0.1:${port}` }),
  );
  t.equal(String(await ask(listener, '', { end: false })), '');
  const late = await startEcho({ port });
  t.teardown(() => late.close());
  t.equal(String(await ask(listener, 'now')), 'now');
});

t.test('both forwards join unix sockets, over a single tunnel too', async (t) => {
  const dir = tempDir();
  const target = await startEcho({ path: join(dir, 'target') });
  const tunnel = await connect(bastion.sshd.address, bastion.sshd.options);
  t.teardown(() => Promise.all([tunnel.close(), target.close()]));
  for (const forward of [forwardLocal, forwardRemote]) {
    const path = join(dir, forward.name);
    const listener = await forward(tunnel, { listen: path, to: target.address });
    t.same(listener.address, { path });
    t.equal(String(await ask(listener, 'over unix')), 'over unix');
    await listener.close();
  }
});
