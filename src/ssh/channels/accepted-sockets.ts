import type { Endpoint } from '../../core/address.js';
import { runCallback } from '../../core/callback.js';
import { checkFunction } from '../../core/check.js';
import { currentContext } from '../../core/context.js';
import type { DrainLimit } from '../../core/dialer.js';
import { TunnelError } from '../../core/errors.js';
import { waitAtMost } from '../../core/time/deadline.js';
import type { Channel } from './channel.js';
import { TunnelSocket } from '../../socket/tunnel-socket.js';

/** A listener refuses connections while sockets that have ended hold this much, and their owner has yet to read them. */
const MAX_ENDED_BYTES = 64 * 1024 * 1024;
const BYTES_PER_SOCKET = 4096;

/** The sockets that one listener has handed to its owner. */
export class AcceptedSockets {
  readonly #onSocket: (socket: TunnelSocket) => unknown;
  /** That of the call to `listen`, as on a net.Server. */
  readonly #context = currentContext();
  readonly #channels = new Set<Channel>();
  #endedBytes = 0;
  /** A socket that its owner drops unread never closes. */
  readonly #dropped = new FinalizationRegistry<number>((bytes) => (this.#endedBytes -= bytes));

  constructor(onSocket: unknown) {
    this.#onSocket = checkFunction('onSocket', onSocket);
  }

  /** If it has no room, it does not call `accept`. */
  add(accept: () => Channel, from: Endpoint): void {
    if (this.#endedBytes >= MAX_ENDED_BYTES) return;
    const channel = accept();
    this.#channels.add(channel);
    channel.onEnd(() => this.#channels.delete(channel));
    this.#context.runInAsyncScope(() => {
      const socket = TunnelSocket.open(channel, from);
      channel.onEnd(() => this.#countUntilClosed(socket, channel.unreadBytes));
      runCallback(
        'onSocket',
        () => this.#onSocket(socket),
        () => socket.destroy(),
      );
    });
  }

  /** Lets them end, and cuts the rest. What those have sent still reaches their clients, since the tunnel stays. */
  async drain({ ms, patient }: DrainLimit): Promise<void> {
    await waitAtMost(ms, allEnded([...this.#channels].filter((channel) => channel.holdsDrain)));
    for (const channel of [...this.#channels]) {
      const message = `${channel.via}: the listener was closed`;
      channel.evict(new TunnelError('closed', message, { phase: 'stream', host: channel.via }), patient);
    }
    await allEnded([...this.#channels]);
  }

  #countUntilClosed(socket: TunnelSocket, unreadBytes: number): void {
    if (socket.destroyed) return;
    const bytes = BYTES_PER_SOCKET + unreadBytes + socket.readableLength;
    this.#endedBytes += bytes;
    this.#dropped.register(socket, bytes, socket);
    socket.once('close', () => {
      if (this.#dropped.unregister(socket)) this.#endedBytes -= bytes;
    });
  }
}

function allEnded(channels: Channel[]): Promise<unknown> {
  return Promise.all(channels.map((channel) => new Promise((resolve) => channel.onEnd(resolve))));
}
