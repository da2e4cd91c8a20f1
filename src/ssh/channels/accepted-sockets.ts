import type { Endpoint } from '../../core/address.js';
import { runCallback } from '../../core/callback.js';
import { checkFunction } from '../../core/check.js';
import { currentContext } from '../../core/context.js';
import type { DrainLimit } from '../../core/dialer.js';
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

  /** Lets them end, and cuts the rest. What those have sent still reaches their clients, since the tunnel stays. */
  async drain({ ms, patient }: DrainLimit): Promise<void> {
    let timer: NodeJS.Timeout | undefined;
    await Promise.race([
      allEnded([...this.#channels].filter((channel) => channel.holdsDrain)),
      new Promise((resolve) => (timer = setTimeout(resolve, ms))),
    ]);
    clearTimeout(timer);
    for (const channel of [...this.#channels]) {
      const message = `${channel.via}: the listener was closed`;
      channel.evict(new TunnelError('closed', message, { phase: 'stream', host: channel.via }), patient);
    }
    await allEnded([...this.#channels]);
  }
}

function allEnded(channels: Channel[]): Promise<unknown> {
  return Promise.all(channels.map((channel) => new Promise((resolve) => channel.onEnd(resolve))));
}
