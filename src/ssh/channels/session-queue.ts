import { ignore } from '../../core/callback.js';
import { hostError, TunnelError } from '../../core/errors.js';
import { backgroundTimer, type Cancel } from '../../core/time/clock.js';
import type { Liveness } from '../liveness.js';
import type { HostSettings } from '../settings.js';
import type { Channel } from './channel.js';
import { closesWaitingSessions } from '../quirks.js';
import { DropbearStarts } from './dropbear-starts.js';
import type { Opened, PendingOpens } from './pending-opens.js';

/** So many opens go out at once, or as many as there are sessions. sshd logs an error for each that it refuses. */
const BURST = 10;
/** For how long a limit is believed. A want of descriptors gets the same refusal, and passes. */
const LIMIT_MS = 10_000;
/** How long a command that was given up has to obey its signal. Until it ends, it takes up a session. */
const STUCK_MS = 2000;

export interface SessionQueueContext {
  settings: HostSettings;
  serverVersion: string;
  opens: PendingOpens;
  liveness: Liveness;
  /** No command waits any more. */
  idle(): void;
  /** `clogged` has changed. */
  changed(): void;
}

interface Waiter {
  opened: Opened;
  heldUp: (() => void) | undefined;
}

/**
 * The commands of one tunnel that wait for a session. A host does not announce its limit (sshd's MaxSessions), so that is
 * learned from its refusals. An open belongs to no command: each session goes to the one that has waited longest.
 */
export class SessionQueue {
  /** Commands have had to wait while one that was given up held a session, and such a one still runs. */
  clogged = false;
  readonly #context: SessionQueueContext;
  readonly #dropbear: DropbearStarts | undefined;
  /** Oldest first. */
  readonly #waiters = new Set<Waiter>();
  /** Those whose `heldUp` is due once the tunnel is full. Oldest first. */
  #untold = new Set<Waiter>();
  /** The unanswered ones. There are never more than waiters. */
  readonly #opens = new Set<Cancel>();
  /** How many sessions the host has ever opened, and how many of those it has surely freed. */
  #opened = 0;
  #freed = 0;
  /** The timers of the sessions that we have closed, and the host has not. One that has fired is stuck. */
  readonly #closing = new Set<Cancel>();
  #stuck = 0;
  /** The last one that was learned. It explains a wait even when it is no longer believed. */
  #limit: { sessions: number; refusal: TunnelError } | undefined;
  /** Set while the limit is believed. */
  #cancelExpiry: Cancel | undefined;

  constructor(context: SessionQueueContext) {
    this.#context = context;
    if (closesWaitingSessions(context.serverVersion))
      this.#dropbear = new DropbearStarts(context.liveness, () => this.advance());
  }

  /** The commands for which no open is under way. */
  get queued(): number {
    return this.#waiters.size - this.#opens.size;
  }

