import { detached } from '../core/context.js';
import { afterRunTime, backgroundTimer, type Cancel } from '../core/time/clock.js';
import type { SendScheduler } from './flow/send-scheduler.js';
import type { Liveness } from './liveness.js';

/** The default of `hedgeMs`. */
export const HEDGE_MS = 250;
/** An open is slow once a live host has left it unanswered for this many times `hedgeMs`. */
export const SLOW_HEDGES = 4;

// A ping's reply may be queued behind a download. Bytes also arrive on a link that is dead in the other direction,
// so they excuse a missing reply only if they come fast enough to have filled a link.
/** 1 Mbit/s. Below this a fresh tunnel is tried, which costs little if the link was merely slow. */
const BUSY_BYTES_PER_MS = 128;
/** For how many times `hedgeMs` it takes less than that. */
const MAX_THIN_PERIODS = 4;
/** 16 kbit/s. Only below this may the tunnel be given up. */
const MOVING_BYTES_PER_MS = 2;

/** A tunnel that was quiet for longer than both of these is pinged before a kept socket is used again. */
const QUIET_MS = 1000;
const QUIET_ROUND_TRIPS = 50;

/** Behind this much of an upload, a ping may merely be waiting for a slow link. */
const QUEUED_BYTES = 32 * 1024;

/** Traffic has stopped once a whole step of this length has had none. */
const LULL_STEP_MS = 450;
/** Past this many steps, keepalive's pings serve for a socket that waits for its reply. */
const MAX_LULL_STEPS = 32;

interface Sockets {
  anyOpen(): boolean;
  /** Whether one has received nothing since its last write. */
  anyAwaitsReply(): boolean;
}

export interface SilenceOptions {
  hedgeMs: number;
  replacedMs: number;
  /** Takes the place of a shorter `replacedMs` while the ping is behind an upload. */
  timeoutMs: number;
  /** How long a write may go with bytes arriving, before a ping checks that the host has had it. */
  unconfirmedMs: number;
  /** Whether something other than a dead link may explain the silence. */
  isExcused(): boolean;
  /** Without this, it does not ping when traffic has stopped. */
  sockets?: Sockets;
  /** `silent` or `overdue` has changed. */
  changed(): void;
}

export interface Expectation {
  met(): void;
  /** Nobody waits for the answer any more. It still has its part in one test. */
  abandon(): void;
}

interface Expected {
  since: number;
  abandoned: boolean;
  slow: (() => void) | undefined;
}

/** From a ping until the host answers anything. */
interface Test {
  /** Received in the current period of `hedgeMs`. */
  bytes: number;
  thinPeriods: number;
  /** `replacedMs` has passed. */
  late: boolean;
  cancelPeriod?: Cancel;
  cancelOverdue?: Cancel;
  waiting: ((alive: boolean) => void)[];
}

/**
 * Tells a silent tunnel from a slow target. It pings when an open has no answer for `hedgeMs`, when no byte follows a write
 * for that long, and when traffic has stopped. If nothing comes for `hedgeMs` more, the tunnel is silent until the host answers.
 * It does nothing before `start`.
 */
export class SilenceDetector {
  silent = false;
  /** The ping has gone unanswered for `replacedMs`, with no excuse. */
  overdue = false;
  readonly #liveness: Liveness;
  readonly #uploads: SendScheduler;
  /** Oldest first. */
  readonly #expected = new Set<Expected>();
  #options: SilenceOptions | undefined;
  /** The first write since the last byte arrived, and the first since the last test began. */
  #unfollowedWriteAt: number | undefined;
  #unconfirmedWriteAt: number | undefined;
  #test: Test | undefined;
  #testEndedAt = -Infinity;
  #cancelWait: Cancel | undefined;
  /** How many whole steps will have had no traffic when the timer ends. */
  #lullSteps = 0;
  #cancelLull: Cancel | undefined;
  /** When the host was last heard before the present lull. Replies to the lull's own pings do not end it. */
  #heardBeforeLullAt: number | undefined;

  constructor(liveness: Liveness, uploads: SendScheduler) {
    this.#uploads = uploads;
    this.#liveness = liveness;
  }

  start(options: SilenceOptions): void {
    this.#options = options;
  }

