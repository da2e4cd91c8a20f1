import { messageOf } from './errors.js';
import { printable } from './text.js';

/** Runs a caller's callback. If it throws or rejects, that becomes a process warning and harms nothing else. */
export function runCallback(what: string, callback: () => unknown, onFailure?: () => void): void {
  const report = (thrown: unknown): void => {
    process.emitWarning(printable(`${what} threw: ${messageOf(thrown)}`), {
      type: 'TunnelpoolWarning',
      detail: thrown instanceof Error ? thrown.stack : undefined,
    });
    onFailure?.();
  };
  try {
    const result = callback();
    if (result instanceof Promise) result.catch(report);
  } catch (thrown) {
    report(thrown);
  }
}

export function ignore(): void {
  // For outcomes that are reported by another path.
}
