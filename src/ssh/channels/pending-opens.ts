import { type Endpoint, formatAddress } from '../../core/address.js';
import { hostError, type NamedHost, type Reason, type TunnelError } from '../../core/errors.js';
import { clip, formatMs } from '../../core/text.js';
import type { Cancel } from '../../core/time/clock.js';
import type { ChannelRequest, Connection, RawChannel, Refusal } from '../connection.js';
import type { WindowBudget, WindowLease } from '../flow/window-budget.js';
import { REFUSED } from '../messages.js';
import type { HostSettings } from '../settings.js';
import type { SilenceDetector } from '../silence.js';
import type { Channel } from './channel.js';
import type { NameLookups } from './name-lookups.js';

// An open cannot be cancelled, and each one that was given up holds a descriptor in sshd until it is answered.
/** Past this many, a pool replaces the tunnel. */
const REPLACE_AFTER_ABANDONED = 256;
/** Past this many, the tunnel takes no more. */
const MAX_ABANDONED = 768;
const THRESHOLDS = [REPLACE_AFTER_ABANDONED, MAX_ABANDONED];

/**
 * With fewer channels than this, a refusal is not taken for a want of descriptors. A unix socket that is missing, which
 * is common, gets the same words, so it takes nearly the lowest limit that a system has by default.
 */
const MIN_CHANNELS_WHEN_FULL = { tcp: 8, unix: 200 };
/** For how long a tunnel counts as full after such a refusal. */
const FULL_MS = 10_000;
/** sshd's words for a failure that comes before any packet is sent, such as having no descriptor left. */
const FAILED_AT_ONCE = 'open failed';

export type Opened = (result: Channel | TunnelError) => void;

export interface PendingOpensContext {
  connection: Connection;
  settings: HostSettings;
  silence: SilenceDetector;
  windows: WindowBudget;
  lookups: NameLookups;
  /** The host has answered an open. */
  answered(isFirst: boolean): void;
  adopt(raw: RawChannel, lease: WindowLease, request: ChannelRequest): Channel;
  channelCount(): number;
  /** Nobody waits for an open any more. */
  idle(): void;
  /** `manyAbandoned` or `overloaded` has changed. */
  changed(): void;
  /** It is `full`, as a refusal has just shown. */
  filled(): void;
}

interface Open {
  /** Missing once it was answered or given up. */
  opened: Opened | undefined;
  lease: WindowLease;
  /** How many opens were unanswered when it was sent. The host may have given each a descriptor before it answers any. */
  behind: number;
}

/** They forbid a forward with the same answer as sshd's own configuration does. */
export const KEY_OPTIONS = "the key's options in authorized_keys (such as restrict)";

export function describeRequest(request: ChannelRequest): string {
  return request === 'session' ? 'a session' : formatAddress(request);
}

export function unansweredOpen(host: NamedHost, request: ChannelRequest, ms: number): TunnelError {
  const message =
    `no answer within ${formatMs(ms)} to the channel open for ${describeRequest(request)}. ` +
    'Is the target down, or does a firewall drop its port?';
  return hostError(host, 'timeout', message, { phase: 'channel' });
}

function explain(request: ChannelRequest, { code, description }: Refusal): [Reason, string] {
  const [target, said] = [describeRequest(request), description ? ` (${clip(description)})` : ''];
  if (code === REFUSED.noRoom)
    return ['overloaded', `it has no room for another channel, to ${target}${said}`];
  if (request === 'session') return ['target-prohibited', `it refused a session${said}. See MaxSessions`];
  if (code === REFUSED.prohibited || code === REFUSED.unknownType) {
    return [
      'target-prohibited',
      `it forbids a channel to ${target}${said}. See sshd's AllowTcpForwarding and PermitOpen, and ${KEY_OPTIONS}`,
    ];
  }
  const doubts = [
    ...('path' in request ? [`AllowStreamLocalForwarding or ${KEY_OPTIONS} forbid it`] : []),
    ...(description === FAILED_AT_ONCE
      ? ['it has run out of file descriptors (its ulimit -n, or LimitNOFILE)']
      : []),
  ];
  const doubt = doubts.length > 0 ? `. sshd says the same if ${doubts.join(', or if ')}` : '';
  return ['target-unreachable', `it could not connect to ${target}${said}${doubt}`];
}

