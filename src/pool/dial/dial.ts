import { type Endpoint, formatAddress } from '../../core/address.js';
import { type DialOptions } from '../../core/dialer.js';
import { asError, TunnelError } from '../../core/errors.js';
import { traceDial } from '../../core/tracing.js';
import { connectError } from '../../socket/socket-errors.js';
import { TunnelSocket } from '../../socket/tunnel-socket.js';
import type { Channel } from '../../ssh/channels/channel.js';
import type { Events } from '../events.js';

/** Makes a socket of the channel that `open` finds, and reports the outcome in a `dial` event. */
export function dialWith(
  events: Events,
  { target, allowHalfOpen, signal }: DialOptions & { target: Endpoint },
  open: (use: (channel: Channel) => TunnelSocket) => Promise<TunnelSocket>,
): Promise<TunnelSocket> {
  const startedAt = performance.now();
  const report = (host: string | undefined, error?: Error): void => {
    if (!error && !events.hasListener('dial')) return;
    const ms = performance.now() - startedAt;
    const details = { ...(host !== undefined && { host }), ...(error && { error }) };
    events.emit('dial', { target: formatAddress(target), ms, ...details });
  };
  return traceDial(target, async () => {
    try {
      return await open((channel) => {
        report(channel.via);
        return TunnelSocket.open(channel, target, allowHalfOpen);
      });
    } catch (thrown) {
      const error = connectError(thrown, target, signal);
      report(error instanceof TunnelError ? error.host : undefined, asError(error));
      throw error;
    }
  });
}
