// Turns the options that callers give into the checked, complete settings of one host.
import type { LookupFunction } from 'node:net';
import { userInfo } from 'node:os';
import {
  canonicalHost,
  checkHostAlias,
  checkHostname,
  checkPort,
  checkTargetHost,
  checkUsername,
  formatAddress,
  parseDestination,
} from '../core/address.js';
import {
  checkArray,
  checkBoolean,
  checkDurations,
  checkFunction,
  checkInteger,
  checkMs,
  checkObject,
  checkString,
  configError,
  MAX_TIMER_MS,
  optional,
  optionError,
  wrongValue,
} from '../core/check.js';
import { checkDialer, type Dialer } from '../core/dialer.js';
import { type NamedHost, restate, TunnelError } from '../core/errors.js';
import { isPublicAddress } from '../core/ip-address.js';
import { digestOfAuth } from '../trust/credentials/auth-digest.js';
import { type HostKeyContext, type HostKeyPolicy, ROUTE, type Route } from '../trust/host-keys/policy.js';
import { Keyring, unlockAll } from '../trust/credentials/keyring.js';
import { knownHosts } from '../trust/host-keys/known-hosts.js';
import type { LoginSource, UnlockKeys } from '../trust/credentials/logins.js';
import { checkWithinLimits, refuseAgent, refuseEmptyPassword } from './strangers.js';
import { type Algorithms, checkAlgorithms, DEFAULT_ALGORITHMS } from './transport/algorithms.js';

export const TUNNEL_OPTIONS = [
  'port',
  'username',
  'auth',
  'hostKeys',
  'jump',
  'via',
  'lookup',
  'allowAddress',
  'algorithms',
  'deadlines',
  'keepalive',
  'rekey',
  'hostNoDelay',
  'onBanner',
] as const;
const HOST_OPTIONS = ['host', 'name', 'serves', 'resume', ...TUNNEL_OPTIONS] as const;
/** The keys under which `resolveHost` puts two of ssh's settings in a host's entry. No jump host inherits them. */
export const BIND_ADDRESS = Symbol.for('tunnelpool.bindAddress');
export const ADDRESS_FAMILY = Symbol.for('tunnelpool.addressFamily');
/** The key under which a dial's options hold the host's name, since its target may be one of that name's addresses. */
export const HOSTNAME = Symbol.for('tunnelpool.hostname');
type GivenOptions = Partial<Record<(typeof TUNNEL_OPTIONS)[number] | 'resume', unknown>>;

const DEADLINES = {
  resolveMs: 10_000,
  connectMs: 10_000,
  versionMs: 10_000,
  handshakeMs: 10_000,
  authMs: 15_000,
  promptMs: 120_000,
  dialMs: 30_000,
  waitMs: undefined as number | undefined,
};
const KEEPALIVE = { intervalMs: 15_000, timeoutMs: 10_000, replacedMs: undefined as number | undefined };
const RESUME = { forMs: 120_000 };
/** As for ssh's RekeyLimit. */
const MIN_REKEY_BYTES = 16;
const MAX_JUMPS = 16;

/** Where an entry stands among the `jump` options that lead to it. */
interface Nesting {
  /** How many jump hosts those options have. */
  depth: number;
  optionPrefix: string;
  /** Set if a stranger wrote the entry: the pool's own options, which bound it. */
  bounds?: Defaults;
}
const OUTERMOST: Nesting = { depth: 0, optionPrefix: '' };

/** Only `true` allows the address. */
export type AllowAddress = (address: string) => unknown;