/** A tunnel's unanswered channel opens. */
export class PendingOpens {
  /** Whether the host has ever opened a channel to a target on this connection. */
  hasForwarded = false;
  readonly #context: PendingOpensContext;
  readonly #awaited = new Set<Open>();
  #abandoned = 0;
  #hasAnswered = false;
  #stalledAt = Infinity;
  #fullUntil = 0;

  constructor(context: PendingOpensContext) {
    this.#context = context;
  }

  get awaited(): number {
    return this.#awaited.size;
  }

  get manyAbandoned(): boolean {
    return this.#abandoned >= REPLACE_AFTER_ABANDONED;
  }

  get overloaded(): boolean {
    return this.#abandoned >= MAX_ABANDONED;
  }

  /** Whether the host lately seemed to have no room for another channel on this connection. */
  get full(): boolean {
    return this.#fullUntil > 0 && performance.now() < this.#fullUntil;
  }

  /** Whether the host has ever answered an open, and since when it has left one slow and answered none. */
  get record(): { hasAnswered: boolean; stalledAt: number } {
    return { hasAnswered: this.#hasAnswered, stalledAt: this.#stalledAt };
  }

  throwIfOverloaded(): void {
    if (!this.overloaded) return;
    const message = `the host has not answered ${this.#abandoned} opens that were given up`;
    throw hostError(this.#context.settings, 'overloaded', message, { phase: 'channel' });
  }

  /** Calls back later, and once, unless it is cancelled. It throws if it is `overloaded`. */
  open(request: ChannelRequest, opened: Opened, slow?: () => void): Cancel {
    const { connection, silence, windows } = this.#context;
    this.throwIfOverloaded();
    const open: Open = { opened, lease: windows.lease(), behind: this.awaited + this.#abandoned };
    this.#awaited.add(open);
    const expectation = silence.expect(() => {
      this.#stalledAt = Math.min(this.#stalledAt, performance.now());
      slow?.();
    });
    const lookedUp = this.#context.lookups.sent(request);
    connection.open(request, open.lease.openingBytes, (result) => {
      expectation.met();
      lookedUp();
      const isFirst = !this.#hasAnswered;
      [this.#hasAnswered, this.#stalledAt] = [true, Infinity];
      this.hasForwarded ||= request !== 'session' && !('code' in result);
      this.#answer(open, request, result);
      this.#context.answered(isFirst);
    });
    return () => {
      expectation.abandon();
      if (this.#abandon(open) && this.awaited === 0) this.#context.idle();
    };
  }

  failAll(error: TunnelError): void {
    for (const open of [...this.#awaited]) this.#abandon(open)?.(error);
  }

  #take(open: Open): Opened | undefined {
    const { opened } = open;
    open.opened = undefined;
    this.#awaited.delete(open);
    return opened;
  }

  #abandon(open: Open): Opened | undefined {
    const opened = this.#take(open);
    if (opened) open.lease.release();
    if (opened && THRESHOLDS.includes(++this.#abandoned)) this.#context.changed();
    return opened;
  }

  #answer(open: Open, request: ChannelRequest, result: RawChannel | Refusal): void {
    const context = this.#context;
    const opened = this.#take(open);
    if (!opened) {
      if (!('code' in result)) context.adopt(result, open.lease, request).close();
      if (THRESHOLDS.includes(this.#abandoned--)) context.changed();
      return;
    }
    if ('code' in result) {
      open.lease.release();
      if (request !== 'session') this.#noteIfFull(open, request, result);
      opened(hostError(context.settings, ...explain(request, result), { phase: 'channel' }));
    } else opened(context.adopt(result, open.lease, request));
    if (this.awaited === 0) context.idle();
  }

  /** sshd has no code for this. It refuses an address to which it has no route in the same words. */
  #noteIfFull({ behind }: Open, target: Endpoint, { code, description }: Refusal): void {
    const held = this.#context.channelCount() + Math.min(behind, this.awaited + this.#abandoned);
    const failedAtOnce = code === REFUSED.connectFailed && description === FAILED_AT_ONCE;
    const holdsMany = held >= MIN_CHANNELS_WHEN_FULL['path' in target ? 'unix' : 'tcp'];
    const isFull = code === REFUSED.noRoom ? held > 0 : failedAtOnce && holdsMany;
    if (!isFull) return;
    this.#fullUntil = performance.now() + FULL_MS;
    this.#context.filled();
  }
}
