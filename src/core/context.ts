// Timers, promises and sockets keep the AsyncLocalStorage context in which they were made, and pass it on.
import { AsyncResource } from 'node:async_hooks';

export type Context = Pick<AsyncResource, 'runInAsyncScope'>;

export function currentContext(): Context {
  return new AsyncResource('tunnelpool');
}

/** That of the code which loaded this module. Node has no way to make an empty one. */
export const NO_CONTEXT: Context = currentContext();

/** For whatever outlives the call that starts it, or serves other callers too. */
export function detached<T>(work: () => T): T {
  return NO_CONTEXT.runInAsyncScope(work);
}
