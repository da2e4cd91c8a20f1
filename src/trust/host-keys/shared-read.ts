import { ignore } from '../../core/callback.js';
import { detached } from '../../core/context.js';

/** Runs `read` for one caller or many, one run at a time. Nobody gets a run that began before they asked. */
export function sharedRead<T>(read: () => Promise<T>): () => Promise<T> {
  let running: Promise<unknown> = Promise.resolve();
  let next: Promise<T> | undefined;
  return () =>
    (next ??= detached(() => {
      const run = running.then(() => {
        next = undefined;
        return read();
      });
      running = run.catch(ignore);
      return run;
    }));
}
