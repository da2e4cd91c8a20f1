// With `resume`, a cut socket needs an excuse: a fault of its own host that no resuming can outlive.
import type { Episode, FaultName } from './chaos.js';
import { RESUME_FOR_MS } from './tally.js';
import type { Cut } from './tally.js';

/** The pool's longest wait between attempts. Faults that are closer than this are one outage. */
const RETRY_MS = 7000;
/** How long a host's health check may take to condemn what a sick host has left behind. */
const EVICTION_MS = 60_000;

export const EXCUSES = ['a restart of sshd', 'a removal', 'an eviction', 'an outage past `forMs`'] as const;
export type Excuse = (typeof EXCUSES)[number];

/** When the outage began that lasted until `at`. `episodes` are of one host, oldest first. */
function outageStart(episodes: Episode[], at: number): number {
  return episodes.reduceRight(
    (start, { from, to }) => (from < start && to + RETRY_MS >= start ? from : start),
    at,
  );
}

export function excuseFor({ host, openedAt, at, message }: Cut, all: Episode[]): Excuse | undefined {
  const episodes = all.filter((episode) => episode.host === host);
  const suffered = (since: number, ...names: FaultName[]): boolean =>
    episodes.some(({ name, from, to }) => names.includes(name) && from <= at && to >= since);
  if (suffered(openedAt, 'restart')) return 'a restart of sshd';
  if (/removed/.test(message) && suffered(openedAt, 'removal')) return 'a removal';
  if (/probe/.test(message) && suffered(at - EVICTION_MS, 'host-refuses', 'host-mute')) return 'an eviction';
  if (/forMs|keeper on the host is gone/.test(message) && at - outageStart(episodes, at) >= RESUME_FOR_MS)
    return 'an outage past `forMs`';
  return undefined;
}
