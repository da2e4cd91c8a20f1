import { duration } from '../report/statistics.js';
import { Crash } from '../rig/child.js';
import { now, Overdue, within } from '../rig/time.js';

export const CLIENTS = ['tunnelpool', 'resume', 'ssh2', 'tunnel-ssh', 'autossh'] as const;
export type ClientName = (typeof CLIENTS)[number];
export const isOurs = (client: ClientName): boolean => client === 'tunnelpool' || client === 'resume';
export const titleOf = (client: ClientName): string =>
  client === 'resume' ? 'tunnelpool with `resume`' : client;

/** Longer than the matrix's outage, and shorter than its cutoff, so that a caller sees it run out. */
export const RESUME_FOR_MS = 45_000;

/** What a caller saw. `wrong` is a cut stream that ended like a whole one. */
export interface Seen {
  kind: 'ok' | 'error' | 'wrong' | 'hung' | 'crashed';
  text: string;
  detail?: string;
  /** In place of the time since the fault. */
  ms?: number;
}

export interface Outcome extends Seen {
  ms: number;
}

const RANK: Record<Seen['kind'], number> = { ok: 2, error: 1, wrong: 0, hung: 0, crashed: 0 };

/** A better kind of outcome wins. So does the same kind, if it comes sooner by a fifth and by 100 ms. */
export function isBetter(one: Outcome, other: Outcome): boolean {
  if (RANK[one.kind] !== RANK[other.kind]) return RANK[one.kind] > RANK[other.kind];
  return RANK[one.kind] > 0 && one.ms < other.ms * 0.8 && one.ms < other.ms - 100;
}

export function describe({ kind, text, ms }: Outcome): string {
  const words = RANK[kind] === 0 ? `**${text}**` : text;
  return kind === 'hung' ? words : `${words}, ${duration(ms)}`;
}

/** Times what a caller sees from now on, and calls it hung at the cutoff. */
export async function observe(
  seen: Promise<Seen>,
  cutoffMs: number,
  withoutAnswer = 'hung',
): Promise<Outcome> {
  const startedAt = now();
  const outcome = await within(cutoffMs, 'the caller', seen).catch((error: unknown): Seen => {
    if (error instanceof Overdue) return { kind: 'hung', text: withoutAnswer };
    if (error instanceof Crash) return { kind: 'crashed', text: 'process crashed', detail: error.message };
    throw error;
  });
  return { ms: now() - startedAt, ...outcome };
}
