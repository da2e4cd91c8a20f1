import { isPromise } from 'node:util/types';
import { canonicalHost, type Endpoint, formatAddress } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { checkArray, checkString, configError } from '../../core/check.js';
import { quoteThrown } from '../../core/errors.js';
import { isHostLocal } from '../../core/ip-address.js';
import { clip } from '../../core/text.js';
import type { HostSettings } from '../../ssh/settings.js';
import { type Allowed, FreeHosts } from '../host/free-hosts.js';
import type { HostSet } from '../host/host-set.js';
import type { Host } from '../host/host.js';
import type { PoolSettings } from '../options.js';

/** The hosts that may carry a dial, as things stand. */
export interface Choice {
  candidates: readonly Host[];
  /** The best of them that can take it now. */
  pick(allowed: Allowed): Host | undefined;
  /** Why there can be no candidate, however long the dial waits. */
  deadEnd?: string;
}

/** How one dial finds its host. */
export interface Route {
  /** Throws a `config` error if the caller's `route` fails, or the target names no one machine. */
  choose(): Choice;
  /** Set if it asks the caller's `route`, whose answer may change with any host's status. Equal for equal questions. */
  question?: string;
  /** Whose host-key policy must accept the tunnel, if not the host's own. */
  settings?: HostSettings;
}

/** A call to one host. On demand, it comes with settings of its own. */
export interface Pin {
  id: string;
  name: string;
  settings?: HostSettings;
}

/** A dial waits for an empty pool to get hosts. */
function none(hosts: HostSet, deadEnd: string): Choice {
  return { candidates: [], pick: () => undefined, deadEnd: hosts.all.length > 0 ? deadEnd : undefined };
}

function inOrder(candidates: readonly Host[]): Choice {
  return {
    candidates,
    pick: (allowed) => candidates.find((host) => host.free && allowed(host)),
  };
}

function hostsNamed(hosts: HostSet, names: Iterable<string>): Host[] {
  return [...new Set(names)].flatMap((name) => hosts.get(name) ?? []);
}

function quoted(names: Iterable<string>): string {
  return clip(JSON.stringify([...names]));
}

export function pinnedRoute(hosts: HostSet, { id, name, settings }: Pin): Route {
  return {
    settings,
    choose() {
      const host = hosts.get(id);
      return host ? inOrder([host]) : none(hosts, `the pool has no host named "${name}"`);
    },
  };
}

/** The hosts that a target such as `localhost` can mean. Gives nothing if it means the same through every host. */
function ownersOf(hosts: HostSet, target: Endpoint, address: string): readonly Host[] | undefined {
  if (hosts.all.length < 2 || !isHostLocal(target)) return undefined;
  // A host's own address. Only hosts on that same loopback can stand in for it.
  if (hosts.hasLocal(address)) return hosts.local;
  const message =
    `${formatAddress(target)} is a different place on each of the pool's ${hosts.all.length} hosts. ` +
    "Choose one with pool.host(name), or name those that will do in the dial's hosts, in serves or in route";
  throw configError(message);
}

/** The host with the target's own address comes first, and then the nearest with the fewest sockets. */
export function defaultRoute(hosts: HostSet, target: Endpoint, only?: ReadonlySet<string>): Route {
  const address = 'host' in target ? canonicalHost(target.host) : '';
  return {
    choose() {
      const serving = hosts.serving(address);
      const listed = only
        ? (serving?.filter(({ name }) => only.has(name)) ?? hostsNamed(hosts, only))
        : (serving ?? ownersOf(hosts, target, address));
      if (!listed || listed.length === hosts.all.length) {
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
      const free = FreeHosts.of(listed.filter((host) => host.free));
      return {
        candidates: listed,
        pick: (allowed) =>
          free.best((host) => host.hostname === address && allowed(host)) ?? free.best(allowed),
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
      throw configError(`route failed for ${formatAddress(target)}: ${quoteThrown(cause)}`, cause, 'route');
    }
  };
  return {
    question: JSON.stringify([formatAddress(target), ...(only ? ['only', ...only] : [])]),
    choose() {
      const names = hosts.all.length > 0 ? ask() : [];
      const wanted = only ? names.filter((name) => only.has(name)) : names;
      const candidates = hostsNamed(hosts, wanted);
      if (candidates.length > 0) return inOrder(candidates);
      if (wanted.length === 0)
        return none(hosts, `route gave no host${only ? ` among ${quoted(only)}` : ''}`);
      return none(hosts, `route gave only names that the pool lacks, such as "${wanted.join('", "')}"`);
    },
  };
}
