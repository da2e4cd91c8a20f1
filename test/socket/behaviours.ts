// What Node's documentation says of net.Socket, as scripts. A row is a name, a script and what the script gives.
import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import { finished, pipeline } from 'node:stream/promises';
import { getSystemErrorName } from 'node:util';
import { MiB, NEVER_MS } from '../fixtures/scene.js';
import { readText } from '../fixtures/targets.js';
import { record, until } from '../fixtures/waits.js';

/** The first argument of the next such event. Unlike `once`, it outlasts an `error`. */
export const next = (socket, name) => new Promise((resolve) => socket.once(name, resolve));
export const written = (socket, chunk) => new Promise((resolve) => socket.write(chunk, resolve));
const LIFE = ['lookup', 'connect', 'ready', 'end', 'finish', 'error', 'close'];

/** The events from now until `close`. */
async function life(socket, names = LIFE) {
  const seen = [];
  for (const name of names) socket.on(name, () => seen.push(name));
  await next(socket, 'close');
  return seen;
}

const stateOf = ({ connecting, pending, readyState, destroyed }) => [
  connecting,
  pending,
  readyState,
  destroyed,
];
const fieldsOf = ({ code, syscall, errno }) => [code, syscall, getSystemErrorName(errno)];

export function thrownBy(call) {
  try {
    call();
  } catch (error) {
    return error;
  }
}

/** Gives the socket once it has read the peer's EOF. */
async function afterEof(socket, peer) {
  peer.resume().end();
  await next(socket.resume(), 'end');
  return socket;
}

/** Writes to a peer that is gone, until a write fails. */
async function writeUntilError(socket, peer) {
  socket.allowHalfOpen = true;
  peer.destroy();
  await next(socket.resume(), 'end');
  return until(() => written(socket, 'x'));
}

const receivedBy = (peer, send) => (send(), readText(peer));

