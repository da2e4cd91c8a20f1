// The test host's connections to targets, each joined to a channel.
import { once } from 'node:events';
import { connect, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import type { ServerChannel } from 'ssh2';
import type { Endpoint } from '../core/address.js';
import { ignore } from '../core/callback.js';
import { reset } from './link.js';
import type { Targets } from './targets.js';

type Forward = (asked: Endpoint, accept: () => ServerChannel, reject: () => void) => void;

/** Whether the client has sent its last byte. ssh2's `end` event cannot tell: it also follows a lost connection. */
function isWhole(channel: ServerChannel): boolean {
  const { state } = channel.incoming as { state?: string };
  return state === 'eof' || state === 'closed';
}

/** `pipe` will do in one direction only, since ssh2 takes a channel's `end` for a close of both. */
function join(channel: ServerChannel, socket: Socket): void {
  let flushed: Promise<unknown> | undefined;
  const flush = (): Promise<unknown> =>
    (flushed ??= new Promise((resolve) => channel.writable && channel.write('', resolve)));
  socket.on('data', (chunk: Buffer) => {
    if (channel.writable && !channel.write(chunk)) socket.pause();
  });
  channel.on('drain', () => socket.resume());
  socket.on('end', () => void flush().then(() => channel.eof()));
  socket.on('close', () => {
    channel.unpipe(socket).resume();
    void flush().then(() => channel.close());
  });
  channel.on('close', () => socket.destroySoon()).pipe(socket);
}

export class Forwards {
  readonly #targets: Targets;
  readonly #sockets = new Set<Socket>();

  constructor(targets: Targets) {
    this.#targets = targets;
  }

  /** Forwards for one SSH connection. Call it before ssh2 gets the stream, whose close must be heard here first. */
  of(stream: Duplex): Forward {
    const channels = new Map<Socket, ServerChannel | undefined>();
    stream.on('close', () => {
      for (const [socket, channel] of channels) {
        // ssh2 has confirmed a close while it still holds bytes, so those of a whole stream must yet arrive.
        if (channel && isWhole(channel)) socket.resume();
        else reset(socket);
      }
    });

    const open = async (asked: Endpoint, accept: () => ServerChannel): Promise<void> => {
      for (const endpoint of await this.#targets(asked)) {
        if (stream.destroyed) return;
        const socket = connect({ ...endpoint, allowHalfOpen: true, noDelay: true }).on('error', ignore);
        this.#sockets.add(socket);
        channels.set(socket, undefined);
        socket.on('close', () => {
          this.#sockets.delete(socket);
          channels.delete(socket);
        });
        await new Promise((resolve) => socket.once('connect', resolve).once('close', resolve));
        if (socket.destroyed) continue;
        const channel = accept();
        channels.set(socket, channel);
        join(channel, socket);
        return;
      }
    };
    // ssh2 ignores a `reject` after an `accept`.
    return (asked, accept, reject) => void open(asked, accept).then(reject, reject);
  }

  async close(): Promise<void> {
    const closed = [...this.#sockets].map((socket) => once(socket, 'close').catch(ignore));
    this.#sockets.forEach(reset);
    await Promise.all(closed);
  }
}
