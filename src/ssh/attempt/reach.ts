// The phases that get a byte stream to the host: by DNS and TCP, or through a dialer.
import { isPromise } from 'node:util/types';
import { isIP, type LookupFunction, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { ignore, runCallback } from '../../core/callback.js';
import { MAX_TIMER_MS } from '../../core/check.js';
import { type Dialer, dialScoped } from '../../core/dialer.js';
import { codeOf, messageOf, quoteThrown, TunnelError } from '../../core/errors.js';
import { canonicalAddress } from '../../core/ip-address.js';
import { printableLines } from '../../core/text.js';
import { type AllowAddress, HOSTNAME } from '../settings.js';
import { NO_SUCH_NAME, resolveName, SERVER_FAILED } from './dns.js';
import { queryName } from './dns-query.js';
import { type CommandStream, type Phases, RUNS_COMMAND } from './phases.js';
import { connectTcp } from './tcp.js';

/** With `keepalive: false`, the kernel probes a link that has been idle for this long, or a dead one would never end. */
const TCP_KEEPALIVE_MS = 300_000;

function unreachable(phases: Phases, cause: unknown, text = messageOf(cause)): never {
  const { bindAddress } = phases.settings;
  let cure = '';
  if (codeOf(cause) === 'ECONNREFUSED') cure = '. Is sshd running, and on this port?';
  if (codeOf(cause) === 'EADDRNOTAVAIL' && bindAddress)
    cure = `. BindAddress is ${bindAddress}: does this machine have that address?`;
  throw phases.failure('unreachable', `${text}${cure}`, cause);
}

/** It names no address, since that may be the service's own. Nor does it tell a stranger whether the name exists. */
function noAllowedAddress(phases: Phases, cause: unknown, why = ''): TunnelError {
  const { isStrangers } = phases.settings;
  const unknown = isStrangers ? 'was not found, or ' : '';
  const rule = isStrangers ? '. By default, only public addresses are (see allowAddress)' : '';
  return phases.error('config', `host ${unknown}has no address that is allowed${why || rule}`, {
    cause,
    option: 'host',
  });
}

/** Drops those that `allowAddress` does not pass. */
function allowedOf(phases: Phases, addresses: string[]): string[] {
  const { addressRules } = phases.settings;
  let cause: unknown;
  const passes = (address: string, allow: AllowAddress): boolean => {
    try {
      const verdict = allow(canonicalAddress(address));
      if (!isPromise(verdict)) return verdict === true;
      verdict.catch(ignore);
      cause ??= new TypeError('allowAddress returned a promise. It must return true or false');
    } catch (thrown) {
      cause ??= thrown;
    }
    return false;
  };
  const allowed = addresses.filter((address) => addressRules.every((allow) => passes(address, allow)));
  if (allowed.length > 0) return allowed;
  const failure =
    cause === undefined ? '' : `, as allowAddress failed: ${quoteThrown(cause, phases.settings.untrusted)}`;
  throw noAllowedAddress(phases, cause, failure);
}

/**
 * A name with no dot can only be a private one. A name server that knows such names, as Docker's does, may fail for those
 * that it lacks, which would tell a stranger the two apart.
 */
function isUnknownName(name: string, failure: unknown): boolean {
  const code = codeOf(failure) ?? '';
  return NO_SUCH_NAME.includes(code) || (SERVER_FAILED.includes(code) && !/\../.test(name));
}

function addressesOf(phases: Phases, name: string, lookup?: LookupFunction): Promise<string[]> {
  const { untrusted, isStrangers, family } = phases.settings;
  const { signal } = phases;
  const found =
    isStrangers && !lookup ? queryName(name, family, signal) : resolveName(name, family, lookup, signal);
  return phases.wait(
    found.catch((cause: unknown) => {
      if (isStrangers && isUnknownName(name, cause)) throw noAllowedAddress(phases, cause);
      return unreachable(phases, cause, lookup && quoteThrown(cause, untrusted));
    }),
    (time) => `could not resolve ${name}: no DNS answer within ${time}`,
  );
}

/**
 * Gives the IP addresses that may be connected to, and those of BindAddress to connect from. Nothing resolves a name
 * again.
 */
export async function resolveHostname(phases: Phases): Promise<{ addresses: string[]; sources: string[] }> {
  const { hostname, lookup, bindAddress } = phases.settings;
  phases.enter('resolve');
  const [addresses, sources] = await Promise.all([
    addressesOf(phases, hostname, lookup),
    bindAddress === undefined ? [] : addressesOf(phases, bindAddress),
  ]);
  phases.complete(addresses.join(', '));
  const allowed = allowedOf(phases, addresses);
  if (bindAddress === undefined) return { addresses: allowed, sources };
  const families = sources.map(isIP);
  const reachable = allowed.filter((address) => families.includes(isIP(address)));
  if (reachable.length > 0) return { addresses: reachable, sources };
  const message = `BindAddress ${bindAddress}: ${hostname} has no IPv${families[0]} address`;
  throw phases.error('unreachable', message, {
    cause: Object.assign(new Error(message), { code: 'EAFNOSUPPORT' }),
  });
}

export async function reachByTcp(
  phases: Phases,
  addresses: readonly string[],
  sources: readonly string[],
): Promise<{ socket: Socket; address: string }> {
  phases.enter('connect');
  const reached = await phases.wait(
    connectTcp(addresses, phases.settings.port, sources, phases.signal).catch((cause: unknown) =>
      unreachable(phases, cause),
    ),
    (time) =>
      `no answer to the TCP connect within ${time}. Is the host down, or does a firewall drop the port?`,
  );
  if (!phases.settings.pings) reached.socket.setKeepAlive(true, TCP_KEEPALIVE_MS);
  phases.complete(`from port ${reached.socket.localPort ?? 'unknown'}`);
  return reached;
}

/** `dialer` is the host's last jump host, or else its `via`. */
export async function reachThrough(phases: Phases, dialer: Dialer, host: string): Promise<Duplex> {
  const { name, hostname, port, jump, untrusted, onBanner } = phases.settings;
  const way = jump ? `jump host ${jump.name}` : 'via';
  // The deadline is ours, by the signal, and not the dialer's default.
  const options = { signal: phases.signal, timeoutMs: MAX_TIMER_MS, [HOSTNAME]: hostname };
  const dialed = dialScoped(dialer, { host, port }, options).catch((cause: unknown) => {
    const final = cause instanceof TunnelError && !cause.retryable;
    const message = `could not connect through ${way}: ${quoteThrown(cause, untrusted && !jump)}`;
    if (!final) throw phases.error('unreachable', message, { cause });
    const { reason, hostKey } = cause;
    throw phases.error(reason, message, { cause, hostKey, option: reason === 'config' ? 'via' : undefined });
  });
  const stream = await phases.wait(dialed, (time) => `could not connect through ${way} within ${time}`);
  if (!untrusted) phases.carrier = stream as Partial<CommandStream>;
  if (phases.carrier && onBanner && RUNS_COMMAND in dialer) {
    phases.carrier.onText = (text) =>
      runCallback('onBanner', () => onBanner(printableLines(text), { host: name, fromCommand: true }));
  }
  phases.complete(`through ${way}`);
  return stream;
}
