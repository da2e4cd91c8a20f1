// Requests on a schedule. Each is timed from when it was due, so a blocked event loop counts against the client.
import { now, sleep } from '../../rig/time.js';
import { served } from '../caller.js';
import { observe } from '../outcome.js';
import type { Outcome } from '../outcome.js';

export interface Timed extends Outcome {
  dueAt: number;
}

export interface Schedule {
  batches: number;
  /** How many requests start together. */
  size: number;
  everyMs: number;
  /** A request that takes this long has hung. */
  cutoffMs: number;
}

export async function onSchedule(schedule: Schedule, request: () => Promise<unknown>): Promise<Timed[]> {
  const { batches, size, everyMs, cutoffMs } = schedule;
  const timed = async (dueAt: number): Promise<Timed> => {
    const outcome = await observe(served(request()), cutoffMs);
    return { ...outcome, dueAt, ms: Math.max(outcome.ms, now() - dueAt) };
  };
  const requests: Promise<Timed>[] = [];
  for (let batch = 0, dueAt = now(); batch < batches; batch++, dueAt += everyMs) {
    if (dueAt > now()) await sleep(dueAt - now());
    for (let count = 0; count < size; count++) requests.push(timed(dueAt));
  }
  return Promise.all(requests);
}

const ECHO_GAP_MS = 5;

/** Makes one echo after another until `work` is over, and gives the time of the slowest. */
export async function slowestBeside(
  echo: () => Promise<unknown>,
  work: () => Promise<void>,
): Promise<number> {
  const state = { working: true, slowestMs: 0 };
  async function echoes(): Promise<void> {
    for (let dueAt = now(); ;) {
      await echo();
      state.slowestMs = Math.max(state.slowestMs, now() - dueAt);
      if (!state.working) return;
      dueAt = now() + ECHO_GAP_MS;
      await sleep(ECHO_GAP_MS);
    }
  }
  await Promise.all([echoes(), work().finally(() => (state.working = false))]);
  return state.slowestMs;
}
