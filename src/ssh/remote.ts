// The calls of a Remote, over anything that can open channels: one tunnel, or a pool.
import { parseAddress, parseListenAddress } from '../core/address.js';
import { boundedWait, type CallerLimits } from '../core/time/deadline.js';
import { checkDialOptions, drainMsOf, type Listener } from '../core/dialer.js';
import { TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { AcceptedSockets } from './channels/accepted-sockets.js';
import type { Channel } from './channels/channel.js';
import type { ChannelRequest } from './connection.js';
import { checkCommand, runCommand } from './channels/command.js';
import { describeRequest } from './channels/pending-opens.js';
import type { HostSettings } from './settings.js';
import { TunnelSocket } from '../socket/tunnel-socket.js';
import type { SshTunnel } from './tunnel.js';
import type { ExecResult, Remote } from './types.js';

/** `use` gets the channel in the instant in which it opens, before its first byte. */
export type OpenChannel = <T>(
  request: ChannelRequest,
  limits: CallerLimits,
  use: (channel: Channel) => T,
) => Promise<T>;

export function unansweredOpen(settings: HostSettings, request: ChannelRequest, ms: number): TunnelError {
  const message =
    `${settings.label}: no answer within ${formatMs(ms)} to the channel open for ${describeRequest(request)}. ` +
    'Is the target down, or does a firewall drop its port?';
  return new TunnelError('timeout', message, { phase: 'channel', host: settings.name });
}

export async function dialOver(open: OpenChannel, to: unknown, options: unknown): Promise<TunnelSocket> {
  const target = parseAddress('the target', to);
  const checked = checkDialOptions(options);
  return open(target, checked, (channel) => TunnelSocket.open(channel, target, checked.allowHalfOpen));
}

export async function execOver(open: OpenChannel, line: unknown, options: unknown): Promise<ExecResult> {
  const command = checkCommand(line, options);
  const startedAt = performance.now();
  return open('session', command, (channel) => runCommand(channel, command, performance.now() - startedAt));
}

function channelsOf(tunnel: SshTunnel): OpenChannel {
  return (request, { signal, timeoutMs }, use) =>
    boundedWait({
      signal,
      timeoutMs,
      defaultMs: tunnel.settings.deadlines.dialMs,
      late: (ms) => unansweredOpen(tunnel.settings, request, ms),
      start: (resolve, reject) =>
        tunnel.open(request, (result) =>
          result instanceof TunnelError ? reject(result) : resolve(use(result)),
        ),
    });
}

async function listenOn(tunnel: SshTunnel, at: unknown, onSocket: unknown): Promise<Listener> {
  const address = parseListenAddress('the address', at);
  const sockets = new AcceptedSockets(onSocket);
  const forward = await tunnel.forwards.request(address, (accept, from) => sockets.add(accept(), from));
  return {
    address: forward.address,
    async close(options) {
      const drainMs = drainMsOf(options);
      await Promise.all([forward.cancel(), sockets.drain(drainMs)]);
    },
  };
}

export function remoteOf(tunnel: SshTunnel): Remote {
  const open = channelsOf(tunnel);
  return {
    dial: (to, options) => dialOver(open, to, options),
    exec: (command, options) => execOver(open, command, options),
    listen: (at, onSocket) => listenOn(tunnel, at, onSocket),
  };
}
