import { duration } from '../../report/statistics.js';
import type { ClientName, Seen } from '../outcome.js';
import type { Timed } from './load.js';
import type { Stage } from './stage.js';

/** What one client did in a trial. Its `text` is the whole cell. */
export interface Result extends Seen {
  met: boolean;
}

/** A row that has a target. */
export interface Trial {
  title: string;
  target: string;
  /** Why a client cannot take part. */
  notFor?: Partial<Record<ClientName, string>>;
  run(stage: Stage): Promise<Result>;
}

/** The target is met if every request was served, and the slowest in less than `limitMs`. */
export function allServed(requests: Timed[], limitMs: number): Result {
  if (requests.length === 0) throw new Error('no request was made');
  const count = (kind: Seen['kind']): number => requests.filter((request) => request.kind === kind).length;
  const [hung, failed] = [count('hung'), count('error')];
  const slowestMs = Math.max(...requests.map(({ ms }) => ms));
  if (hung) {
    const text = `**${hung} of ${requests.length} hung**${failed ? `, ${failed} failed` : ''}`;
    return { kind: 'hung', text, met: false };
  }
  return {
    kind: failed ? 'error' : 'ok',
    text: `${failed ? `${failed} of ${requests.length} failed` : `all ${requests.length} served`}, slowest ${duration(slowestMs)}`,
    detail: requests.find(({ kind }) => kind === 'error')?.detail,
    met: !failed && slowestMs < limitMs,
  };
}
