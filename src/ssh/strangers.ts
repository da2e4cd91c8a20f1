// What an entry may not set when a stranger wrote it. It can hold no function or object of the program's, but any data.
import { checkFunction, optionError } from '../core/check.js';
import { RULES } from '../trust/credentials/logins.js';
import type { Algorithms } from './transport/algorithms.js';

type Numbers = Record<string, number | undefined>;

/** The options that cost the process time or memory, or that weaken a connection. */
interface Limits {
  algorithms: Algorithms;
  deadlines: Numbers;
  keepalive: Numbers;
  pings: boolean;
  rekey: Numbers;
  resume?: Numbers;
  refusesResume?: boolean;
}

/** Below these, one host's pings or key exchanges would keep the process busy. A pool may set its own lower. */
const FLOORS: Numbers = {
  'keepalive.intervalMs': 1000,
  'resume.forMs': 4000,
  'rekey.afterMs': 60_000,
  'rekey.bytes': 16 * 2 ** 20,
};

/** Throws for the first credential in `auth`, or in what an `auth` function gives, that `isBad`. */
function refuse(
  auth: unknown,
  field: string,
  problem: string,
  isBad: (credential: Record<PropertyKey, unknown>) => boolean,
): unknown {
  if (typeof auth === 'function')
    return async (context: unknown) =>
      refuse(await checkFunction('auth', auth)(context), field, problem, isBad);
  const index = [auth].flat().findIndex((each) => isBad(Object(each) as Record<PropertyKey, unknown>));
  if (index < 0) return auth;
  throw optionError(Array.isArray(auth) ? `auth[${index}].${field}` : `auth.${field}`, problem);
}

/** A field that was left empty would reach the host as a wrong password, which it counts against us. */
export function refuseEmptyPassword(auth: unknown): unknown {
  return refuse(auth, 'password', 'is empty', ({ password }) => password === '');
}

/** A credential with RULES comes from ssh's configuration on this machine, since data can hold no symbol. */
export function refuseAgent(auth: unknown): unknown {
  const problem = "names a socket of this machine, which only the pool's own options may do";
  return refuse(auth, 'agent', problem, (each) => each.agent !== undefined && !each[RULES]);
}

/** An entry may tighten the pool's limits, and loosen none. */
export function checkWithinLimits(host: Limits & { hostname: string }, pool: Limits): void {
  if (host.hostname.includes('%'))
    throw optionError('host', 'has a zone, which names an interface of this machine');

  if (host.resume && pool.refusesResume)
    throw optionError('resume', "is off in the pool's own options, so one host may not turn it on");
  if (!host.pings && pool.pings)
    throw optionError('keepalive', "is on in the pool's own options, so one host may not turn it off");

  // Where the pool leaves one of a group unset, this takes its place.
  const fallbacks = {
    deadlines: pool.deadlines.dialMs,
    keepalive: pool.keepalive.timeoutMs,
    rekey: undefined,
    resume: undefined,
  };
  for (const group of ['deadlines', 'keepalive', 'rekey', 'resume'] as const) {
    for (const [key, value] of Object.entries(host[group] ?? {})) {
      const name = `${group}.${key}`;
      const max = pool[group]?.[key] ?? fallbacks[group] ?? Infinity;
      const min = Math.min(FLOORS[name] ?? 0, max);
      if (value === undefined || (value >= min && value <= max)) continue;
      const problem = value > max ? `may not exceed the pool's ${max}` : `may not be under ${min}`;
      throw optionError(name, `${problem} for one host. Only the pool's own options can set that`);
    }
  }

  for (const kind of Object.keys(pool.algorithms) as (keyof Algorithms)[]) {
    const extra = host.algorithms[kind].find((name) => !pool.algorithms[kind].includes(name));
    if (extra) throw optionError(`algorithms.${kind}`, `has ${extra}, which the pool's own list lacks`);
  }
}