/** A script gets a connected socket, and the net.Socket at its other end. */
export const connected = [
  ['it starts open', (socket) => stateOf(socket), [false, false, 'open', false]],
  ['it is readable and writable', ({ readable, writable }) => [readable, writable], [true, true]],
  ['allowHalfOpen is off', (socket) => socket.allowHalfOpen, false],
  ['it belongs to no server', (socket) => socket.server, null],
  ['the counts start at 0', (s) => [s.bytesRead, s.bytesWritten, s.bufferSize], [0, 0, 0]],
  ['remoteAddress and remoteFamily', (s) => [s.remoteAddress, s.remoteFamily], ['127.0.0.1', 'IPv4']],
  ['remotePort is a port', ({ remotePort }) => Number.isInteger(remotePort) && remotePort > 0, true],
  ['address() gives an object', (socket) => socket.address().constructor, Object],
  ['readyState after end()', (socket) => socket.end().readyState, 'readOnly'],
  [
    "readyState after the peer's EOF, when half-open",
    async (socket, peer) => (await afterEof(Object.assign(socket, { allowHalfOpen: true }), peer)).readyState,
    'writeOnly',
  ],
  ['the state after destroy()', (socket) => stateOf(socket.destroy()), [false, true, 'closed', true]],
  [
    'its methods chain',
    (socket) =>
      socket
        .setEncoding('utf8')
        .setNoDelay()
        .setKeepAlive(true, 1000)
        .setTimeout(0)
        .pause()
        .resume()
        .unref()
        .ref()
        .end()
        .destroy() === socket,
    true,
  ],

  [
    'data is a Buffer',
    async (socket, peer) => (peer.write('a'), await next(socket, 'data')),
    Buffer.from('a'),
  ],
  [
    'setEncoding joins a character that is split',
    async (socket, peer) => {
      socket.setEncoding('utf8');
      peer.write(Buffer.from([0xc3]));
      await until(() => socket.bytesRead === 1);
      peer.write(Buffer.from([0xa9]));
      return next(socket, 'data');
    },
    'é',
  ],
  [
    'data waits for its first listener',
    async (socket, peer) => {
      peer.end('early');
      await until(() => socket.bytesRead === 5);
      return readText(socket);
    },
    'early',
  ],
  [
    'pause holds data back, and resume lets it go',
    async (socket, peer) => {
      const chunks = record(socket, 'data');
      socket.pause();
      peer.write('held');
      await until(() => socket.readableLength === 4);
      return [chunks.length, String(await next(socket.resume(), 'data'))];
    },
    [0, 'held'],
  ],
  [
    'read takes a part, and unshift puts it back',
    async (socket, peer) => {
      peer.end('abcd');
      const part = await until(() => socket.read(2));
      socket.unshift(part);
      return [String(part), await readText(socket)];
    },
    ['ab', 'abcd'],
  ],
  [
    'for await reads to the end',
    async (socket, peer) => {
      peer.end('all');
      let text = '';
      for await (const chunk of socket) text += chunk;
      return text;
    },
    'all',
  ],
  [
    'it pipes',
    async (socket, peer) => {
      const through = new PassThrough();
      peer.end('piped');
      return (await Promise.all([readText(through), pipeline(socket, through)]))[0];
    },
    'piped',
  ],
  [
    'the counts are in bytes, and outlast the socket',
    async (socket, peer) => {
      peer.resume().end('éé');
      await next(socket.resume().end('é'), 'close');
      return [socket.bytesRead, socket.bytesWritten];
    },
    [4, 2],
  ],

  [
    'write takes strings in any encoding, Buffers and Uint8Arrays',
    (socket, peer) =>
      receivedBy(peer, () => {
        socket.write('é');
        socket.write('62', 'hex');
        socket.write(Buffer.from('c'));
        socket.end(new Uint8Array([100]));
      }),
    'ébcd',
  ],
  ['write refuses a number', (socket) => thrownBy(() => socket.write(1)).code, 'ERR_INVALID_ARG_TYPE'],
  ['a small write returns true', (socket) => socket.write('a'), true],
  ['a write calls back with no error', async (socket) => (await written(socket, 'a')) ?? 'none', 'none'],
  ['an empty write calls back', async (socket) => (await written(socket, '')) ?? 'none', 'none'],
  [
    'a write that is queued returns false, and drain follows',
    async (socket, peer) => {
      socket.cork();
      const taken = socket.write(Buffer.alloc(MiB));
      peer.resume();
      socket.uncork();
      await next(socket, 'drain');
      return [taken, socket.bufferSize, socket.bytesWritten];
    },
    [false, 0, MiB],
  ],
  [
    'bufferSize and bytesWritten count what is queued',
    (socket) => {
      socket.cork();
      socket.write('ab');
      socket.write('c');
      return [socket.bufferSize, socket.writableLength, socket.bytesWritten];
    },
    [3, 3, 3],
  ],
  [
    'end sends its data, in its encoding, and calls back',
    (socket, peer) =>
      Promise.all([
        readText(peer),
        new Promise((resolve) => socket.end('6869', 'hex', () => resolve('done'))),
      ]),
    ['hi', 'done'],
  ],
  [
    'it reads on after end()',
    async (socket, peer) => {
      socket.end('question');
      peer.end(`${await readText(peer)} answered`);
      return readText(socket);
    },
    'question answered',
  ],
  [
    'a write after end() fails',
    async (socket) => (await written(socket.end(), 'late')).code,
    'ERR_STREAM_WRITE_AFTER_END',
  ],
  [
    'a write after destroy() fails',
    async (socket) => (await written(socket.destroy(), 'late')).code,
    'ERR_STREAM_DESTROYED',
  ],

  [
    "the peer's EOF ends both halves",
    (socket, peer) => (peer.end(), life(socket.resume())),
    ['end', 'finish', 'close'],
  ],
  [
    "the peer's EOF shows though nobody reads",
    (socket, peer) => (peer.end(), life(socket)),
    ['end', 'finish', 'close'],
  ],
  [
    'end() and then the EOF',
    (socket, peer) => (peer.resume().on('end', () => peer.end()), life(socket.resume().end())),
    ['finish', 'end', 'close'],
  ],
  [
    'an end listener may still write',
    (socket, peer) => {
      socket.resume().on('end', () => socket.write('last'));
      return readText(peer.end());
    },
    'last',
  ],
  [
    'with allowHalfOpen it writes on after the EOF',
    async (socket, peer) => {
      socket.allowHalfOpen = true;
      peer.end();
      await next(socket.resume(), 'end');
      await new Promise(setImmediate);
      return receivedBy(peer, () => socket.end('more'));
    },
    'more',
  ],
  [
    'without it such a write is an EPIPE, for the callback and as an event',
    async (socket, peer) => {
      const write = new Promise((resolve) => socket.on('finish', () => socket.write('late', resolve)));
      peer.end();
      return (await Promise.all([write, next(socket, 'error')])).map(({ code }) => code);
    },
    ['EPIPE', 'EPIPE'],
  ],
  [
    'and stays an EPIPE once the socket has closed',
    async (socket, peer) => {
      peer.end();
      await next(socket, 'close');
      const error = new Promise((resolve) => socket.write('late', 'utf8', resolve));
      return [(await error).code, socket.write('later')];
    },
    ['EPIPE', false],
  ],
  [
    'a write to a peer that is gone is an EPIPE',
    async (socket, peer) => {
      const [error, hadError] = [next(socket, 'error'), next(socket, 'close')];
      return [fieldsOf(await writeUntilError(socket, peer)), (await error).code, await hadError];
    },
    [['EPIPE', 'write', 'EPIPE'], 'EPIPE', true],
  ],

  ['hadError is false after an EOF', (socket, peer) => (peer.end(), next(socket, 'close')), false],
  ['hadError is false after destroy()', (socket) => next(socket.destroy(), 'close'), false],
  [
    'hadError is true after destroy(error)',
    (socket) => next(socket.destroy(new Error('mine')), 'close'),
    true,
  ],
  [
    'hadError is false though destroy() drops a write',
    (socket) => (socket.write(Buffer.alloc(8 * MiB)), next(socket.destroy(), 'close')),
    false,
  ],
  ['destroy() emits close alone', (socket) => life(socket.destroy()), ['close']],
  [
    'destroy(error) emits error, then close',
    (socket) => life(socket.destroy(new Error('mine'))),
    ['error', 'close'],
  ],
  [
    'destroy passes on the very error, with nothing added',
    async (socket) => {
      const mine = new Error('mine');
      return [
        (await next(socket.destroy(mine), 'error')) === mine,
        socket.errored === mine,
        Object.keys(mine),
      ];
    },
    [true, true, []],
  ],
  ['a second destroy does nothing', (socket) => life(socket.destroy().destroy(new Error('late'))), ['close']],
  ['destroy() ends the peer', (socket, peer) => receivedBy(peer, () => socket.destroy()), ''],
  [
    'destroySoon sends what is queued, and waits for no EOF',
    (socket, peer) => {
      socket.write('queued');
      socket.destroySoon();
      return Promise.all([readText(peer), life(socket)]);
    },
    ['queued', ['finish', 'close']],
  ],
  [
    'resetAndDestroy destroys it at once, with no error',
    async (socket) => [socket.resetAndDestroy() === socket, socket.destroyed, await next(socket, 'close')],
    [true, true, false],
  ],
  [
    'finished reports a destroy before the end',
    (socket) => finished(socket.destroy()).catch(({ code }) => code),
    'ERR_STREAM_PREMATURE_CLOSE',
  ],

  [
    'timeout shows what setTimeout set',
    (socket) => [socket.timeout, socket.setTimeout(NEVER_MS).timeout, socket.setTimeout(0).timeout],
    [undefined, NEVER_MS, 0],
  ],
  [
    'a timeout closes nothing',
    async (socket, peer) => {
      await next(socket.setTimeout(1), 'timeout');
      return receivedBy(peer, () => socket.end('still here'));
    },
    'still here',
  ],
  [
    'traffic starts the timeout again, and its callback runs once',
    async (socket) => {
      let calls = 0;
      await next(
        socket.setTimeout(1, () => calls++),
        'timeout',
      );
      socket.write('a');
      await next(socket, 'timeout');
      return calls;
    },
    1,
  ],
  [
    'setTimeout(0) takes its callback off',
    (socket) => {
      const callback = () => {};
      return socket.setTimeout(NEVER_MS, callback).setTimeout(0, callback).listenerCount('timeout');
    },
    0,
  ],
  [
    'setTimeout refuses what is no duration',
    (socket) => [-1, NaN, '5'].map((ms) => thrownBy(() => socket.setTimeout(ms)) instanceof Error),
    [true, true, true],
  ],
];