/** What a host takes where its own entry is silent. */
export interface Defaults {
  /**
   * Strangers write the entries. So `username`, `auth` and `hostKeys` have no built-in default, `allowAddress` has one,
   * an entry can only tighten the pool's options, and no message quotes even a TunnelError from a caller's function.
   */
  untrusted: boolean;
  keyring: Keyring;
  port: number;
  username?: string;
  logins: LoginSource | undefined;
  /**
   * Set only if a fixed key, of a host or of its jump hosts, is still to be decrypted. `logins` waits for that
   * too, but under the login's deadline.
   */
  unlockKeys?: UnlockKeys;
  /** Equal for equal `auth` options. */
  authDigest: string;
  hostKeys: HostKeyPolicy | undefined;
  jumps: unknown[];
  via?: Dialer;
  lookup?: LookupFunction;
  /** An address must pass each. A host has none if another machine is left to resolve its name. */
  addressRules: readonly AllowAddress[];
  algorithms: Algorithms;
  deadlines: typeof DEADLINES;
  /** `replacedMs` stays unset until an option gives it, so that it follows each host's own `timeoutMs`. */
  keepalive: typeof KEEPALIVE;
  /** False for `keepalive: false`. The times of `keepalive` then only bound other waits. */
  pings: boolean;
  rekey: { bytes: number | undefined; afterMs: number | undefined };
  resume?: typeof RESUME;
  /** Its own options say `resume: false`, which a stranger's entry cannot undo. */
  refusesResume?: boolean;
  hostNoDelay: boolean;
  onBanner?: (text: string, context: { host: string; fromCommand?: true }) => unknown;
}

export interface HostSettings extends Omit<Defaults, 'keyring' | 'jumps'>, NamedHost {
  hostname: string;
  username: string;
  logins: LoginSource;
  hostKeys: HostKeyPolicy;
  keepalive: Record<keyof typeof KEEPALIVE, number>;
  /** What the paths of its options start with: nothing, or for a jump host such as `jump[0].`. */
  optionPrefix: string;
  serves: string[];
  /** The name or address of this machine that the TCP connection leaves from. */
  bindAddress: string | undefined;
  /** The version of IP that names resolve to, or 0 for both. */
  family: number;
  /** Its entry is a stranger's. That of a pool's own jump host is not. */
  isStrangers: boolean;
  /** What its `hostKeys` policy is told that it is called. */
  nameForPolicy: string;
  /** It is a jump host whose entry has no `hostKeys`. */
  inheritsHostKeys: boolean;
  /** The last jump host, which has the one before it in turn. Only the first has a `via`. */
  jump: HostSettings | undefined;
}

function checkPolicy(name: string, value: unknown): HostKeyPolicy {
  const policy = value as Partial<HostKeyPolicy> | null;
  if (typeof policy?.verify === 'function') return policy as HostKeyPolicy;
  throw wrongValue(name, 'a policy, such as knownHosts() or pinnedHostKeys([...])', value);
}

function checkRekey(value: unknown, base: Defaults['rekey']): Defaults['rekey'] {
  if (value === undefined) return base;
  const given = checkObject('rekey', value, ['bytes', 'afterMs']);
  const checkBytes = (name: string, bytes: unknown): number =>
    checkInteger(name, bytes, MIN_REKEY_BYTES, Number.MAX_SAFE_INTEGER);
  return {
    bytes: optional('rekey.bytes', given.bytes, checkBytes) ?? base.bytes,
    afterMs: optional('rekey.afterMs', given.afterMs, checkMs) ?? base.afterMs,
  };
}

function checkResume(value: unknown, base: Defaults['resume']): Defaults['resume'] {
  if (value === undefined) return base;
  if (typeof value === 'boolean') return value ? (base ?? RESUME) : undefined;
  if (typeof value !== 'object') throw wrongValue('resume', 'true, false or { forMs }', value);
  return checkDurations('resume', value, base ?? RESUME);
}

function checkKeepalive(value: unknown, base: Defaults): Pick<Defaults, 'keepalive' | 'pings'> {
  if (value === undefined || value === false)
    return { keepalive: base.keepalive, pings: value ?? base.pings };
  if (typeof value !== 'object') throw wrongValue('keepalive', 'false or an object', value);
  return { keepalive: checkDurations('keepalive', value, base.keepalive), pings: true };
}

/** Checks an `auth` option with the keyring of `base`. */
export function loginsOf(base: Defaults, given: unknown): Pick<Defaults, 'logins' | 'unlockKeys'> {
  return base.keyring.source(base.untrusted ? refuseEmptyPassword(given) : given);
}

