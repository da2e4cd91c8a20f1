// Runs the same scripts on a net.Socket and on each kind of TunnelSocket.
import { EventEmitter, once } from 'node:events';
import net from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { createSocket } from 'tunnelpool';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { own, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText, startEcho, startTarget } from '../fixtures/targets.js';
import { record, within } from '../fixtures/waits.js';
import { connected, next, thrownBy, unconnected, written } from './behaviours.js';

const host = '127.0.0.1';
const tunnel = await tunnelTo(t, await own(t, startSshd({ flavour: 'openssh' })));
const arrivals = new EventEmitter();
const arrive = (socket) => arrivals.emit('socket', socket);
const target = await own(t, startTarget(arrive));
const listener = await tunnel.listen(`${host}:0`, arrive);
const targets = {
  echo: { host, port: (await own(t, startEcho())).port },
  closed: { host, port: await freePort() },
  path: (await own(t, startEcho({ path: join(tempDir(), 'echo.sock') }))).address,
};

const whenConnected = (socket) => once(socket, 'connect').then(() => socket);
const withArrival = (opening) => Promise.all([opening, next(arrivals, 'socket')]);

/** Each gives the arguments of a script: a socket and its peer. */
const pairs = {
  net: () => withArrival(whenConnected(net.connect(target.port, host))),
  dial: () => withArrival(tunnel.dial(target.address)),
  createSocket: () => withArrival(whenConnected(createSocket(tunnel).connect(target.port, host))),
  listen: async () =>
    (await withArrival(whenConnected(net.connect({ ...listener.address, allowHalfOpen: true })))).reverse(),
};
const fresh = {
  net: () => [new net.Socket(), targets],
  createSocket: () => [createSocket(tunnel), targets],
};

/** What the script gives on each kind of socket. */
async function runOn(kinds, script) {
  const results = {};
  for (const [kind, open] of Object.entries(kinds)) {
    const args = await open();
    const sockets = args.filter((each) => each !== targets).map((socket) => socket.on('error', () => {}));
    try {
      results[kind] = await within(Promise.resolve(script(...args)), `the script on ${kind}`);
    } finally {
      for (const socket of sockets) socket.destroy();
    }
  }
  return results;
}

function compare(kinds, name, script, onNet, onTunnel = onNet) {
  const expected = Object.keys(kinds).map((kind) => [kind, kind === 'net' ? onNet : onTunnel]);
  t.test(name, async (t) => t.strictSame(await runOn(kinds, script), Object.fromEntries(expected)));
}

for (const row of connected) compare(pairs, ...row);
for (const row of unconnected) compare(fresh, ...row);

const outcomeOf = (socket) =>
  readText(socket).then(
    () => 'end',
    ({ code }) => code,
  );

/** All that is known to differ: the kinds, a name, a script, what a net.Socket gives and what a TunnelSocket gives. */
const differences = [
  // Node's TLS and HTTP would look for a system handle in it.
  [pairs, 'it is no instance of net.Socket', (socket) => socket instanceof net.Socket, true, false],

  // The SSH host makes the connection, and tells neither its own address nor what a name resolved to.
  [
    pairs,
    'it has no local address',
    (socket) => [socket.address().address, socket.localAddress, socket.localFamily, typeof socket.localPort],
    [host, host, 'IPv4', 'number'],
    [undefined, undefined, undefined, 'undefined'],
  ],
  [
    fresh,
    'a name stays a name',
    async (socket, { echo }) => {
      const connecting = socket.connect({ host: 'localhost', port: echo.port, family: 4 });
      const [[, address, family]] = await Promise.all([once(connecting, 'lookup'), once(socket, 'connect')]);
      return [address, family, socket.remoteAddress, socket.remoteFamily];
    },
    [host, 4, host, 'IPv4'],
    ['localhost', null, 'localhost', undefined],
  ],
  [
    fresh,
    'it reports no attempts',
    async (socket, { echo }) => {
      const attempts = record(socket, 'connectionAttempt');
      await once(socket.connect(echo), 'connect');
      return attempts;
    },
    [host],
    [],
  ],
  [
    fresh,
    'options for the local connection have no effect',
    async (socket, { echo }) => {
      const used = [];
      const lookup = (_name, _options, done) => (used.push('lookup'), done(null, host, 4));
      const onread = { buffer: Buffer.alloc(8), callback: () => void used.push('onread') };
      const options = { host: 'localhost', port: echo.port, family: 4, lookup, onread };
      // Node reads `onread` when it makes the socket.
      const made = socket instanceof net.Socket ? net.connect(options) : socket.connect(options);
      await once(made.resume().end('a'), 'close');
      return used;
    },
    ['lookup', 'onread'],
    [],
  ],

  // SSH has one message for every close, and one code for every failure to connect.
  [
    pairs,
    'resetAndDestroy sends no reset',
    (socket, peer) => (socket.resetAndDestroy(), outcomeOf(peer)),
    'ECONNRESET',
    'end',
  ],
  [
    pairs,
    "the peer's reset is an end",
    (socket, peer) => (peer.resetAndDestroy(), outcomeOf(socket)),
    'ECONNRESET',
    'end',
  ],
  [
    fresh,
    'resetAndDestroy takes a unix socket too',
    async (socket, { path }) => (
      await whenConnected(socket.connect(path)),
      thrownBy(() => socket.resetAndDestroy())?.code ?? 'taken'
    ),
    'ERR_INVALID_HANDLE_TYPE',
    'taken',
  ],
  [
    fresh,
    'every target that cannot be reached is a refusal',
    async (socket, { path }) => (await next(socket.connect(`${path}.none`), 'error')).code,
    'ENOENT',
    'ECONNREFUSED',
  ],

  // These follow the rules of the rest of the library.
  [
    fresh,
    'a bad port is an error event, and no throw',
    async (socket) =>
      thrownBy(() => socket.connect(70_000, host))?.code ?? (await next(socket, 'error')).reason,
    'ERR_SOCKET_BAD_PORT',
    'config',
  ],
  [
    fresh,
    "an abort gives the signal's own reason",
    async (socket, { echo }) => {
      const stop = new AbortController();
      const options = { ...echo, signal: stop.signal };
      const made = socket instanceof net.Socket ? net.connect(options) : socket.connect(options);
      stop.abort(new RangeError('mine'));
      return (await next(made, 'error')).name;
    },
    'AbortError',
    'RangeError',
  ],
  [
    fresh,
    'a write before the call of connect waits',
    async (socket, { echo }) => {
      const write = written(socket, 'early');
      socket.connect(echo);
      return (await write)?.code ?? 'sent';
    },
    'ERR_SOCKET_CLOSED',
    'sent',
  ],
  [
    fresh,
    'it connects once',
    async (socket, { echo }) => {
      await once(socket.connect(echo).resume().end(), 'close');
      return thrownBy(() => socket.connect(echo))?.reason ?? (await whenConnected(socket)).readyState;
    },
    'open',
    'config',
  ],
];
// The sockets of a tunnel share its packets. Older versions of Node lack these methods.
if ('setTypeOfService' in net.Socket.prototype)
  differences.push([
    pairs,
    'it has no type of service',
    (socket) => socket.setTypeOfService(16).getTypeOfService(),
    16,
    0,
  ]);

for (const [kinds, name, ...rest] of differences) compare(kinds, `differs: ${name}`, ...rest);
