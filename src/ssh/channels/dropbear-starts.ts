import { detached } from '../../core/context.js';
import { afterRunTime, type Cancel } from '../../core/time/clock.js';
import type { Liveness } from '../liveness.js';
import type { Channel } from './channel.js';

/** A command that runs for longer than this, and a round trip, is not expected to end at any moment. */
const SHORT_MS = 350;
/** After this many such commands in a row, those that wait are taken to be long too. */
const LONG_IN_A_ROW = 2;

/**
 * When a command exits, some Dropbears close every session that has not yet been given its own, and then run that one's
 * command all the same, so it cannot be tried again. Short commands therefore run one after another, and long ones
 * start together. A long one can still exit in the round trip in which another starts.
 */
export class DropbearStarts {
  readonly #liveness: Liveness;
  readonly #changed: () => void;
  /** The commands that may yet prove short. */
  readonly #young = new Set<Cancel>();
  #longInARow = 0;

  constructor(liveness: Liveness, changed: () => void) {
    this.#liveness = liveness;
    this.#changed = changed;
  }

  get holdsBack(): boolean {
    return this.#young.size > 0;
  }

  /** How many opens may go out now. */
  allowance(unanswered: number, queued: number): number {
    if (this.holdsBack || unanswered > 0) return 0;
    const together = this.#longInARow >= LONG_IN_A_ROW;
    if (together || queued === 0) this.#longInARow = 0;
    return together ? queued : 1;
  }

  opened(channel: Channel): void {
    const settle = (long: boolean): void => {
      if (!this.#young.delete(cancel)) return;
      cancel();
      if (this.holdsBack) return;
      this.#longInARow = long ? this.#longInARow + 1 : 0;
      this.#changed();
    };
    const cancel = detached(() => afterRunTime(SHORT_MS + this.#liveness.baseRttMs, () => settle(true)));
    this.#young.add(cancel);
    channel.onHostClose(() => settle(false));
  }

  stop(): void {
    for (const cancel of this.#young) cancel();
    this.#young.clear();
  }
}
