// Whether a dial tries another tunnel, waits, or gives up. Everything here is pure.

/** Once this many hosts have refused a dial or sat on it, the target is to blame. */
const MAX_FAILED_HOSTS = 3;

/**
 * `suspect`: it has failed the target lately, but its ejection is over, or no other host did better. `timed-out`: a dial
 * ran out of time on it, and no host has reached the target since.
 */
export type EjectionState = 'clean' | 'suspect' | 'timed-out' | 'ejected';

/** What has come of a dial on one host. */
export interface TryFacts {
  /** `live` if a tunnel that still answers has one of its opens. */
  open: 'none' | 'silent' | 'live';
  failure: 'none' | 'stalled' | 'refused';
}

/** What else matters once a host has refused it. */
export interface RefusalFacts {
  tries: readonly (TryFacts & {
    /** The host has failed this target where another reached it, and has not reached it since. */
    knownSick: boolean;
    /** The host sits on this open, and has answered no other either. */
    unresponsive: boolean;
    /** Its tunnel was full, and it is opening another. */
    makingRoom: boolean;
  })[];
  /** The candidates that it may still try: `busy` is connected but full, and `soon` is starting or has a silent tunnel. */
  untried: readonly ('busy' | 'soon' | 'down' | 'hopeless')[];
  /** The first refusal said that the target is down. */
  targetDown: boolean;
  /** It has had its short wait. */
  graceOver: boolean;
}

export function triedEnough(failed: number): boolean {
  return failed >= MAX_FAILED_HOSTS;
}

/** It has no open, or only on tunnels that are silent and hosts that sit on it. */
export function wantsAnother(tries: readonly TryFacts[]): boolean {
  return !tries.some(({ open, failure }) => open === 'live' && failure === 'none');
}

type Preference = (ejection: EjectionState, load: number) => boolean;

const anyHost: Preference = () => true;
const notEjected: Preference = (ejection) => ejection === 'clean' || ejection === 'suspect';
const timedOut: Preference = (ejection) => ejection === 'timed-out';
const clean: Preference = (ejection) => ejection === 'clean';
const cleanAndInUse: Preference = (ejection, load) => ejection === 'clean' && load > 0;

/** Which hosts to look for, in turn. Sick hosts are the least loaded, so the fewer tries are left, the more one must show. */
export function preferencesAfter(failed: number): Preference[] {
  if (triedEnough(failed)) return [];
  // On the last try, a host that timed out comes before a suspect. Otherwise hosts that refuse at once would take every
  // try, and one that was slow once would never get another.
  if (triedEnough(failed + 1)) return [cleanAndInUse, clean, timedOut, notEjected, anyHost];
  return [...(failed > 0 ? [clean] : []), notEjected, timedOut, anyHost];
}

/** For a dial that was refused, and that no other tunnel can take now. After `wait-briefly` it is asked again. */
export function afterRefusal({
  tries,
  untried,
  targetDown,
  graceOver,
}: RefusalFacts): 'wait' | 'wait-briefly' | 'give-up' {
  // A host that sits on an open may have a slow target.
  if (tries.some((each) => each.makingRoom || (each.open === 'live' && !(targetDown && each.unresponsive))))
    return 'wait';
  // The word of hosts that are known to fail this target says nothing of it, so any other host is worth waiting for.
  const isDoubtful = tries.every(({ failure, knownSick }) => failure === 'none' || knownSick);
  const onSilentTunnel = tries.some(({ open, failure }) => open !== 'none' && failure === 'none');
  const isWorthIt =
    untried.includes('busy') ||
    ((onSilentTunnel || untried.includes('soon')) && (isDoubtful || !graceOver)) ||
    (untried.includes('down') && isDoubtful);
  return isWorthIt ? 'wait-briefly' : 'give-up';
}
