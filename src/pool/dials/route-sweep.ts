import { detached } from '../../core/context.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import type { DialQueue } from './queue.js';
import type { Race } from './race.js';

const SLICE_MS = 10;
/** After a slice it rests this many times as long, since hosts that are down keep changing their state. */
const REST = 9;

export interface SweepContext {
  queue: DialQueue;
  /** Whether dials that are known to have a new chance are still being served. They come first. */
  isBusy(): boolean;
  place(race: Race): void;
  reroute(race: Race): void;
}

/** Asks the caller's `route` again about the waiting dials, since it may give other hosts after any change. */
export class RouteSweep {
  readonly #context: SweepContext;
  /** Sets of dials that put the same question, the earliest last. */
  #rest: Race[][] = [];
  /** Whether another sweep must follow this one, and whether it is urgent. */
  #next: { urgent: boolean } | undefined;
  #urgent = false;
  #cancel: Cancel | undefined;

  constructor(context: SweepContext) {
    this.#context = context;
  }

  /** It is urgent if a host has become free, or the list of hosts has changed. */
  request(urgent: boolean): void {
    const wasResting = !this.#urgent && !this.#next?.urgent;
    this.#next = { urgent: urgent || this.#next?.urgent === true };
    if (!this.#cancel || (urgent && wasResting)) this.#sliceIn(0);
  }

  stop(): void {
    this.#cancel?.();
    this.#cancel = this.#next = undefined;
    this.#rest = [];
    this.#urgent = false;
  }

  #sliceIn(ms: number): void {
    this.#cancel?.();
    this.#cancel = detached(() => afterWallTime(ms, () => this.#slice()));
  }

  #slice(): void {
    const context = this.#context;
    const startedAt = performance.now();
    if (this.#rest.length === 0 || (this.#next?.urgent && !this.#urgent)) this.#begin();
    for (
      let races;
      !context.isBusy() && performance.now() - startedAt < SLICE_MS && (races = this.#rest.pop());
    ) {
      this.#ask(races);
    }
    if (context.queue.empty || (this.#rest.length === 0 && !this.#next)) this.stop();
    else this.#sliceIn(this.#urgent || this.#next?.urgent ? 0 : REST * (performance.now() - startedAt));
  }

  #begin(): void {
    const sets = new Map<string, Race[]>();
    for (const race of this.#context.queue.all()) {
      const { question } = race.route;
      if (question === undefined) continue;
      const races = sets.get(question) ?? [];
      races.push(race);
      sets.set(question, races);
    }
    this.#rest = [...sets.values()].reverse();
    this.#urgent = this.#next?.urgent ?? false;
    this.#next = undefined;
  }

  /** Of dials that wait together and put the same question, the first answers for all. */
  #ask(races: Race[]): void {
    const context = this.#context;
    const stays = new Map<string, boolean>();
    for (const race of races) {
      const key = context.queue.keyOf(race);
      if (!key) continue;
      if (!stays.has(key)) {
        context.place(race);
        stays.set(key, context.queue.keyOf(race) === key);
      } else if (!stays.get(key)) context.reroute(race);
    }
  }
}
