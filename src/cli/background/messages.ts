// What the two processes of -f tell each other. Secrets travel only here, over a private socket pair.
import type { Question } from '../output/terminal.js';

/** The background process's first argument says whether the launcher can prompt. */
export const ATTENDED = '--attended';
export const UNATTENDED = '--unattended';

export type DaemonMessage =
  | { type: 'log'; line: string }
  | { type: 'ask'; id: number; question: Question }
  | { type: 'withdraw'; id: number }
  | { type: 'started' }
  /** It has logged why, and is about to exit. */
  | { type: 'failed' };

export interface Answer {
  id: number;
  text: string;
}
