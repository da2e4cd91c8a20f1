// Spreads work over turns of the event loop. It rations our own CPU only: nothing is held here while a peer is
// awaited. The time is shared by all pools and tunnels of the process, as the event loop is.
import { detached } from '../context.js';
import { Queue } from '../queue.js';

const STEP_MS_PER_TURN = 5;
const SLICE_MS_PER_TURN = 10;
const STARTS_PER_TURN = 8;
/** Hosts that rekey without end could keep steps waiting for good, so one attempt starts after this many turns. */
const MAX_TURNS_WITHOUT_START = 10;

/** The two lines take turns, so that a tunnel in use does not wait behind a fleet's logins, nor they behind it. */
const loginSteps = new Queue<() => void>();
const rekeySteps = new Queue<() => void>();
let rekeysNext = true;
let scheduledBy: typeof setImmediate | undefined;
/** When this turn's first step and first slice began, and how many slices it has had. */
let turn: { stepsFrom?: number; slicesFrom?: number; slices: number } | undefined;

function currentTurn(): NonNullable<typeof turn> {
  // A program's tests may fake the global timers. A turn that they dropped would stop every later handshake.
  if (!turn || scheduledBy !== setImmediate) detached(() => (scheduledBy = setImmediate)(nextTurn));
  return (turn ??= { slices: 0 });
}

function hasStepTime(): boolean {
  const now = performance.now();
  return now - (currentTurn().stepsFrom ??= now) < STEP_MS_PER_TURN;
}

function stepsWait(): boolean {
  return loginSteps.length + rekeySteps.length > 0;
}

function nextTurn(): void {
  turn = undefined;
  while (stepsWait() && hasStepTime()) {
    const step = (rekeysNext && rekeySteps.shift()) || (loginSteps.shift() ?? rekeySteps.shift());
    rekeysNext = !rekeysNext;
    step?.();
  }
}

/** One pool's way to the shared time, with its own line of attempts that wait to start. */
export class Pacer {
  readonly #starts = new Queue<() => void>();
  #turnsWithoutStart = 0;

  /** Whether a step, which is a costly piece of a handshake or a rekey, may run now. If not, queue it. */
  mayStep(): boolean {
    return hasStepTime() && !stepsWait();
  }

  /** Runs a step in a later turn, after those that wait already. */
  queueStep(work: () => void, rekey = false): void {
    (rekey ? rekeySteps : loginSteps).push(work);
    currentTurn();
  }

  /**
   * For work that comes in many cheap pieces: the `performance.now()` at which to leave the rest to the next turn.
   * Once a turn's time is used up, its nth slice still gets an nth of that time. So nobody waits for others, and
   * even a hundred busy callers make a turn only five times as long.
   */
  sliceEnd(): number {
    const now = performance.now();
    const thisTurn = currentTurn();
    thisTurn.slicesFrom ??= now;
    return Math.max(thisTurn.slicesFrom + SLICE_MS_PER_TURN, now + SLICE_MS_PER_TURN / ++thisTurn.slices);
  }

  /** Resolves when a new attempt may begin. Those under way come first, so that their deadlines are fair. */
  start(): Promise<void> {
    return new Promise((resolve) => {
      this.#starts.push(resolve);
      if (this.#starts.length === 1) setImmediate(this.#startSome);
    });
  }

  readonly #startSome = (): void => {
    const overdue = ++this.#turnsWithoutStart >= MAX_TURNS_WITHOUT_START;
    const allowed = stepsWait() ? Number(overdue) : STARTS_PER_TURN;
    if (allowed > 0) this.#turnsWithoutStart = 0;
    for (let count = 0; count < allowed; count++) this.#starts.shift()?.();
    if (this.#starts.length > 0) setImmediate(this.#startSome);
  };
}
