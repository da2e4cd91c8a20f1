// The phases that get a byte stream to the host: by DNS and TCP, or through a dialer.
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { MAX_TIMER_MS } from '../../core/check.js';
import { type Dialer, dialScoped } from '../../core/dialer.js';
import { codeOf, messageOf, TunnelError } from '../../core/errors.js';
import { resolveName } from './dns.js';
import type { Phases } from './phases.js';
import { connectTcp } from './tcp.js';

function unreachable(phases: Phases, cause: unknown): never {
  const cure = codeOf(cause) === 'ECONNREFUSED' ? '. Is sshd running, and on this port?' : '';
  throw phases.failure('unreachable', `${messageOf(cause)}${cure}`, cause);
}

export async function resolveHostname(phases: Phases): Promise<string[]> {
  const { hostname, lookup } = phases.settings;
  phases.enter('resolve');
  const addresses = await phases.wait(
    resolveName(hostname, lookup, phases.signal).catch((cause: unknown) => unreachable(phases, cause)),
    (time) => `could not resolve ${hostname}: no DNS answer within ${time}`,
  );
  phases.complete(addresses.join(', '));
  return addresses;
}

export async function reachByTcp(
  phases: Phases,
  addresses: readonly string[],
): Promise<{ socket: Socket; address: string }> {
  phases.enter('connect');
  const reached = await phases.wait(
    connectTcp(addresses, phases.settings.port, phases.signal).catch((cause: unknown) =>
      unreachable(phases, cause),
    ),
    (time) =>
      `no answer to the TCP connect within ${time}. Is the host down, or does a firewall drop the port?`,
  );
  phases.complete(`from port ${reached.socket.localPort ?? 'unknown'}`);
  return reached;
}

/** `way` is what messages call the dialer. */
export async function reachThrough(phases: Phases, dialer: Dialer, way: string): Promise<Duplex> {
  const { hostname: host, port } = phases.settings;
  // The deadline is ours, by the signal, and not the dialer's default.
  const options = { signal: phases.signal, timeoutMs: MAX_TIMER_MS };
  const dialed = dialScoped(dialer, { host, port }, options).catch((cause: unknown) => {
    const final = cause instanceof TunnelError && !cause.retryable;
    const message = `could not connect through ${way}: ${messageOf(cause)}`;
    throw phases.error(final ? cause.reason : 'unreachable', message, cause);
  });
  const stream = await phases.wait(dialed, (time) => `could not connect through ${way} within ${time}`);
  phases.carrier = stream as { diagnostics?: unknown };
  phases.complete(`through ${way}`);
  return stream;
}
