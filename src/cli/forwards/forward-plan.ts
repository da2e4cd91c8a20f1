import type { BoundListener, TunnelPool } from '../../index.js';
import { isOn } from '../../ssh-config/ssh-settings.js';
import type { Arguments } from '../args/arguments.js';
import type { Destination } from '../destinations.js';
import { forwardsOf, type Forward } from '../args/forward-spec.js';

/** What every forward of one run shares. */
export interface Running {
  args: Arguments;
  pool: TunnelPool;
  /** Aborts when the command stops. */
  signal: AbortSignal;
  /** Each is added as it opens, so that all are closed whatever fails. */
  listeners: Set<BoundListener>;
}

export interface PlannedForward extends Forward {
  /** Those that have it: all for a flag, and for a line of the configuration, those that it applies to. */
  destinations: [Destination, ...Destination[]];
}

/** Every forward of the flags and the configuration, once. */
export function planForwards(args: Arguments, destinations: Destination[]): PlannedForward[] {
  const plan = new Map<string, PlannedForward>();
  for (const destination of destinations) {
    const forwards = isOn(destination.settings, 'clearallforwardings')
      ? args.forwards.filter(({ to }) => to === 'http-connect')
      : [...args.forwards, ...forwardsOf(destination.settings)];
    for (const forward of forwards) {
      const key = JSON.stringify([forward.side, forward.listen, forward.to]);
      const planned = plan.get(key);
      if (!planned) plan.set(key, { ...forward, destinations: [destination] });
      else if (!planned.destinations.includes(destination)) planned.destinations.push(destination);
    }
  }
  return [...plan.values()];
}