function addressRulesOf(base: Defaults, allowAddress: unknown): Defaults['addressRules'] {
  if (allowAddress === undefined) return base.addressRules;
  return [...(base.untrusted ? base.addressRules : []), checkFunction('allowAddress', allowAddress)];
}

function override(base: Defaults, given: GivenOptions): Defaults {
  return {
    ...base,
    port: optional('port', given.port, checkPort) ?? base.port,
    username: optional('username', given.username, checkUsername) ?? base.username,
    ...(given.auth !== undefined && { ...loginsOf(base, given.auth), authDigest: digestOfAuth(given.auth) }),
    hostKeys: optional('hostKeys', given.hostKeys, checkPolicy) ?? base.hostKeys,
    jumps: given.jump === undefined ? base.jumps : checkArray('jump', given.jump, (_, entry) => entry),
    via: optional('via', given.via, checkDialer) ?? base.via,
    lookup: optional('lookup', given.lookup, checkFunction) ?? base.lookup,
    addressRules: addressRulesOf(base, given.allowAddress),
    algorithms: checkAlgorithms(given.algorithms, base.algorithms),
    deadlines: checkDurations('deadlines', given.deadlines, base.deadlines),
    ...checkKeepalive(given.keepalive, base),
    rekey: checkRekey(given.rekey, base.rekey),
    resume: checkResume(given.resume, base.resume),
    refusesResume: given.resume === false,
    hostNoDelay: optional('hostNoDelay', given.hostNoDelay, checkBoolean) ?? base.hostNoDelay,
    onBanner: optional('onBanner', given.onBanner, checkFunction) ?? base.onBanner,
  };
}

/** Checks the options that all hosts of a pool share. `entries` are untrusted if others write them, such as customers. */
export function checkDefaults(given: GivenOptions, entries: 'trusted' | 'untrusted' = 'trusted'): Defaults {
  const untrusted = entries === 'untrusted';
  const keyring = new Keyring();
  const builtIn: Defaults = {
    untrusted,
    keyring,
    port: 22,
    logins: untrusted ? undefined : keyring.source(undefined).logins,
    authDigest: '',
    hostKeys: untrusted ? undefined : knownHosts(),
    jumps: [],
    addressRules: [],
    algorithms: DEFAULT_ALGORITHMS,
    deadlines: DEADLINES,
    keepalive: KEEPALIVE,
    pings: true,
    rekey: { bytes: undefined, afterMs: undefined },
    hostNoDelay: false,
  };
  const allowAddress = given.allowAddress === undefined && untrusted ? isPublicAddress : given.allowAddress;
  const defaults = override(builtIn, { ...given, allowAddress });
  // A bad jump host would fail every host, so it is the pool's error. Each host may still bring these three.
  const {
    username = 'unset',
    logins = () => Promise.resolve([]),
    hostKeys = { verify: () => false },
  } = defaults;
  chainJumps({ ...defaults, username, logins, hostKeys }, OUTERMOST);
  return defaults;
}

/** Asking the system takes longer than all other checks of a host. */
let processUsername: string | undefined;

function processUser(): string {
  try {
    return (processUsername ??= userInfo().username);
  } catch (cause) {
    throw optionError('username', 'is needed, since the user of this process has no name', cause);
  }
}

function throwForJump(index: number, error: unknown): never {
  if (!(error instanceof TunnelError)) throw error;
  const name = `jump[${index}]`;
  const option = error.option === undefined ? name : `${name}.${error.option}`;
  throw restate(error, `${name}: ${error.message}`, { option });
}

