// --probe: whether a connection to a target can be made, as a forward would make it.
import { messageOf } from '../../core/errors.js';
import type { Probe } from '../args/arguments.js';
import type { Destination } from '../destinations.js';
import type { Running } from '../forwards/forward-plan.js';
import { hostsFor } from '../forwards/local-forward.js';

const PROBE_MS = 5000;

/**
 * The function gives why the target cannot be reached, or nothing. Calls that overlap share one connection, so that
 * clients of /readyz cannot flood the target.
 */
export function prober(
  { label, target }: Probe,
  destinations: Destination[],
  { args, pool, signal }: Running,
): () => Promise<string | undefined> {
  const hosts = (): string[] => hostsFor({ label, destinations }, target, args.replicas);
  // A target that could never pass is refused at the start.
  hosts();
  const probe = async (): Promise<string | undefined> => {
    try {
      (await pool.dial(target, { hosts: hosts(), timeoutMs: PROBE_MS, signal })).destroy();
      return undefined;
    } catch (error) {
      return `${label} fails: ${messageOf(error)}`;
    }
  };
  let underWay: Promise<string | undefined> | undefined;
  return () => (underWay ??= probe().finally(() => (underWay = undefined)));
}
