import { isPromise } from 'node:util/types';
import { isError, messageOf } from './errors.js';
import { printable } from './text.js';

/** For trouble that no call or event is there to report. */
export function warn(message: string, { detail, cause }: { detail?: string; cause?: Error } = {}): void {
  const [text, type] = [printable(message), 'TunnelpoolWarning'];
  if (cause) process.emitWarning(Object.assign(new Error(text, { cause }), { name: type }));
  else process.emitWarning(text, { type, detail });
}

/** Runs a caller's callback. If it throws or rejects, that becomes a process warning and harms nothing else. */
export function runCallback(what: string, callback: () => unknown, onFailure?: () => void): void {
  const report = (thrown: unknown): void => {
    warn(`${what} threw: ${messageOf(thrown)}`, isError(thrown) ? { detail: thrown.stack } : undefined);
    onFailure?.();
  };
  try {
    const result = callback();
    if (isPromise(result)) result.catch(report);
  } catch (thrown) {
    report(thrown);
  }
}

export function ignore(): void {
  // For outcomes that are reported by another path.
}
