import { ignore } from '../../../core/callback.js';
import { MAX_TIMER_MS } from '../../../core/check.js';
import { detached } from '../../../core/context.js';
import { TunnelError } from '../../../core/errors.js';
import { boundedWait } from '../../../core/time/deadline.js';
import type { KeyPair } from '../key-pair.js';
import { damaged, type KeyProblem, orProblem } from '../key-problem.js';
import { parsePrivateKey } from '../private-key.js';
import { LockedKey } from './derivation.js';
import { runOnKeyThread } from './key-thread.js';
import { TurnBudget } from './turn-budget.js';

/** So many keys are parsed on the spot however slow the machine is, so that a small pool always behaves alike. */
const KEYS_AT_ONCE = 8;
/** Text that is longer than any key has no such promise, since it can take 20 ms. */
const USUAL_LENGTH = 16 * 1024;

const budget = new TurnBudget();

type Outcome = KeyPair | KeyProblem;
type Unparsed = () => KeyPair | LockedKey;

/** One private key, on its way from a file's contents to a pair. Any number of callers may wait for it. */
export class KeyReading {
  #state: Unparsed | LockedKey | Outcome;
  /** Stops the work that is under way. */
  #work: AbortController | undefined;
  readonly #waiters = new Set<(outcome: Outcome) => void>();

  /** Does what is cheap at once, unless many other keys have been read in this turn of the event loop. */
  constructor(contents: string | Buffer, passphrase = '') {
    // A caller may wipe its Buffer once it has handed it over.
    const copy = typeof contents === 'string' ? contents : Buffer.from(contents);
    this.#state = () => parsePrivateKey(copy, passphrase);
    if (budget.hasRoom(copy.length <= USUAL_LENGTH ? KEYS_AT_ONCE : 0)) budget.spend(() => this.#parse());
  }

  /** Missing while there is work left to do. */
  get outcome(): Outcome | undefined {
    const state = this.#state;
    return typeof state === 'function' || state instanceof LockedKey ? undefined : state;
  }

  /** Rejects only with the signal's reason. The work stops when its last waiter gives up. */
  finish(signal: AbortSignal | undefined): Promise<Outcome> {
    const { outcome } = this;
    if (outcome) return Promise.resolve(outcome);
    return boundedWait({
      signal,
      start: (resolve) => {
        this.#waiters.add(resolve);
        this.#work ??= detached(() => this.#start());
        const keepProcess = setInterval(ignore, MAX_TIMER_MS);
        return () => {
          clearInterval(keepProcess);
          this.#waiters.delete(resolve);
          // A pool repeats an attempt that timed out. If each began anew, a slow key would never be opened.
          const willReturn = signal?.reason instanceof TunnelError && signal.reason.reason === 'timeout';
          if (this.#waiters.size > 0 || willReturn) return;
          this.#work?.abort();
          this.#work = undefined;
        };
      },
    });
  }

  #start(): AbortController {
    const work = new AbortController();
    this.#readInBackground(work.signal).then((outcome) => {
      for (const resolve of this.#waiters) resolve(outcome);
    }, ignore);
    return work;
  }

  async #readInBackground(signal: AbortSignal): Promise<Outcome> {
    const key = await budget.run(() => this.#parse(), signal);
    if (!(key instanceof LockedKey)) return key;
    const derived = await runOnKeyThread(key.derivation, key.costMs, signal).catch(() =>
      signal.throwIfAborted(),
    );
    // A result that has been paid for is kept, even if nobody waits for it any more.
    return budget.run(() => (this.#state = derived ? orProblem(() => key.decrypt(derived)) : damaged()));
  }

  #parse(): LockedKey | Outcome {
    const state = this.#state;
    return (this.#state = typeof state === 'function' ? orProblem(state) : state);
  }
}
