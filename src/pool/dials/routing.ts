import { isPromise } from 'node:util/types';
import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { checkArray, checkString, configError } from '../../core/check.js';
import { messageOf } from '../../core/errors.js';
import { clip } from '../../core/text.js';
import { type Allowed, FreeHosts } from '../hosts/free-hosts.js';
import { type Entry, type HostSet, isFree } from '../hosts/host-set.js';
import type { Supervisor } from '../hosts/supervisor.js';
import type { PoolSettings } from '../options.js';

/** The hosts that may carry a dial, as things stand. */
export interface Choice {
  candidates: readonly Entry[];
  /** The best of them that can take it now. */
  pick(allowed: Allowed): Supervisor | undefined;
  /** Why there can be no candidate, however long the dial waits. */
  deadEnd?: string;
}

/** How one dial finds its host. */
export interface Route {
  /** Throws a `config` error if the caller's `route` fails. */
  choose(): Choice;
  /** Set if it asks the caller's `route`, whose answer may change with any host's status. Equal for equal questions. */
  question?: string;
}

/** A dial waits for an empty pool to get hosts. */
function none(hosts: HostSet, deadEnd: string): Choice {
  return { candidates: [], pick: () => undefined, deadEnd: hosts.all.length > 0 ? deadEnd : undefined };
}

function inOrder(candidates: readonly Entry[]): Choice {
  return {
    candidates,
    pick: (allowed) => candidates.find((entry): entry is Supervisor => isFree(entry) && allowed(entry)),
  };
}

function entriesOf(hosts: HostSet, names: Iterable<string>): Entry[] {
  return [...new Set(names)].flatMap((name) => hosts.named(name) ?? []);
}

function quoted(names: Iterable<string>): string {
  return clip(JSON.stringify([...names]));
}

export function pinnedRoute(hosts: HostSet, name: string): Route {
  return {
    choose() {
      const entry = hosts.named(name);
      return entry ? inOrder([entry]) : none(hosts, `the pool has no host named "${name}"`);
    },
  };
}

/** The host with the target's own address comes first, and then the nearest with the fewest sockets. */
export function defaultRoute(hosts: HostSet, target: Endpoint, only?: ReadonlySet<string>): Route {
  const address = 'host' in target ? canonicalHost(target.host) : '';
  return {
    choose() {
      const serving = hosts.serving(address);
      const listed = only
        ? (serving?.filter(({ name }) => only.has(name)) ?? entriesOf(hosts, only))
        : serving;
      if (!listed) {
        return {
          candidates: hosts.all,
          pick: (allowed) => hosts.freeAt(address)?.best(allowed) ?? hosts.free.best(allowed),
        };
      }
      if (listed.length === 0) {
        return none(
          hosts,
          `hosts ${quoted(only ?? [])} names none that ${serving ? 'serves it' : 'the pool has'}`,
        );
      }
      const free = FreeHosts.of(listed.filter(isFree));
      return {
        candidates: listed,
        pick: (allowed) =>
          free.best((host) => host.address === address && allowed(host)) ?? free.best(allowed),
      };
    },
  };
}

export function customRoute(
  hosts: HostSet,
  target: Endpoint,
  route: NonNullable<PoolSettings['route']>,
  only?: ReadonlySet<string>,
): Route {
  const ask = (): string[] => {
    try {
      const names = route({ ...target }, [...hosts.statuses()]);
      if (isPromise(names)) names.catch(ignore);
      return checkArray('its result', names, checkString);
    } catch (cause) {
      throw configError(`route failed for ${formatAddress(target)}: ${messageOf(cause)}`, cause, 'route');
    }
  };
  return {
    question: JSON.stringify([formatAddress(target), ...(only ? ['only', ...only] : [])]),
    choose() {
      const names = hosts.all.length > 0 ? ask() : [];
      const wanted = only ? names.filter((name) => only.has(name)) : names;
      const candidates = entriesOf(hosts, wanted);
      if (candidates.length > 0) return inOrder(candidates);
      if (wanted.length === 0)
        return none(hosts, `route gave no host${only ? ` among ${quoted(only)}` : ''}`);
      return none(hosts, `route gave only names that the pool lacks, such as "${wanted.join('", "')}"`);
    },
  };
}
