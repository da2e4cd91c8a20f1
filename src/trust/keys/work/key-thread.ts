// The one thread that does the costly work on keys for the whole process. It lives only while it has a job.
// libuv's threads would not do: they cannot be stopped, and DNS lookups and file reads wait for them.
import * as crypto from 'node:crypto';
import { type MessagePort, Worker } from 'node:worker_threads';
import { warn } from '../../../core/callback.js';
import { detached } from '../../../core/context.js';
import { messageOf } from '../../../core/errors.js';
import { boundedWait } from '../../../core/time/deadline.js';
import { type Algorithms, algorithms, type Job, type Steps } from './algorithms.js';

/** One with no job cancels the earlier request of its id. */
type Request = { id: number; job: Job; costMs: number } | { id: number; job?: undefined };
/** Each job gets one. It has no bytes if the job failed or was cancelled. */
interface Reply {
  id: number;
  bytes?: Uint8Array;
}

/**
 * The thread's program, which gets there as text, as `algorithms` does. It takes each step on the cheapest
 * job, so a costly key holds up another for one step at most.
 */
function serve(port: MessagePort, library: Algorithms): void {
  const jobs: { id: number; costMs: number; steps: Steps }[] = [];
  let isRunning = false;
  const scheduler = {
    end(id: number, bytes?: Uint8Array): void {
      const index = jobs.findIndex((job) => job.id === id);
      if (index < 0) return;
      jobs.splice(index, 1);
      port.postMessage({ id, bytes } satisfies Reply);
    },
    step(): void {
      const job = jobs[0];
      isRunning = job !== undefined;
      if (!job) return;
      try {
        const step = job.steps.next();
        if (step.done) scheduler.end(job.id, new Uint8Array(step.value));
      } catch {
        scheduler.end(job.id);
      }
      setImmediate(() => scheduler.step());
    },
  };
  port.on('message', (request: Request) => {
    if (request.job) jobs.push({ id: request.id, costMs: request.costMs, steps: library.run(request.job) });
    else scheduler.end(request.id);
    jobs.sort((one, other) => one.costMs - other.costMs);
    if (!isRunning) setImmediate(() => scheduler.step());
    isRunning = true;
  });
}

/** The jobs that the thread has not answered. A cancelled one counts, or a second thread might start beside a long step. */
const unanswered = new Map<number, (bytes?: Uint8Array) => void>();
let thread: Worker | undefined;
let lastId = 0;
let hasWarned = false;

function settle({ id, bytes }: Reply): void {
  const resolve = unanswered.get(id);
  unanswered.delete(id);
  resolve?.(bytes);
  if (unanswered.size > 0) return;
  void thread?.terminate();
  thread = undefined;
}

function giveUp(cause: unknown): void {
  if (!hasWarned) warn(`keys will block the event loop, since their thread failed: ${messageOf(cause)}`);
  hasWarned = true;
  for (const id of [...unanswered.keys()]) settle({ id });
}

function startThread(): Worker {
  const program = `(${String(serve)})(
    require('node:worker_threads').parentPort, (${String(algorithms)})(require('node:crypto')))`;
  // With the process's own flags and NODE_OPTIONS, it would load the application's loaders and agents.
  const worker = new Worker(program, { eval: true, execArgv: [], env: {} });
  worker.on('message', settle).on('error', (error) => {
    if (thread === worker) giveUp(error);
  });
  worker.unref();
  return worker;
}

/**
 * Gives the job's result. An abort stops the job, and the wait does not keep the process alive. Where the thread cannot
 * do the job, as where Node's permissions forbid threads, this blocks to do it.
 */
export async function runOnKeyThread(job: Job, costMs: number, signal: AbortSignal): Promise<Buffer> {
  const id = ++lastId;
  let bytes = await boundedWait<Uint8Array | undefined>({
    signal,
    start(resolve) {
      unanswered.set(id, resolve);
      try {
        (thread ??= detached(startThread)).postMessage({ id, job, costMs } satisfies Request);
      } catch (error) {
        giveUp(error);
      }
      return () => {
        if (unanswered.has(id)) thread?.postMessage({ id } satisfies Request);
      };
    },
  });
  for (const steps = algorithms(crypto).run(job); !bytes;) bytes = steps.next().value;
  return Buffer.from(bytes);
}
