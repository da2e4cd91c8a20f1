import createDebug from 'debug';
import { printable } from './text.js';

export type Log = (line: string) => void;

/** The `tunnelpool:<folder>` debug log. A line is never a format string, and never more than one line. */
export function logger(folder: string): Log {
  const debug = createDebug(`tunnelpool:${folder}`);
  return (line) => {
    if (debug.enabled) debug('%s', printable(line));
  };
}
