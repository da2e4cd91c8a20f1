import type { TunnelError } from '../../core/errors.js';
import type { BackoffPolicy } from '../../core/time/backoff.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import {
  afterExtraFailure,
  type ExtraFailures,
  type Failures,
  type Past,
  WINDOW_MS,
} from './connect-policy.js';

function withNow(times: readonly number[]): number[] {
  const now = performance.now();
  return [...times.filter((time) => now - time < WINDOW_MS), now];
}

/** It has fallen silent before it had answered any dial. */
function isMute(tunnel: SshTunnel): boolean {
  return tunnel.silent && tunnel.needsReplacement && !tunnel.openRecord.hasAnswered;
}

/** What has come of a host's attempts and tunnels, for the policy to go by. It decides nothing. */
export class History implements Past {
  failures: Failures | undefined;
  extraFailures: ExtraFailures | undefined;
  startedAt: number[] = [];
  loggedInAt: number[] = [];
  unresponsive = false;
  carriers = 0;
  readonly #backoff: BackoffPolicy;
  /** Since when the host has had a tunnel that answers, without a break. */
  #upSince: number | undefined;

  constructor(backoff: BackoffPolicy) {
    this.#backoff = backoff;
  }

  get failuresInARow(): number {
    return this.#hasLasted ? 0 : (this.failures?.count ?? 0);
  }

  started(): void {
    this.startedAt = withNow(this.startedAt);
  }

  loggedIn(): void {
    this.loggedInAt = withNow(this.loggedInAt);
  }

  failed(cause: TunnelError | undefined, awaited: boolean): void {
    const at = performance.now();
    this.carriers = 0;
    // One tunnel of several may fail again and again while the host stays up.
    const isOver = this.#hasLasted && at - (this.failures?.at ?? 0) >= this.#backoff.resetAfterMs;
    const count = isOver ? 1 : (this.failures?.count ?? 0) + 1;
    this.failures = { count, at, random: Math.random(), cause, awaited, mended: false };
  }

  /** A further tunnel has failed: to log in or, with `livedMs`, to last. */
  extraFailed(livedMs?: number): void {
    const before = this.extraFailures;
    // Tunnels that are lost together, with no attempt in between, count once.
    if (livedMs !== undefined && before?.lost && before.at >= (this.startedAt.at(-1) ?? 0)) return;
    const failure = { at: performance.now(), random: Math.random(), livedMs };
    this.extraFailures = afterExtraFailure(before, failure, this.#backoff);
  }

  /** A refusal before an outage says nothing of the host's limits now. A loss may be what caused the outage. */
  outageEnded(): void {
    if (!this.extraFailures?.lost) this.extraFailures = undefined;
  }

  /** Call it when the tunnels that take dials have changed. A login counts as a success only once its tunnel has answered. */
  record(tunnels: SshTunnel[]): void {
    const sound = tunnels.filter(
      (tunnel) => tunnel.hasAnswered && !tunnel.paused && !tunnel.needsReplacement,
    );
    if (this.#hasLasted || sound.some(({ openRecord }) => openRecord.hasAnswered)) this.unresponsive = false;
    else this.unresponsive ||= tunnels.some(isMute);
    if (this.#hasLasted && sound.length === 0) this.failures = undefined;
    this.#upSince = sound.length > 0 ? (this.#upSince ?? performance.now()) : undefined;
  }

  /** Whether the host is known to let us in and answer nothing. One slow name lookup silences two tunnels that have answered. */
  answersNothing(tunnels: SshTunnel[]): boolean {
    if (tunnels.length === 0 || !tunnels.every(isMute) || !this.failures || this.failures.cause) return false;
    return this.failures.count > 1 || !tunnels.some((tunnel) => tunnel.hasAnswered);
  }

  /** Whether it has been up for long enough that its failures no longer count. */
  get #hasLasted(): boolean {
    return performance.now() - (this.#upSince ?? Infinity) >= this.#backoff.resetAfterMs;
  }
}