  stop(): void {
    this.#options = undefined;
    this.#cancelWait?.();
    this.#cancelLull?.();
    this.#expected.clear();
    this.#endTest(false);
  }

  /** What kept the host from answering is over. It is trusted again, and has a new test. */
  restart(): void {
    this.#endTest(true);
    this.#set(false, false);
    if (this.#options) this.#startTest(this.#options);
  }

  /** The host owes an answer. `slow` is called if it answers pings, and not this. */
  expect(slow?: () => void): Expectation {
    const expected = { since: performance.now(), abandoned: false, slow };
    this.#expected.add(expected);
    this.#schedule();
    return {
      met: () => void this.#expected.delete(expected),
      abandon: () => void Object.assign(expected, { abandoned: true, slow: undefined }),
    };
  }

  wrote(): void {
    if (this.#unfollowedWriteAt !== undefined || this.#liveness.pingless) return;
    this.#unfollowedWriteAt = performance.now();
    this.#unconfirmedWriteAt ??= this.#unfollowedWriteAt;
    this.#schedule();
  }

  /** A socket has opened, or has sent or received bytes. */
  moved(): void {
    // The timer of a long wait would not see this traffic stop.
    if (this.#lullSteps > 2) {
      this.#cancelLull?.();
      this.#cancelLull = undefined;
    }
    this.#lullSteps = 0;
    this.#heardBeforeLullAt = undefined;
    if (this.#options?.sockets && !this.#liveness.pingless)
      this.#cancelLull ??= this.#awaitLull(this.#options);
  }

  heard(bytes: number): void {
    this.#unfollowedWriteAt = undefined;
    if (this.#test) this.#test.bytes += bytes;
    const writtenAt = this.#unconfirmedWriteAt ?? Infinity;
    if (this.#options && this.#liveness.lastHeardAt - writtenAt > this.#options.unconfirmedMs) {
      this.#startTest(this.#options);
    }
    if (this.#uploads.unconfirmedBytes > 0) this.#schedule();
  }

  /** The host has reacted to something that we sent, so both directions work. */
  answered(): void {
    if (!this.#test) return;
    this.#endTest(true);
    this.#set(false, false);
    this.#schedule();
  }

  /** Whether the tunnel can be trusted with a request. One that has been quiet must answer a ping first. */
  confirm(): boolean | Promise<boolean> {
    const { lastHeardAt, baseRttMs, pingless } = this.#liveness;
    const quietMs = performance.now() - (this.#heardBeforeLullAt ?? lastHeardAt);
    const quiet = quietMs > Math.max(QUIET_MS, QUIET_ROUND_TRIPS * baseRttMs);
    return !this.#options || this.silent || !quiet || pingless ? !this.silent : this.test();
  }

  /** Pings now, and gives whether the tunnel is alive. */
  test(): Promise<boolean> {
    if (!this.#options) return Promise.resolve(false);
    const { waiting } = this.#startTest(this.#options);
    return new Promise((resolve) => waiting.push(resolve));
  }

  /** While a socket waits for its reply, keepalive's ping starts a test too. */
  keepaliveSent(): void {
    if (!this.#test && this.#options?.sockets?.anyAwaitsReply()) this.#timeTest(this.#options);
  }

  /** Pings now. Unless a test is under way, this ping starts one. */
  ping(replied: (rttMs: number) => void): void {
    if (this.#options && !this.#test) this.#startTest(this.#options, replied);
    else this.#liveness.ping(replied);
  }

  #hedgeMs({ hedgeMs }: SilenceOptions): number {
    return Math.max(hedgeMs, 3 * this.#liveness.baseRttMs);
  }

  /** One timer serves all opens and writes, since none that comes later is due sooner. */
  #schedule(): void {
    const options = this.#options;
    if (!options || this.#test || this.#cancelWait) return;
    const [oldest] = this.#expected;
    const since = Math.min(
      Math.max(oldest?.since ?? Infinity, this.#testEndedAt),
      this.#unfollowedWriteAt ?? Infinity,
      // An upload that is held up writes nothing more.
      this.#uploads.unconfirmedBytes > 0 && !this.#liveness.pingless ? this.#liveness.lastHeardAt : Infinity,
    );
    if (since === Infinity) return;
    const leftMs = since + this.#hedgeMs(options) - performance.now();
    if (leftMs <= 0) {
      this.#startTest(options);
      return;
    }
    this.#cancelWait = backgroundTimer(leftMs, () => {
      this.#cancelWait = undefined;
      this.#schedule();
    });
  }

  /** Pings once when traffic has stopped. While a socket waits for its reply, it pings whenever that wait has doubled. */
  #awaitLull(options: SilenceOptions): Cancel {
    return backgroundTimer(LULL_STEP_MS * Math.max(1, this.#lullSteps / 2), () => {
      this.#cancelLull = undefined;
      const steps = this.#lullSteps;
      this.#lullSteps = 2 * steps || 1;
      if (steps > 0) {
        if (!(steps === 1 ? options.sockets?.anyOpen() : options.sockets?.anyAwaitsReply())) return;
        this.#heardBeforeLullAt ??= this.#liveness.lastHeardAt;
        this.#startTest(options);
      }
      if (steps < MAX_LULL_STEPS) this.#cancelLull = this.#awaitLull(options);
    });
  }

  #startTest(options: SilenceOptions, replied?: (rttMs: number) => void): Test {
    if (this.#test) return this.#test;
    // Only the reply to this ping shows that the host has had those opens, and for that long.
    const slowSince = performance.now() - SLOW_HEDGES * this.#hedgeMs(options);
    const test = this.#timeTest(options);
    detached(() =>
      this.#liveness.ping((rttMs) => {
        if (this.#liveness.pingless) this.answered();
        this.#reportSlow(slowSince);
        replied?.(rttMs);
      }),
    );
    return test;
  }

  /** Sets the timers of a test whose ping leaves now. */
  #timeTest(options: SilenceOptions): Test {
    const test: Test = (this.#test = { bytes: 0, thinPeriods: 0, late: false, waiting: [] });
    // No other answer will do, since it may be to something that was sent before the write.
    this.#unconfirmedWriteAt = undefined;
    for (const expected of this.#expected) if (expected.abandoned) this.#expected.delete(expected);
    const behindUpload = this.#uploads.unconfirmedBytes > QUEUED_BYTES;
    const replacedMs = Math.max(options.replacedMs, behindUpload ? options.timeoutMs : 0);
    detached(() => {
      this.#awaitPeriod(test, { ...options, replacedMs });
      this.#awaitOverdue(test, replacedMs);
    });
    return test;
  }

  #awaitPeriod(test: Test, options: SilenceOptions): void {
    const periodMs = this.#hedgeMs(options);
    test.cancelPeriod = afterRunTime(periodMs, () => {
      const { bytes } = test;
      const [busy, moving] = [bytes >= periodMs * BUSY_BYTES_PER_MS, bytes >= periodMs * MOVING_BYTES_PER_MS];
      test.bytes = 0;
      test.thinPeriods = busy ? 0 : test.thinPeriods + 1;
      const silent = bytes === 0 || test.thinPeriods >= MAX_THIN_PERIODS;
      this.#awaitPeriod(test, options);
      if (moving) this.#awaitOverdue(test, Math.max(options.replacedMs, 2 * periodMs));
      if (busy || silent) for (const resolve of test.waiting.splice(0)) resolve(busy);
      this.#set(silent, test.late);
    });
  }

  #awaitOverdue(test: Test, ms: number): void {
    test.cancelOverdue?.();
    test.late = false;
    test.cancelOverdue = afterRunTime(ms, () => this.#set(this.silent, (test.late = true)));
  }

  #endTest(alive: boolean): void {
    const test = this.#test;
    if (!test) return;
    this.#test = undefined;
    this.#testEndedAt = performance.now();
    test.cancelPeriod?.();
    test.cancelOverdue?.();
    for (const resolve of test.waiting) resolve(alive);
  }

  #reportSlow(slowSince: number): void {
    for (const expected of this.#expected) {
      if (expected.since > slowSince) return;
      const { slow } = expected;
      expected.slow = undefined;
      slow?.();
    }
  }

  #set(silent: boolean, late: boolean): void {
    const overdue = late && !this.#options?.isExcused();
    if (this.silent === silent && this.overdue === overdue) return;
    [this.silent, this.overdue] = [silent, overdue];
    this.#options?.changed();
  }
}
