import { type Candidate, hostError, type Phase, TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import type { Entry, HostSet } from '../hosts/host-set.js';
import { Supervisor } from '../hosts/supervisor.js';

/** The message has this many. `candidates` has all. */
const NAMED_HOSTS = 20;

function errorOf(entry: Entry): TunnelError | undefined {
  if (!(entry instanceof Supervisor) || entry.state !== 'ready') return entry.lastError;
  if (!entry.tunnel?.silent) return undefined;
  const message = 'its tunnel has gone silent, and a new one is not up';
  return hostError(entry.settings, 'lost', message, { phase: 'channel', cause: entry.lastError });
}

/** What its attempt waits for, and the phase of that if it is known. */
function progressOf({ decrypting, phasesMs }: Supervisor): { text: string; phase?: Phase } {
  if (decrypting) return { text: 'still decrypting its private key', phase: 'auth' };
  const phases = ['resolve', 'connect', 'version', 'handshake', 'auth'] as const;
  const done = phases.findLast((phase) => phasesMs[phase] !== undefined);
  const phase = done && phases[phases.indexOf(done) + 1];
  return { text: `still connecting${phase ? `, in the ${phase} phase` : ''}`, phase };
}

function describe(entry: Entry): string {
  const error = errorOf(entry);
  if (error) return error.message;
  if (!(entry instanceof Supervisor) || entry.state !== 'connecting') return `${entry.name}: ${entry.state}`;
  return `${entry.settings.label}: ${progressOf(entry).text}`;
}

/**
 * In place of `no-host`, for a call that only this host could carry. `earlier` is the host's last error when the call
 * began, which says nothing of an attempt that is under way.
 */
export function ownError(entry: Entry, earlier: TunnelError | undefined, ms: number): TunnelError {
  if (!(entry instanceof Supervisor)) return entry.lastError;
  const error = errorOf(entry);
  if (error && (error !== earlier || entry.state !== 'connecting')) return error;
  const { text, phase = 'wait' } = progressOf(entry);
  return hostError(entry.settings, 'timeout', `no tunnel within ${formatMs(ms)}: ${text}`, { phase });
}

function candidateOf(entry: Entry): Candidate {
  const error = errorOf(entry);
  return { host: entry.name, state: entry.state, ...(error && { error }) };
}

/** `headline` says what was wanted, such as "no tunnel for db:5432 within 30 s". */
export function noHost(headline: string, entries: readonly Entry[], hosts: HostSet): TunnelError {
  // When a thousand hosts are down, ten thousand dials may fail at once. They share one list.
  const candidates =
    entries === hosts.all ? (hosts.snapshot ??= entries.map(candidateOf)) : entries.map(candidateOf);
  const reasons = entries.slice(0, NAMED_HOSTS).map(describe);
  if (entries.length > NAMED_HOSTS) reasons.push(`and ${entries.length - NAMED_HOSTS} more`);
  return new TunnelError('no-host', `${headline}: ${reasons.join(' | ') || 'the pool has no hosts'}`, {
    phase: 'wait',
    candidates,
    host: entries.length === 1 ? entries[0]?.name : undefined,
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
