// The one thread that does the costly work on keys for the whole process. It lives only while it has a job.
// libuv's threads would not do: they cannot be stopped, and DNS lookups and file reads wait for them.
import { type MessagePort, Worker } from 'node:worker_threads';
import { warn } from '../../../core/callback.js';
import { detached } from '../../../core/context.js';
import { messageOf } from '../../../core/errors.js';
import { boundedWait } from '../../../core/time/deadline.js';
import { type Algorithms, algorithms, type Job, type Steps } from './algorithms.js';

/** One with no job cancels the earlier request of its id. */
type Request = { id: number; job: Job; costMs: number } | { id: number; job?: undefined };
interface Reply {
  id: number;
  bytes?: Uint8Array;
}

/**
 * The thread's program, which gets there as text, as `algorithms` does. It takes each step on the cheapest
 * job, so a costly key holds up no other.
 */
function serve(port: MessagePort, library: Algorithms): void {
  let jobs: { id: number; costMs: number; steps: Steps }[] = [];
  let isScheduled = false;
  const scheduler = {
    schedule(): void {
      if (!isScheduled && jobs.length > 0) setImmediate(() => scheduler.step());
      isScheduled ||= jobs.length > 0;
    },
    step(): void {
      isScheduled = false;
      const job = jobs[0];
      if (!job) return;
      let reply: Reply | undefined;
      try {
        const step = job.steps.next();
        if (step.done) reply = { id: job.id, bytes: new Uint8Array(step.value) };
      } catch {
        reply = { id: job.id };
      }
      if (reply) {
        jobs.shift();
        port.postMessage(reply);
      }
      scheduler.schedule();
    },
  };
  port.on('message', (request: Request) => {
    if (request.job) jobs.push({ id: request.id, costMs: request.costMs, steps: library.run(request.job) });
    else jobs = jobs.filter(({ id }) => id !== request.id);
    jobs.sort((one, other) => one.costMs - other.costMs);
    scheduler.schedule();
  });
}

const waiting = new Map<number, (bytes?: Uint8Array) => void>();
let thread: Worker | undefined;
let lastId = 0;
let hasWarned = false;

function giveUp(cause: unknown): void {
  if (!hasWarned) warn(`keys will block the event loop, since their thread failed: ${messageOf(cause)}`);
  hasWarned = true;
  for (const settle of [...waiting.values()]) settle();
}

function startThread(): Worker {
  const program = `(${String(serve)})(
    require('node:worker_threads').parentPort, (${String(algorithms)})(require('node:crypto')))`;
  // With the process's own flags and NODE_OPTIONS, it would load the application's loaders and agents.
  const worker = new Worker(program, { eval: true, execArgv: [], env: {} });
  worker.on('message', ({ id, bytes }: Reply) => waiting.get(id)?.(bytes));
  worker.on('error', (error) => {
    if (thread === worker) giveUp(error);
  });
  worker.unref();
  return worker;
}

function post(request: Request): void {
  thread?.postMessage(request);
}

/**
 * Gives the job's result, or nothing if the thread could not do it, as where Node's permissions forbid threads.
 * An abort stops the job. The wait does not keep the process alive.
 */
export function runOnKeyThread(job: Job, costMs: number, signal?: AbortSignal): Promise<Buffer | undefined> {
  return boundedWait({
    signal,
    start(resolve) {
      const id = ++lastId;
      waiting.set(id, (bytes) => resolve(bytes && Buffer.from(bytes)));
      try {
        thread ??= detached(startThread);
        post({ id, job, costMs });
      } catch (error) {
        giveUp(error);
      }
      return () => {
        waiting.delete(id);
        post({ id });
        if (waiting.size > 0) return;
        void thread?.terminate();
        thread = undefined;
      };
    },
  });
}
