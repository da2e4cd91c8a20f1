import { type BackoffPolicy, checkBackoff } from '../core/time/backoff.js';
import { checkFunction, checkInteger, checkMs, checkObject, optional, optionError } from '../core/check.js';
import { checkDrain, type DrainLimit, type Probe } from '../core/dialer.js';
import { checkDefaults, type Defaults, TUNNEL_OPTIONS } from '../ssh/settings.js';
import { HEDGE_MS } from '../ssh/silence.js';
import { createResources, type PoolResources, WINDOW_LIMITS } from '../ssh/resources.js';

const SHARED_OPTIONS = [
  'backoff',
  'hedgeMs',
  'drainMs',
  'limits',
  'tunnels',
  'resume',
  ...TUNNEL_OPTIONS,
] as const;
const POOL_OPTIONS = ['hosts', 'healthCheck', 'route', ...SHARED_OPTIONS] as const;
const ON_DEMAND_OPTIONS = ['maxHosts', 'idleMs', ...SHARED_OPTIONS] as const;

/** For each host. A dial looks at every one. */
const MAX_TUNNELS = 64;

export interface HealthCheck {
  probe: Probe;
  intervalMs: number;
  timeoutMs: number;
  failures: number;
  minReady: number;
}

export interface PoolSettings {
  defaults: Defaults;
  resources: PoolResources;
  backoff: BackoffPolicy;
  healthCheck: HealthCheck | undefined;
  route: ((...args: unknown[]) => unknown) | undefined;
  /** Without a `max`, that depends on each host's server. */
  tunnels: { min: number; max: number | undefined; idleMs: number };
  hedgeMs: number;
  drain: DrainLimit;
  socketsPerHost: number;
  waitingDials: number;
  /** Over all groups of the pool. */
  totals: { races: number; waitingDials: number };
}

export interface OnDemandSettings extends PoolSettings {
  maxHosts: number;
  idleMs: number;
  /** The pool's own `auth`, if that is a function. */
  authFunction: ((context: object) => unknown) | undefined;
}

function checkHealthCheck(name: string, value: unknown): HealthCheck {
  const given = checkObject(name, value, ['probe', 'intervalMs', 'timeoutMs', 'failures', 'minReady']);
  const { intervalMs = 60_000, timeoutMs = 5000, failures = 3, minReady = 0 } = given;
  return {
    probe: checkFunction(`${name}.probe`, given.probe) as Probe,
    intervalMs: checkMs(`${name}.intervalMs`, intervalMs),
    timeoutMs: checkMs(`${name}.timeoutMs`, timeoutMs),
    failures: checkInteger(`${name}.failures`, failures, 1),
    minReady: checkInteger(`${name}.minReady`, minReady, 0),
  };
}

function checkTunnels(value: unknown): PoolSettings['tunnels'] {
  const given = checkObject('tunnels', value, ['min', 'max', 'idleMs']);
  const count = (name: string, each: unknown): number => checkInteger(name, each, 1, MAX_TUNNELS);
  const min = optional('tunnels.min', given.min, count) ?? 1;
  const max = optional('tunnels.max', given.max, count);
  if (max !== undefined && min > max)
    throw optionError('tunnels.min', `(${min}) must not exceed tunnels.max (${max})`);
  return { min, max, idleMs: optional('tunnels.idleMs', given.idleMs, checkMs) ?? 60_000 };
}

function checkShared(
  given: Partial<Record<(typeof SHARED_OPTIONS)[number], unknown>>,
  minWaitingDials: number,
): Omit<PoolSettings, 'defaults' | 'healthCheck' | 'route'> {
  const limits = checkObject('limits', given.limits, ['socketsPerHost', 'waitingDials', ...WINDOW_LIMITS]);
  const { hedgeMs = HEDGE_MS } = given;
  const { socketsPerHost = 4096, waitingDials = 10_000 } = limits;
  return {
    backoff: checkBackoff(given.backoff),
    tunnels: checkTunnels(given.tunnels),
    hedgeMs: checkMs('hedgeMs', hedgeMs),
    drain: checkDrain(given.drainMs),
    socketsPerHost: checkInteger('limits.socketsPerHost', socketsPerHost, 1),
    waitingDials: checkInteger('limits.waitingDials', waitingDials, minWaitingDials),
    resources: createResources(limits),
    totals: { races: 0, waitingDials: 0 },
  };
}

/** Checks all but `hosts`, whose entries fail one by one. */
export function checkPoolOptions(options: unknown): { hosts: unknown; settings: PoolSettings } {
  const given = checkObject('the options of createPool', options, POOL_OPTIONS);
  const settings = {
    ...checkShared(given, 0),
    healthCheck: optional('healthCheck', given.healthCheck, checkHealthCheck),
    route: optional('route', given.route, checkFunction),
    defaults: checkDefaults(given),
  };
  return { hosts: given.hosts, settings };
}

export function checkOnDemandOptions(options: unknown): OnDemandSettings {
  const given = checkObject('the options of createOnDemandPool', options, ON_DEMAND_OPTIONS);
  const { maxHosts = 1000, idleMs = 300_000, auth } = given;
  return {
    // A host's first call always waits.
    ...checkShared(given, 1),
    healthCheck: undefined,
    route: undefined,
    maxHosts: checkInteger('maxHosts', maxHosts, 1),
    idleMs: checkMs('idleMs', idleMs),
    defaults: checkDefaults(given, 'untrusted'),
    authFunction: typeof auth === 'function' ? checkFunction('auth', auth) : undefined,
  };
}
