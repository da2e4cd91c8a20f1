import { formatAddress } from '../../core/address.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import { TunnelError } from '../../core/errors.js';
import { clip } from '../../core/text.js';
import type { Channel } from './channel.js';
import type { ChannelRequest, Connection, RawChannel, Refusal } from '../connection.js';
import type { Liveness } from '../liveness.js';
import type { HostSettings } from '../settings.js';

// An open cannot be cancelled, and each one that was given up holds a descriptor in sshd until it is answered.
/** Past this many, a pool replaces the tunnel. */
const REPLACE_AFTER_ABANDONED = 256;
/** Past this many, the tunnel takes no more. */
const MAX_ABANDONED = 768;
const THRESHOLDS = [REPLACE_AFTER_ABANDONED, MAX_ABANDONED];

export type Opened = (result: Channel | TunnelError) => void;

export interface PendingOpensContext {
  connection: Connection;
  settings: HostSettings;
  liveness: Liveness;
  adopt(raw: RawChannel): Channel;
  /** Nobody waits for an open any more. */
  idle(): void;
}

interface Open {
  startedAt: number;
  /** Missing once it was given up. */
  opened: Opened | undefined;
}

export function describeRequest(request: ChannelRequest): string {
  return request === 'session' ? 'a session' : formatAddress(request);
}

/** A tunnel's unanswered channel opens, and what they tell of the tunnel. */
export class PendingOpens {
  /** An open and a ping went unanswered, and no byte has come since. */
  silent = false;
  readonly #context: PendingOpensContext;
  /** Oldest first. One that was given up stays until it has had its part in a test of silence. */
  readonly #watched = new Set<Open>();
  #awaited = 0;
  #abandoned = 0;
  #watch: { hedgeMs: number; changed: () => void } | undefined;
  #cancelTest: Cancel | undefined;

  constructor(context: PendingOpensContext) {
    this.#context = context;
  }

  get awaited(): number {
    return this.#awaited;
  }

  /** Whether a pool should look for a better tunnel. */
  get needsReplacement(): boolean {
    return this.silent || this.#abandoned >= REPLACE_AFTER_ABANDONED;
  }

  /** Whether a pool may give it another dial. */
  get usable(): boolean {
    return !this.silent && this.#abandoned < MAX_ABANDONED;
  }

  /** From now on, tests for silence whenever an open is slow. Calls back when its standing changes. */
  watch(hedgeMs: number, changed: () => void): void {
    this.#watch = { hedgeMs, changed };
  }

  /** Calls back later, and once, unless it is cancelled. It throws if too many opens were given up. */
  open(request: ChannelRequest, opened: Opened): Cancel {
    const { connection, settings } = this.#context;
    if (this.#abandoned >= MAX_ABANDONED) {
      const message = `${settings.label}: the host has not answered ${this.#abandoned} opens that were given up`;
      throw new TunnelError('overloaded', message, { phase: 'channel', host: settings.name });
    }
    const open: Open = { startedAt: performance.now(), opened };
    this.#watched.add(open);
    this.#awaited++;
    connection.open(request, (result) => this.#answer(open, request, result));
    if (!this.#cancelTest) this.#awaitSlowOpen();
    return () => {
      if (this.#abandon(open) && this.#awaited === 0) this.#context.idle();
    };
  }

  /** Fails all that are awaited, and ends the tests. */
  failAll(error: TunnelError): void {
    this.#watch = undefined;
    this.#cancelTest?.();
    for (const open of [...this.#watched]) this.#abandon(open)?.(error);
    this.#watched.clear();
  }

  #abandon(open: Open): Opened | undefined {
    const { opened } = open;
    if (!opened) return undefined;
    open.opened = undefined;
    this.#awaited--;
    if (THRESHOLDS.includes(++this.#abandoned)) this.#watch?.changed();
    return opened;
  }

  #answer(open: Open, request: ChannelRequest, result: RawChannel | Refusal): void {
    this.#watched.delete(open);
    const { opened } = open;
    if (!opened) {
      if (!('code' in result)) this.#context.adopt(result).close();
      if (THRESHOLDS.includes(this.#abandoned--)) this.#watch?.changed();
      return;
    }
    open.opened = undefined;
    const outcome = 'code' in result ? this.#explain(request, result) : this.#context.adopt(result);
    this.#awaited--;
    opened(outcome);
    if (this.#awaited === 0) this.#context.idle();
  }

  #awaitSlowOpen(): void {
    this.#cancelTest = undefined;
    const [oldest] = this.#watched;
    if (!this.#watch || !oldest) return;
    const { liveness } = this.#context;
    const hedgeMs = Math.max(this.#watch.hedgeMs, 3 * liveness.baseRttMs);
    const leftMs = oldest.startedAt + hedgeMs - performance.now();
    const again = (): void => this.#awaitSlowOpen();
    if (leftMs > 0) {
      this.#cancelTest = afterWallTime(Math.ceil(leftMs), again);
      return;
    }
    for (const open of this.#watched) if (!open.opened) this.#watched.delete(open);
    this.#cancelTest = liveness.challenge(
      hedgeMs,
      () => this.#setSilent(true),
      () => {
        this.#cancelTest = afterWallTime(hedgeMs, again);
        this.#setSilent(false);
      },
    );
  }

  #setSilent(silent: boolean): void {
    if (this.silent === silent) return;
    this.silent = silent;
    this.#watch?.changed();
  }

  #explain(request: ChannelRequest, { code, description }: Refusal): TunnelError {
    const { label, name } = this.#context.settings;
    const [target, said] = [describeRequest(request), description ? ` (${clip(description)})` : ''];
    const details = { phase: 'channel', host: name } as const;
    if (request === 'session') {
      return new TunnelError(
        'target-prohibited',
        `${label}: it refused a session${said}. See MaxSessions`,
        details,
      );
    }
    // 1 is "administratively prohibited", and 3 a kind of channel that the host does not know.
    if (code === 1 || code === 3) {
      const message = `${label}: it forbids a channel to ${target}${said}. See AllowTcpForwarding and PermitOpen`;
      return new TunnelError('target-prohibited', message, details);
    }
    const doubt = 'path' in request ? '. sshd says the same if AllowStreamLocalForwarding forbids it' : '';
    return new TunnelError(
      'target-unreachable',
      `${label}: it could not connect to ${target}${said}${doubt}`,
      details,
    );
  }
}
