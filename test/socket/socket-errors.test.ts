import { getSystemErrorName } from 'node:util';
import t from 'tap';
import { createSocket, TunnelError } from 'tunnelpool';
import { failingDialer } from '../fixtures/dialers.js';
import { freePort } from '../fixtures/listen.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, MiB, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { startTarget } from '../fixtures/targets.js';
import { rejection } from '../fixtures/waits.js';
import { next, written } from './behaviours.js';

t.test('each socket of a lost tunnel gets an error of its own, which names its call', async (t) => {
  const sshd = await own(t, startSshd());
  const relay = await own(t, startRelay(sshd));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address });
  const deaf = await own(
    t,
    startTarget((socket) => socket.pause()),
  );
  const [reader, writer] = [await tunnel.dial(deaf.address), await tunnel.dial(deaf.address)];
  const made = createSocket(tunnel).connect(deaf.port, deaf.host);
  await next(made, 'connect');
  writer.write(Buffer.alloc(32 * MiB));
  const failures = Promise.all([reader, writer, made].map((socket) => next(socket, 'error')));
  const hadError = next(reader, 'close');
  relay.reset();

  const shared = await tunnel.closed;
  const { message, phase, host, cause } = shared;
  for (const [index, error] of (await failures).entries()) {
    const syscall = ['read', 'write', 'read'][index];
    isError(t, error, { reason: 'lost', code: 'ECONNRESET', syscall, message, phase, host });
    t.equal(getSystemErrorName(error.errno), 'ECONNRESET');
    t.equal(error.cause, cause);
  }
  t.equal(await hadError, true);
  t.notOk('syscall' in shared || 'errno' in shared, "the tunnel's error is untouched");
});

t.test('dials that fail with one error each name their own target, and lose nothing of it', async (t) => {
  const details = { phase: 'wait', cause: new Error('why'), candidates: [{ host: 'a', state: 'backoff' }] };
  const shared = Object.freeze(new TunnelError('no-host', 'no host is ready', details));
  for (const port of [1, 2]) {
    const error = await next(createSocket(failingDialer(shared)).connect(port, 'db.test'), 'error');
    isError(t, error, {
      ...shared,
      ...details,
      stack: shared.stack,
      syscall: 'connect',
      address: 'db.test',
      port,
    });
    t.equal(getSystemErrorName(error.errno), 'EHOSTUNREACH');
  }
});

t.test("a dialer's own class of TunnelError reaches the socket's owner", async (t) => {
  class QuotaError extends TunnelError {}
  const mine = new QuotaError('overloaded', 'over quota');
  t.equal(await next(createSocket(failingDialer(mine)).connect(1), 'error'), mine);
});

t.test('a write that destroy() drops is cancelled', async (t) => {
  const socket = createSocket(failingDialer(new Error('not dialed')));
  const write = written(socket, 'a');
  socket.destroy();
  isError(t, await write, { reason: 'closed', code: 'ECANCELED', syscall: 'write' });
});

t.test('a failed dial names its target, and an abort stays the reason of its signal', async (t) => {
  const sshd = await own(t, startSshd());
  const [address, port] = ['127.0.0.1', await freePort()];
  const reason = new TunnelError('closed', 'mine');
  for (const dialer of [await tunnelTo(t, sshd), poolOf(t, sshd)]) {
    await fails(t, dialer.dial({ host: address, port }), { syscall: 'connect', address, port });
    const signal = AbortSignal.abort(reason);
    t.equal(await rejection(dialer.dial({ host: address, port }, { signal })), reason);
  }
});

t.test('a bad address names no call', async (t) => {
  const error = await next(createSocket(failingDialer(new Error('not dialed'))).connect(0), 'error');
  isError(t, error, { reason: 'config', syscall: undefined });
});