/** Gives the last jump host, and what unlocks the keys of the host and of all its jump hosts. */
function chainJumps(
  host: Defaults & Pick<HostSettings, 'logins' | 'hostKeys'>,
  { depth: outer, optionPrefix, bounds }: Nesting,
): Pick<HostSettings, 'jump' | 'unlockKeys'> {
  const depth = outer + host.jumps.length;
  if (depth > MAX_JUMPS) throw optionError('jump', `leads through over ${MAX_JUMPS} hosts`);
  const inherited: Defaults = {
    ...host,
    port: 22,
    jumps: [],
    resume: undefined,
    algorithms: bounds?.algorithms ?? DEFAULT_ALGORITHMS,
    unlockKeys: undefined,
    // A signature is of no use to a jump host. A password or a code would be.
    logins: async (context) => (await host.logins(context)).filter(({ method }) => method === 'publickey'),
  };
  const unlocks = [host.unlockKeys];
  let last: HostSettings | undefined;
  for (const [index, entry] of host.jumps.entries()) {
    try {
      const nesting = { depth, optionPrefix: `${optionPrefix}jump[${index}].`, bounds };
      const hop = settle(entry, last ? { ...inherited, via: undefined } : inherited, nesting);
      if (last && (hop.jump ?? hop.via)) {
        throw configError(
          'only the first jump host may have a jump or via',
          undefined,
          hop.jump ? 'jump' : 'via',
        );
      }
      last = last ? { ...hop, jump: last, addressRules: [] } : hop;
      const { unlockKeys } = hop;
      if (!unlockKeys) continue;
      unlocks.push((signal) =>
        unlockKeys(signal).catch((error: unknown) => {
          signal.throwIfAborted();
          throwForJump(index, error);
        }),
      );
    } catch (error) {
      throwForJump(index, error);
    }
  }
  return { jump: last, unlockKeys: unlockAll(unlocks) };
}

function settle(entry: unknown, base: Defaults, nesting: Nesting): HostSettings {
  if (typeof entry !== 'string' && (typeof entry !== 'object' || entry === null)) {
    throw wrongValue('a host', '"[user@]host[:port]" or { host }', entry);
  }
  const given = checkObject('a host', typeof entry === 'string' ? { host: entry } : entry, HOST_OPTIONS);
  // Behind a dialer or a jump host, the name is for that to judge. A stranger's is always resolved here.
  const isRelayed =
    nesting.depth > 0 || [given.via ?? base.via, given.jump ?? base.jumps].flat().some(Boolean);
  const checkHost = isRelayed && !nesting.bounds ? checkHostAlias : checkHostname;
  const { host: hostname, ...inline } = parseDestination('host', given.host, checkHost);
  const { bounds } = nesting;
  const auth = bounds ? refuseAgent(given.auth) : given.auth;
  const { keyring, jumps, ...own } = override({ ...base, ...inline }, { ...given, auth });
  for (const key of ['port', 'username'] as const) {
    if (inline[key] !== undefined && inline[key] !== own[key]) {
      throw configError(`host and ${key} each give a ${key}, and the two differ`, undefined, key);
    }
  }
  const { logins, hostKeys } = own;
  if (!logins)
    throw optionError('auth', 'is needed, such as { privateKey } or { password }. It has no default here');
  if (!hostKeys)
    throw optionError('hostKeys', 'is needed, such as pinnedHostKeys([...]). It has no default here');
  if (bounds && own.username === undefined)
    throw optionError('username', 'is needed. It has no default here');
  if (own.resume && nesting.depth > 0)
    throw optionError(
      'resume',
      "belongs on the final host, whose sockets then outlive a jump host's loss too",
    );
  if (own.resume && !own.pings)
    throw optionError('resume', 'needs keepalive, whose pings tell when a connection has to be replaced');
  if (bounds) checkWithinLimits({ ...own, hostname }, { ...bounds, resume: bounds.resume ?? RESUME });
  const username = own.username ?? processUser();
  const address = formatAddress({ host: hostname, port: own.port });
  const name = typeof entry === 'string' ? entry : (optional('name', given.name, checkString) ?? address);
  const shown = name.trim();
  const { jump, unlockKeys } = chainJumps({ ...own, keyring, jumps, username, logins, hostKeys }, nesting);
  return {
    ...own,
    name,
    address,
    label: shown.endsWith(address) ? shown : `${shown} (${address})`,
    hostname,
    username,
    logins,
    hostKeys,
    keepalive: { ...own.keepalive, replacedMs: own.keepalive.replacedMs ?? own.keepalive.timeoutMs },
    optionPrefix: nesting.optionPrefix,
    serves: checkArray('serves', given.serves ?? [], checkTargetHost).map(canonicalHost),
    bindAddress: (given as { [BIND_ADDRESS]?: string })[BIND_ADDRESS],
    family: (given as { [ADDRESS_FAMILY]?: number })[ADDRESS_FAMILY] ?? 0,
    isStrangers: bounds !== undefined,
    nameForPolicy: name,
    inheritsHostKeys: nesting.depth > 0 && given.hostKeys === undefined,
    // A `via` is always the program's own, so a stranger could reach the program's network through it.
    addressRules: jump || (own.via && !bounds) ? [] : own.addressRules,
    jump,
    unlockKeys,
    via: jump ? undefined : own.via,
  };
}

