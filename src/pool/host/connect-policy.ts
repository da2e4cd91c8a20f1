// When a host may be given a new tunnel, and why. Everything here is pure. Times are those of `performance.now()`.
import type { TunnelError } from '../../core/errors.js';
import { AFTER_REFUSAL_MS, type BackoffPolicy, delayAfter } from '../../core/time/backoff.js';

/** Why a host is connected to. It cannot serve without the first three. A `carrier` lets a paused tunnel go on. */
export type AttemptReason = 'first' | 'replacement' | 'carrier' | 'reconnect' | 'minimum' | 'load';

/** `ufw limit` bans the sixth connection in 30 s. */
export const WINDOW_MS = 30_500;
/** In that time, load starts this many attempts, and leaves the fifth for a reconnect. */
const LOAD_ATTEMPTS = 4;
/** And a host that lets us in and answers nothing gets this many logins. */
const UNRESPONSIVE_LOGINS = 5;

/** A host that has turned a further tunnel away probably allows no more, and may count each try against us. */
const LONG_WAIT = { initialMs: 60_000, maxMs: 900_000, factor: 2, jitter: 0.2 };
/** Further tunnels that do not last come back by the host's backoff at first, and by `LONG_WAIT` from this count on. */
const LONG_FROM = 3;

export interface Limits {
  backoff: BackoffPolicy;
  /** `max` is the number in force for this host. */
  tunnels: { min: number; max: number };
}

/** Failures in a row. */
export interface Streak {
  count: number;
  /** The time of the latest, and its draw in [0, 1) for the jitter. */
  at: number;
  random: number;
}

/** Of the host to serve: attempts that failed, and tunnels that were lost or had to be replaced. */
export interface Failures extends Streak {
  /** Missing if the latest was a replacement or a carrier that logged in. */
  cause: TunnelError | undefined;
  /** Since the latest, a dial that has nowhere else to go has waited for the host. */
  awaited: boolean;
  /** Since the latest, a check has logged in with the host's settings. */
  mended: boolean;
}

/** Of further tunnels, while the host had one that worked. */
export interface ExtraFailures extends Streak {
  /** The latest had logged in, and was lost. */
  lost: boolean;
}

export interface TunnelFacts {
  needsReplacement: boolean;
  full: boolean;
  bulk: boolean;
  loginNeededPerson: boolean;
}

export interface Past {
  failures: Failures | undefined;
  extraFailures: ExtraFailures | undefined;
  /** When the attempts of the last `WINDOW_MS` began, and when they logged in. Oldest first. */
  startedAt: readonly number[];
  loggedInAt: readonly number[];
  /** A tunnel fell silent before it had answered any dial, and no other has answered one since. */
  unresponsive: boolean;
  /** How many carriers have logged in since the latest failure. */
  carriers: number;
}

export interface Snapshot {
  past: Past;
  /** Those that take its dials. */
  tunnels: readonly TunnelFacts[];
  /** For each tunnel that waits for a carrier, even one that takes no dials: the latest time at which that can begin. */
  paused: readonly number[];
  /** It wants no new tunnel. */
  draining: boolean;
  /** A call of `reconnect` waits for an attempt. */
  mustReconnect: boolean;
  /** Its settings have changed in a way that may mend its failures. */
  corrected: boolean;
  /** For a host that connects on demand: whether a call or a listener needs it. */
  demand: 'wanted' | 'unwanted' | undefined;
}

export interface Plan {
  reason: AttemptReason;
  at: number;
}

export function isEssential(reason: AttemptReason): boolean {
  return reason === 'first' || reason === 'replacement' || reason === 'carrier';
}

/**
 * Whether an attempt under way is cancelled for one that has become due. Whatever silenced the tunnels may hold it up too.
 * Any other is finished even if its need passes, since sshd penalises a connection that is dropped.
 */
export function yieldsTo(running: AttemptReason, due: AttemptReason): boolean {
  if (running === 'reconnect') return due === 'replacement';
  return !isEssential(running) && isEssential(due);
}

/** Whether the host turned our credentials down, which it may count against us. */
export function isRefusedLogin(cause: TunnelError): boolean {
  return cause.reason === 'auth' && !cause.retryable;
}

/** Why a host that has these tunnels needs another. */
export function needOf(
  tunnels: readonly TunnelFacts[],
  limits: Limits['tunnels'],
): AttemptReason | undefined {
  if (tunnels.length === 0) return 'first';
  const sound = tunnels.filter((tunnel) => !tunnel.needsReplacement);
  if (sound.length < limits.min) return sound.length === 0 ? 'replacement' : 'minimum';
  const mayGrow = sound.length < limits.max && !sound.some((tunnel) => tunnel.loginNeededPerson);
  return mayGrow && sound.every((tunnel) => tunnel.full || tunnel.bulk) ? 'load' : undefined;
}