/** A script gets a socket that is not yet connected, and targets on loopback. */
export const unconnected = [
  ['it starts pending', (socket) => stateOf(socket), [false, true, 'open', false]],
  [
    'it has no addresses yet',
    (socket) => [socket.address(), socket.remoteAddress, socket.remotePort, socket.remoteFamily],
    [{}, undefined, undefined, undefined],
  ],
  [
    'connect makes it opening',
    (socket, { echo }) => stateOf(socket.connect(echo)),
    [true, true, 'opening', false],
  ],
  [
    'it is open by the connect event',
    (socket, { echo }) => new Promise((resolve) => socket.connect(echo, () => resolve(stateOf(socket)))),
    [false, false, 'open', false],
  ],
  [
    'remotePort is the port that was asked for',
    async (socket, { echo }) => (
      await once(socket.connect(echo), 'connect'),
      socket.remotePort === echo.port
    ),
    true,
  ],
  [
    'an IP address needs no lookup',
    (socket, { echo }) => life(socket.connect(echo.port, echo.host).resume().end()),
    ['connect', 'ready', 'finish', 'end', 'close'],
  ],
  [
    'a name has a lookup before the connect',
    async (socket, { echo }) => [
      ...new Set(await life(socket.connect(echo.port, 'localhost').resume().end())),
    ],
    ['lookup', 'connect', 'ready', 'finish', 'end', 'close'],
  ],
  [
    'lookup has no error, and names the host',
    async (socket, { echo }) => {
      const [error, , , host] = await once(socket.connect(echo.port), 'lookup');
      return [error, host, socket.connecting];
    },
    [null, 'localhost', true],
  ],
  [
    'a unix socket has no lookup and no addresses',
    async (socket, { path }) => {
      const lookups = record(socket, 'lookup');
      await once(socket.connect(path), 'connect');
      return [lookups, socket.address(), socket.remoteAddress, socket.remotePort, socket.remoteFamily];
    },
    [[], {}, undefined, undefined, undefined],
  ],
  [
    'writes wait for the connect, and count already',
    async (socket, { echo }) => {
      socket.connect(echo).write('a');
      socket.end('bc');
      return [socket.bufferSize, socket.bytesWritten, await readText(socket)];
    },
    [3, 3, 'abc'],
  ],
  [
    'a refusal emits error, then close',
    (socket, { closed }) => life(socket.connect(closed)),
    ['error', 'close'],
  ],
  [
    'a refusal sets hadError, and leaves it closed',
    async (socket, { closed }) => [await next(socket.connect(closed), 'close'), stateOf(socket)],
    [true, [false, true, 'closed', true]],
  ],
  [
    'a refusal names the call and the target',
    async (socket, { closed }) => {
      const error = await next(socket.connect(closed), 'error');
      return [...fieldsOf(error), error.address, error.port === closed.port];
    },
    ['ECONNREFUSED', 'connect', 'ECONNREFUSED', '127.0.0.1', true],
  ],
  [
    'a missing unix socket is the address, with no port',
    async (socket, { path }) => {
      const error = await next(socket.connect(`${path}.none`), 'error');
      return [error.syscall, error.address === `${path}.none`, 'port' in error];
    },
    ['connect', true, false],
  ],
  [
    'a refusal fails the write that waits',
    async (socket, { closed }) => (await written(socket.connect(closed), 'a')) instanceof Error,
    true,
  ],
  ['destroy() ends a connect', (socket, { echo }) => life(socket.connect(echo).destroy()), ['close']],
  [
    'resetAndDestroy waits for the connect',
    (socket, { echo }) => life(socket.connect(echo).resetAndDestroy(), ['connect', 'error', 'close']),
    ['connect', 'close'],
  ],
  [
    'resetAndDestroy before any connect is an error',
    async (socket) => (await next(socket.resetAndDestroy(), 'error')).code,
    'ERR_SOCKET_CLOSED',
  ],
  [
    'a timeout that was set before the connect holds',
    async (socket, { echo }) => (await next(socket.setTimeout(1).connect(echo), 'timeout'), socket.destroyed),
    false,
  ],
];
