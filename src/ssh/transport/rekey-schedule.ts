// When we start a rekey (RFC 4253, section 9), and how long any rekey may take.
import { detached } from '../../core/context.js';
import { formatMs } from '../../core/text.js';
import { afterRunTime, backgroundTimer, type Cancel } from '../../core/time/clock.js';

const GIB = 2 ** 30;
/** 16 kbit/s. A link that moves data more slowly is not working off a queue. */
const SLOWEST_BYTES_PER_MS = 2;

export interface RekeyLimits {
  bytes: number | undefined;
  afterMs: number | undefined;
  deadlineMs: number;
}

export interface RekeyActions {
  start(): void;
  overdue(message: string): void;
}

/**
 * OpenSSH's limits, after RFC 4344: 2^32 blocks of AES, and 1 GiB under any other cipher. No packet is under
 * 28 bytes, so both also come before a sequence number repeats.
 */
function safeBytes(cipher: string): number {
  return cipher.startsWith('aes') ? 64 * GIB : GIB;
}

/** sshd refuses a rekey before the login, so none is started until `loggedIn`. */
export class RekeySchedule {
  readonly #limits: RekeyLimits;
  readonly #actions: RekeyActions;
  #state: 'login' | 'keyed' | 'due' | 'rekeying' | 'stopped' = 'login';
  #maxBytes = Infinity;
  #exchanges = 0;
  #sentBytes = 0;
  #receivedBytes = 0;
  /** What shows that the rekey only waits behind earlier traffic, since its deadline was last set. */
  #progress = { dataBytes: 0, replies: 0 };
  #cancelTimer: Cancel | undefined;

  constructor(limits: RekeyLimits, actions: RekeyActions) {
    this.#limits = limits;
    this.#actions = actions;
  }

  loggedIn(): void {
    if (this.#state === 'login') this.#awaitLimits();
  }

  sent(bytes: number): void {
    if ((this.#sentBytes += bytes) >= this.#maxBytes) this.#startSoon();
  }

  received(bytes: number): void {
    if ((this.#receivedBytes += bytes) >= this.#maxBytes) this.#startSoon();
  }

  /** Data has crossed the link, in either direction, that was sent or allowed before our KEXINIT. */
  dataMoved(bytes: number): void {
    this.#progress.dataBytes += bytes;
  }

  /** Gives what to call on the reply. A ping that waits for a rekey's end cannot truly be answered before that. */
  pingSent(): () => void {
    const heldBy = this.#state === 'rekeying' ? this.#exchanges : undefined;
    return () => {
      if (heldBy !== this.#exchanges) this.#progress.replies++;
    };
  }

  /** Either side has sent its KEXINIT. */
  begun(): void {
    if (this.#state !== 'keyed' && this.#state !== 'due') return;
    this.#state = 'rekeying';
    this.#setDeadline();
  }

  /** Call it after each exchange, with the cipher of each direction. */
  finished(ciphers: string[]): void {
    this.#maxBytes = Math.min(this.#limits.bytes ?? Infinity, ...ciphers.map(safeBytes));
    this.#sentBytes = this.#receivedBytes = 0;
    this.#exchanges++;
    if (this.#state !== 'login' && this.#state !== 'stopped') this.#awaitLimits();
  }

  stop(): void {
    this.#state = 'stopped';
    this.#cancelTimer?.();
  }

  #awaitLimits(): void {
    const { afterMs } = this.#limits;
    this.#state = 'keyed';
    this.#cancelTimer?.();
    if (afterMs) this.#cancelTimer = backgroundTimer(afterMs, () => this.#startSoon());
  }

  /** Bytes are counted from within ssh2's cipher, which must not be entered again from there. */
  #startSoon(): void {
    if (this.#state !== 'keyed') return;
    this.#state = 'due';
    queueMicrotask(() => {
      if (this.#state !== 'due') return;
      this.begun();
      this.#actions.start();
    });
  }

  /** On a slow link a rekey waits behind all that was sent before it, so the deadline starts anew while that arrives. */
  #setDeadline(): void {
    const { deadlineMs } = this.#limits;
    const progress = (this.#progress = { dataBytes: 0, replies: 0 });
    const expire = (): void => {
      if (progress.replies > 0 || progress.dataBytes >= deadlineMs * SLOWEST_BYTES_PER_MS)
        this.#setDeadline();
      else this.#actions.overdue(`a rekey did not finish within ${formatMs(deadlineMs)}`);
    };
    this.#cancelTimer?.();
    this.#cancelTimer = detached(() => afterRunTime(deadlineMs, expire));
  }
}