/** The host's next attempt, if it needs one. Its time may have passed. */
export function planAttempt(host: Snapshot, limits: Limits): Plan | undefined {
  const need = host.draining ? undefined : needOf(host.tunnels, limits.tunnels);
  if (host.mustReconnect && !host.draining)
    return { reason: need && isEssential(need) ? need : 'reconnect', at: 0 };

  const { corrected } = host;
  const { failures, extraFailures, startedAt, loggedInAt, unresponsive } = host.past;
  if (host.paused.length > 0) {
    // Once one tunnel has resumed, the others follow at once.
    if (!failures || corrected || host.past.carriers > 0) return { reason: 'carrier', at: 0 };
    // Its sockets have nowhere else to go, and need it whether or not a call comes.
    const at = failures.at + retryDelay({ ...failures, awaited: true }, undefined, limits.backoff);
    const isOutage = failures.cause?.retryable === true;
    return { reason: 'carrier', at: isOutage ? Math.min(at, lastChanceOf(host.paused, host.past)) : at };
  }
  if (!need) return undefined;
  const unwanted = host.demand === 'unwanted';
  const notBefore = unresponsive ? freeAt(loggedInAt, UNRESPONSIVE_LOGINS) : 0;
  if (isEssential(need)) {
    if (unwanted && failures?.cause) return undefined;
    // The first tunnel that falls silent is replaced at once, however many logins there have been.
    if (!failures || corrected) return { reason: need, at: 0 };
    return {
      reason: need,
      at: Math.max(notBefore, failures.at + retryDelay(failures, host.demand, limits.backoff)),
    };
  }
  const at = Math.max(notBefore, extraFailures && !corrected ? extraDueAt(extraFailures, limits.backoff) : 0);
  if (need === 'minimum') return unwanted && extraFailures ? undefined : { reason: need, at };
  return {
    reason: need,
    at: Math.max(at, freeAt(startedAt, Math.max(LOAD_ATTEMPTS, limits.tunnels.max))),
  };
}

/** The next time at which a paused tunnel has its last chance, if no attempt has begun since. */
export function lastChanceOf(paused: Snapshot['paused'], { startedAt }: Past): number {
  return Math.min(...paused.filter((time) => time > (startedAt.at(-1) ?? 0)));
}

/** The streak after a further tunnel has failed: to log in or, with `livedMs`, to last. */
export function afterExtraFailure(
  before: ExtraFailures | undefined,
  { at, random, livedMs }: { at: number; random: number; livedMs?: number },
  backoff: BackoffPolicy,
): ExtraFailures {
  const isRecent = before && at < extraDueAt(before, backoff) + LONG_WAIT.maxMs;
  const count = isRecent ? before.count + 1 : 1;
  if (livedMs === undefined) return { count: Math.max(LONG_FROM, count), at, random, lost: false };
  return { count: livedMs < backoff.resetAfterMs ? count : 1, at, random, lost: true };
}

/** When the window has room for one more. */
function freeAt(times: readonly number[], allowed: number): number {
  return (times.at(-allowed) ?? -Infinity) + WINDOW_MS;
}

function retryDelay(
  { count, random, cause, awaited, mended }: Failures,
  demand: Snapshot['demand'],
  backoff: BackoffPolicy,
): number {
  if (mended) return 0;
  // On demand, a new call suggests that somebody has mended something, such as a pin.
  const refused = cause !== undefined && (demand ? isRefusedLogin(cause) : !cause.retryable);
  if (demand && refused) return AFTER_REFUSAL_MS;
  const scheduledMs = delayAfter(count, refused, backoff, random);
  // Sooner attempts mend neither a refusal nor a failed probe. The jitter keeps hosts out of step.
  const isCapped = awaited && !refused && cause?.reason !== 'unhealthy';
  const capMs = isCapped ? Math.round(backoff.awaitedMs * (1 - random / 10)) : Infinity;
  return Math.min(scheduledMs, capMs);
}

function extraDueAt({ count, at, random }: ExtraFailures, backoff: BackoffPolicy): number {
  if (count < LONG_FROM) return at + delayAfter(count, false, backoff, random);
  return at + delayAfter(1 + count - LONG_FROM, false, { ...backoff, ...LONG_WAIT }, random);
}