  /** As `PendingOpens.open`. `heldUp` is called later if the command has to wait for another to end. */
  open(opened: Opened, heldUp?: () => void): Cancel {
    this.#context.opens.throwIfOverloaded();
    const waiter = { opened, heldUp };
    this.#waiters.add(waiter);
    this.#untold.add(waiter);
    this.advance();
    return () => {
      if (!this.#remove(waiter)) return;
      const spare = this.queued < 0 ? [...this.#opens].pop() : undefined;
      if (spare) {
        this.#opens.delete(spare);
        spare();
      }
      if (this.#waiters.size === 0) this.#context.idle();
    };
  }

  /** Call it for every session that the host opens, even one that nobody wants any more. */
  count(channel: Channel): void {
    this.#opened++;
    this.#dropbear?.opened(channel);
    let cancelTimer: Cancel = ignore;
    let isStuck = false;
    channel.onEnd((error) => {
      if (error) return;
      cancelTimer = backgroundTimer(STUCK_MS, () => {
        isStuck = true;
        this.#stuck++;
        this.advance();
      });
      this.#closing.add(cancelTimer);
    });
    channel.onHostClose(() => {
      cancelTimer();
      this.#closing.delete(cancelTimer);
      if (isStuck) this.#stuck--;
      // sshd frees a session only after it has worked through the read that holds our CLOSE.
      this.#context.liveness.ping(() => {
        this.#freed++;
        this.advance();
      });
    });
  }

  /** The error for a command whose time is up, if it is other commands that keep it waiting. */
  explainWait(): TunnelError | undefined {
    const limit = this.#limit;
    const why = this.#dropbear?.holdsBack
      ? 'Dropbear is given one command at a time while they are short'
      : limit && this.#sessions >= Math.max(1, limit.sessions)
        ? `the host allows a tunnel no more sessions than the ${this.#sessions} in use. See MaxSessions`
        : undefined;
    if (!why) return undefined;
    const message = `the command's turn did not come in time (${this.#waiters.size} waiting): ${why}`;
    return hostError(this.#context.settings, 'timeout', message, { phase: 'wait', cause: limit?.refusal });
  }

  /** Sends as many opens as are wanted and may succeed. */
  advance(): void {
    const sessions = this.#sessions;
    const burst = this.#dropbear?.allowance(this.#opens.size, this.queued) ?? Math.max(BURST, sessions);
    while (this.queued > 0 && this.#opens.size < burst && !this.#full && !this.#context.opens.overloaded) {
      const freedBefore = this.#freed;
      const cancel = this.#context.opens.open('session', (result) => {
        if (!this.#opens.delete(cancel)) return;
        if (result instanceof TunnelError) this.#refused(result, this.#opened - freedBefore);
        else this.#serve(result);
        this.advance();
      });
      this.#opens.add(cancel);
    }
    if (this.#untold.size > 0 && this.#full) queueMicrotask(() => this.#tellHeldUp());
    const clogged = this.#stuck > 0 && (this.clogged || (this.queued > 0 && this.#full));
    if (clogged === this.clogged) return;
    this.clogged = clogged;
    queueMicrotask(() => this.#context.changed());
  }

  /** Calls `heldUp` again for the commands that wait, since there is a new tunnel that they could take. */
  remind(): void {
    this.#untold = new Set(this.#waiters);
    this.advance();
  }

  /** The tunnel takes no more work. Its `PendingOpens` gives up the opens. Call it again when the tunnel has ended. */
  stop(error: TunnelError): void {
    this.#opens.clear();
    this.#cancelExpiry?.();
    for (const cancel of this.#closing) cancel();
    this.#dropbear?.stop();
    this.#failAll(error);
  }

  /** One that we have closed counts until its command has ended. */
  get #sessions(): number {
    return this.#opened - this.#freed;
  }

  get #full(): boolean {
    const limit = this.#limit;
    return !!limit && !!this.#cancelExpiry && this.#sessions + this.#opens.size >= limit.sessions;
  }

  #serve(channel: Channel): void {
    const [first] = this.#waiters;
    if (!first) return;
    this.#remove(first);
    first.opened(channel);
  }

  /** `counted` is the most sessions that the host can have had when it refused. */
  #refused(refusal: TunnelError, counted: number): void {
    // A host may answer out of order, so a refusal beside no session is final only if it is the last answer.
    const sessions = counted || this.#opens.size;
    this.#limit = sessions > 0 ? { sessions, refusal } : undefined;
    this.#cancelExpiry?.();
    const expire = (): void => {
      this.#cancelExpiry = undefined;
      this.advance();
    };
    this.#cancelExpiry = this.#limit && backgroundTimer(LIMIT_MS, expire);
    if (sessions === 0) this.#failAll(refusal);
  }

  #tellHeldUp(): void {
    if (this.#opens.size > 0) return;
    for (const waiter of this.#untold) {
      this.#untold.delete(waiter);
      waiter.heldUp?.();
    }
  }

  #remove(waiter: Waiter): boolean {
    this.#untold.delete(waiter);
    return this.#waiters.delete(waiter);
  }

  #failAll(error: TunnelError): void {
    const waiters = [...this.#waiters];
    this.#waiters.clear();
    this.#untold.clear();
    for (const { opened } of waiters) opened(error);
  }
}
