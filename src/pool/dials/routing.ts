import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { checkArray, checkString, configError } from '../../core/check.js';
import { messageOf } from '../../core/errors.js';
import type { PoolSettings } from '../options.js';
import { type Entry, isFree, type HostSet } from '../hosts/host-set.js';
import type { Supervisor } from '../hosts/supervisor.js';

export type Allowed = (host: Supervisor) => boolean;

export interface Choice {
  /** The best that can take the dial now. */
  host: Supervisor | undefined;
  /** All that may carry it. */
  candidates: readonly Entry[];
  /** Why there can be no candidate, however long the dial waits. */
  deadEnd?: string;
}

/** How one dial finds its host. */
export interface Route {
  /** Dials with equal keys have the same candidates, and wait in one queue. */
  key(): string;
  /** Throws a `config` error if the caller's `route` fails. */
  choose(allowed: Allowed): Choice;
}

function firstFree(candidates: readonly Entry[], allowed: Allowed): Supervisor | undefined {
  return candidates.find((entry): entry is Supervisor => isFree(entry) && allowed(entry));
}

export function pinnedRoute(hosts: HostSet, name: string): Route {
  return {
    key: () => `host ${name}`,
    choose(allowed) {
      const entry = hosts.named(name);
      if (entry) return { host: firstFree([entry], allowed), candidates: [entry] };
      const deadEnd = hosts.all.length > 0 ? `the pool has no host named "${name}"` : undefined;
      return { host: undefined, candidates: [], deadEnd };
    },
  };
}

export function defaultRoute(hosts: HostSet, target: Endpoint): Route {
  const address = 'host' in target ? canonicalHost(target.host) : '';
  return {
    key: () => (hosts.serving(address) ? `serving ${address}` : 'any'),
    choose(allowed) {
      const serving = hosts.serving(address);
      if (!serving) {
        return {
          host: hosts.freeAt(address)?.least(allowed) ?? hosts.free.least(allowed),
          candidates: hosts.all,
        };
      }
      const [host] = serving
        .filter(isFree)
        .filter(allowed)
        .sort(
          (a, b) =>
            Number(b.address === address) - Number(a.address === address) || a.slots.taken - b.slots.taken,
        );
      return { host, candidates: serving };
    },
  };
}

export function customRoute(
  hosts: HostSet,
  target: Endpoint,
  route: NonNullable<PoolSettings['route']>,
): Route {
  const ask = (): string[] => {
    try {
      const statuses = hosts.all.map((entry) => entry.status());
      const names = route({ ...target }, statuses);
      if (names instanceof Promise) names.catch(ignore);
      return checkArray('its result', names, checkString);
    } catch (cause) {
      throw configError(`route failed for ${formatAddress(target)}: ${messageOf(cause)}`, cause);
    }
  };
  return {
    key: () => `to ${formatAddress(target)}`,
    choose(allowed) {
      if (hosts.all.length === 0) return { host: undefined, candidates: [] };
      const names = ask();
      const candidates = [...new Set(names)].flatMap((name) => hosts.named(name) ?? []);
      if (candidates.length > 0) return { host: firstFree(candidates, allowed), candidates };
      const deadEnd =
        names.length > 0
          ? `route gave only names that the pool lacks, such as "${names.join('", "')}"`
          : 'route gave no host';
      return { host: undefined, candidates, deadEnd };
    },
  };
}
