import { type BackoffPolicy, checkBackoff } from '../core/time/backoff.js';
import { checkDrainMs, checkFunction, checkInteger, checkMs, checkObject, optional } from '../core/check.js';
import { DEFAULT_DRAIN_MS, type Probe } from '../core/dialer.js';
import { checkDefaults, type Defaults, TUNNEL_OPTIONS } from '../ssh/settings.js';
import { createResources, type PoolResources, WINDOW_LIMITS } from '../ssh/resources.js';

const POOL_OPTIONS = ['hosts', 'backoff', 'healthCheck', 'route', 'hedgeMs', 'drainMs', 'limits'] as const;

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
  hedgeMs: number;
  drainMs: number;
  socketsPerHost: number;
  waitingDials: number;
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

/** Checks all but `hosts`, whose entries fail one by one. */
export function checkPoolOptions(options: unknown): { hosts: unknown; settings: PoolSettings } {
  const given = checkObject('the options of createPool', options, [...POOL_OPTIONS, ...TUNNEL_OPTIONS]);
  const limits = checkObject('limits', given.limits, ['socketsPerHost', 'waitingDials', ...WINDOW_LIMITS]);
  const { hedgeMs = 250, drainMs = DEFAULT_DRAIN_MS } = given;
  const { socketsPerHost = 4096, waitingDials = 10_000 } = limits;
  const settings = {
    backoff: checkBackoff(given.backoff),
    healthCheck: optional('healthCheck', given.healthCheck, checkHealthCheck),
    route: optional('route', given.route, checkFunction),
    hedgeMs: checkMs('hedgeMs', hedgeMs),
    drainMs: checkDrainMs('drainMs', drainMs),
    socketsPerHost: checkInteger('limits.socketsPerHost', socketsPerHost, 1),
    waitingDials: checkInteger('limits.waitingDials', waitingDials, 0),
    resources: createResources(limits),
    defaults: checkDefaults(given),
  };
  return { hosts: given.hosts, settings };
}
