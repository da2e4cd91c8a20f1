import type { PoolResources } from '../../ssh/resources.js';
import { type Defaults, loginsOf } from '../../ssh/settings.js';
import type { OnDemandSettings, PoolSettings } from '../options.js';

/** The pool's defaults with a keyring of the tenant's own, so that its keys leave the pool when it does. */
export function defaultsFor(id: string, { defaults, authFunction }: OnDemandSettings): Defaults {
  const own = { ...defaults, keyring: defaults.keyring.forTenant() };
  if (!authFunction) return own;
  // Also for a jump host, whose name a customer chooses, and could make another tenant's id.
  const auth = (context: object): unknown => authFunction({ ...context, host: id });
  return { ...own, ...loginsOf(own, auth) };
}

/** A tenant or a check gets only a share of the buffer budget, and its own record of the names that its host has resolved. */
export function resourcesForTenant({ resources }: PoolSettings): PoolResources {
  return { ...resources, windows: resources.windows.share(), answeredNames: new Map() };
}

/** Copies a host's entry, and names it by its id. What is no entry is left for `hostSettings` to refuse. */
export function entryFor(id: string, host: unknown): unknown {
  if (typeof host === 'string') return { host, name: id };
  return typeof host === 'object' && host !== null && !Array.isArray(host) ? { ...host, name: id } : host;
}
