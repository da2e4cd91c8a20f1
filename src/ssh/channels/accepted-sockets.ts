import type { Endpoint } from '../../core/address.js';
import { runCallback } from '../../core/callback.js';
import { checkFunction } from '../../core/check.js';
import { currentContext } from '../../core/context.js';
import { TunnelError } from '../../core/errors.js';
import type { Channel } from './channel.js';
import { TunnelSocket } from '../../socket/tunnel-socket.js';

/** The sockets that one listener has handed to its owner. */
export class AcceptedSockets {
  readonly #onSocket: (socket: TunnelSocket) => unknown;
  /** That of the call to `listen`, as on a net.Server. */
  readonly #context = currentContext();
  readonly #channels = new Set<Channel>();

  constructor(onSocket: unknown) {
    this.#onSocket = checkFunction('onSocket', onSocket);
  }

  add(channel: Channel, from: Endpoint): void {
    this.#channels.add(channel);
    channel.onEnd(() => this.#channels.delete(channel));
    this.#context.runInAsyncScope(() => {
      const socket = TunnelSocket.open(channel, from);
      runCallback(
        'onSocket',
        () => this.#onSocket(socket),
        () => socket.destroy(),
      );
    });
  }

  /** Waits up to `drainMs` for them to end, and cuts the rest. */
  async drain(drainMs: number): Promise<void> {
    const held = [...this.#channels].filter((channel) => channel.holdsDrain);
    let timer: NodeJS.Timeout | undefined;
    await Promise.race([
      Promise.all(held.map((channel) => new Promise<void>((resolve) => channel.onEnd(() => resolve())))),
      new Promise((resolve) => (timer = setTimeout(resolve, drainMs))),
    ]);
    clearTimeout(timer);
    for (const channel of [...this.#channels]) {
      const message = `${channel.via}: the listener was closed`;
      channel.evict(new TunnelError('closed', message, { phase: 'stream', host: channel.via }));
    }
  }
}
