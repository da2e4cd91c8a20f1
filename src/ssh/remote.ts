// The calls of a Remote, on one tunnel.
import { parseListenAddress } from '../core/address.js';
import { currentContext } from '../core/context.js';
import { boundedWait, type CallerLimits } from '../core/time/deadline.js';
import { boundListener, type BoundListener, checkDial, drainOf } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { traceDial } from '../core/tracing.js';
import { connectError } from '../socket/socket-errors.js';
import { AcceptedSockets } from './channels/accepted-sockets.js';
import type { Channel } from './channels/channel.js';
import type { ChannelRequest } from './connection.js';
import { commandCalls } from './commands/calls.js';
import { unansweredOpen } from './channels/pending-opens.js';
import { TunnelSocket } from '../socket/tunnel-socket.js';
import type { SshTunnel } from './tunnel.js';
import type { Remote } from './types.js';

/** `use` gets the channel in the instant in which it opens, before its first byte, and in the caller's context. */
function open<T>(
  tunnel: SshTunnel,
  request: ChannelRequest,
  { signal, timeoutMs }: CallerLimits,
  use: (channel: Channel) => T,
): Promise<T> {
  const caller = currentContext();
  return boundedWait({
    signal,
    timeoutMs,
    defaultMs: tunnel.settings.deadlines.dialMs,
    late: (ms) => tunnel.explainWait(request) ?? unansweredOpen(tunnel.settings, request, ms),
    start: (resolve, reject) =>
      tunnel.open(request, (result) =>
        result instanceof TunnelError ? reject(result) : resolve(caller.runInAsyncScope(() => use(result))),
      ),
  });
}

async function dialOn(tunnel: SshTunnel, to: unknown, options: unknown): Promise<TunnelSocket> {
  const dial = checkDial(to, options);
  return await traceDial(dial.target, async () => {
    try {
      return await open(tunnel, dial.target, dial, (channel) =>
        TunnelSocket.open(channel, dial.target, dial.allowHalfOpen),
      );
    } catch (error) {
      throw connectError(error, dial.target, dial.signal);
    }
  });
}

async function listenOn(tunnel: SshTunnel, at: unknown, onSocket: unknown): Promise<BoundListener> {
  const address = parseListenAddress('the address', at);
  const sockets = new AcceptedSockets(onSocket);
  const forward = await tunnel.forwards.request(typeof at === 'number' ? at : address, (accept, from) =>
    sockets.add(accept, from),
  );
  return boundListener({
    address: forward.address,
    async close(options) {
      const limit = drainOf(options);
      await Promise.all([forward.cancel(), sockets.drain(limit)]);
    },
  });
}

export function remoteOf(tunnel: SshTunnel): Remote {
  return {
    dial: (to, options) => dialOn(tunnel, to, options),
    ...commandCalls((limits, use) => open(tunnel, 'session', limits, use)),
    listen: (at, onSocket) => listenOn(tunnel, at, onSocket),
  };
}