/**
 * A stranger's own jump hosts come after the pool's, which the entry can neither skip nor change. It only lends them
 * the user, keys and policy that the pool's options lack.
 */
function settleStranger(entry: unknown, pool: Defaults): HostSettings {
  const host = settle(entry, { ...pool, jumps: [] }, { ...OUTERMOST, bounds: pool });
  let first = host;
  while (first.jump) {
    first = first.jump;
    // The stranger chooses a jump host's name, and could make it that of another tenant.
    if (first.hostKeys === pool.hostKeys) first.nameForPolicy = host.name;
    if (first.onBanner === pool.onBanner)
      first.onBanner &&= (text) => pool.onBanner?.(text, { host: host.name });
  }
  if (pool.jumps.length === 0) return host;
  const { username = host.username, logins = host.logins, hostKeys = host.hostKeys } = pool;
  const { authDigest } = pool.logins ? pool : host;
  const shared = { ...pool, username, logins, authDigest, hostKeys, via: first.via, addressRules: [] };
  const { jump, unlockKeys } = chainJumps({ ...shared, unlockKeys: host.unlockKeys }, OUTERMOST);
  first.jump = jump;
  first.via = undefined;
  return { ...host, unlockKeys };
}

/** Throws a `config` error for a bad entry. What only decrypting can show is left to `unlockKeys`. */
export function hostSettings(entry: unknown, defaults: Defaults): HostSettings {
  return defaults.untrusted ? settleStranger(entry, defaults) : settle(entry, defaults, OUTERMOST);
}

export function hostKeyContextOf(
  settings: HostSettings,
  signal: AbortSignal,
): HostKeyContext & { [ROUTE]: Route } {
  const { nameForPolicy, hostname, port, jump, via, inheritsHostKeys } = settings;
  return {
    host: nameForPolicy,
    hostname,
    port,
    signal,
    [ROUTE]: { isDirect: !jump && !via, isInherited: inheritsHostKeys },
  };
}

/** For how long keepalive lets a tunnel be without a byte. */
export function silenceLimitOf({ keepalive }: Pick<HostSettings, 'keepalive'>): number {
  return Math.min(keepalive.intervalMs + keepalive.timeoutMs, MAX_TIMER_MS);
}

/** A rekey may wait in silence behind an upload on a slow link, or through a pause, so it gets as long as those do. */
export function rekeyLimitsOf(settings: HostSettings): Defaults['rekey'] & { deadlineMs: number } {
  const { rekey, deadlines, resume } = settings;
  const silenceMs = Math.min(silenceLimitOf(settings) + (resume?.forMs ?? 0), MAX_TIMER_MS);
  return { ...rekey, deadlineMs: Math.max(deadlines.handshakeMs, silenceMs) };
}

/** Equal for two settings that lead to the same account on the same server, by the same jump hosts. */
export function identityOf(settings: HostSettings): string {
  const { username, hostname, port, jump } = settings;
  return JSON.stringify([username, canonicalHost(hostname), port]) + (jump ? identityOf(jump) : '');
}

/** Equal for two settings that log in with the same credentials, at each jump host too. */
export function credentialsOf({ authDigest, jump }: HostSettings): string {
  return jump ? `${authDigest} ${credentialsOf(jump)}` : authDigest;
}
