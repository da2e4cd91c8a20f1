import { type Candidate, hostError, LOGIN_PHASES, type Phase, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import type { HostSet } from '../host/host-set.js';
import type { Host } from '../host/host.js';

/** The message has this many. `candidates` has all. */
const NAMED_HOSTS = 20;

function errorOf(host: Host): TunnelError | undefined {
  if (host.state !== 'ready') return host.lastError;
  if (!host.tunnel?.silent) return undefined;
  const message = host.tunnel.paused
    ? 'its tunnel is paused until a new connection is up'
    : 'its tunnel has gone silent, and a new one is not up';
  return hostError(host, 'lost', message, { phase: 'channel', cause: host.lastError });
}

/** What its attempt waits for, and the phase of that if it is known. */
function progressOf({ attempt }: Host): { text: string; phase?: Phase } {
  if (attempt?.decrypting) return { text: 'still decrypting its private key', phase: 'auth' };
  const done = LOGIN_PHASES.findLast((phase) => attempt?.phasesMs[phase] !== undefined);
  const phase = done && LOGIN_PHASES[LOGIN_PHASES.indexOf(done) + 1];
  return { text: `still connecting${phase ? `, in the ${phase} phase` : ''}`, phase };
}

function describe(host: Host): string {
  const error = errorOf(host);
  if (error) return error.message;
  if (host.state !== 'connecting') return `${host.name}: ${host.state}`;
  return `${host.label}: ${progressOf(host).text}`;
}

/**
 * In place of `no-host`, for a call that only this host could carry. `earlier` is the host's last error when the call
 * began, which says nothing of an attempt that is under way.
 */
export function ownError(host: Host, earlier: TunnelError | undefined, ms: number): TunnelError {
  const error = errorOf(host);
  if (error && (error !== earlier || host.state !== 'connecting')) return error;
  const { text, phase = 'wait' } = progressOf(host);
  return hostError(host, 'timeout', `no tunnel within ${formatMs(ms)}: ${text}`, { phase });
}

function candidateOf(host: Host): Candidate {
  const error = errorOf(host);
  return { host: host.name, state: host.state, ...(error && { error }) };
}

/** `headline` says what was wanted, such as "no tunnel for db:5432 within 30 s". */
export function noHost(headline: string, listed: readonly Host[], hosts: HostSet): TunnelError {
  // When a thousand hosts are down, ten thousand dials may fail at once. They share one list.
  const candidates =
    listed === hosts.all ? (hosts.snapshot ??= listed.map(candidateOf)) : listed.map(candidateOf);
  const reasons = listed.slice(0, NAMED_HOSTS).map(describe);
  if (listed.length > NAMED_HOSTS) reasons.push(`and ${listed.length - NAMED_HOSTS} more`);
  return new TunnelError('no-host', `${headline}: ${reasons.join(' | ') || 'the pool has no hosts'}`, {
    phase: 'wait',
    candidates,
    host: listed.length === 1 ? listed[0]?.name : undefined,
    cause: candidates.find(({ error }) => error)?.error,
    retryable: candidates.length === 0 || candidates.some(({ error }) => error?.retryable ?? true),
  });
}

export function deadEnd(headline: string, why: string): TunnelError {
  return new TunnelError('no-host', `${headline}: ${why}`, {
    phase: 'wait',
    candidates: [],
    retryable: false,
  });
}
