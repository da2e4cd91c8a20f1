import { isIP } from 'node:net';
import { bracketed, checkHostAlias, checkHostname, checkPort, checkUsername } from '../core/address.js';
import { ignore, runCallback } from '../core/callback.js';
import { checkFunction, checkObject, configError, MAX_TIMER_MS, optional } from '../core/check.js';
import { logger } from '../core/log.js';
import { printable } from '../core/text.js';
import { boundedWait } from '../core/time/deadline.js';
import type { HostOptions } from '../index.js';
import { ADDRESS_FAMILY, BIND_ADDRESS } from '../ssh/settings.js';
import { algorithmsOf } from './algorithms.js';
import { authOf } from './auth.js';
import { destinationOfHop, parseSshDestination } from './destination.js';
import { hostKeysOf } from './host-keys.js';
import { checkSupport } from './keywords.js';
import type { Context, ResolveHostOptions, Surroundings } from './options.js';
import { commandDialer } from './proxy-command.js';
import { checkSettingsOptions, isOn, SETTINGS_OPTIONS, sshSettings, valueOf } from './ssh-settings.js';
import type { SshSettings } from './ssh-settings.js';
import { expandProxy, withConnectionHash } from './tokens.js';

const log = logger('ssh-config');

const CALLBACKS = ['askPassphrase', 'askPrompt', 'onWarning', 'readSettings'] as const;
const MAX_JUMPS = 16;

/**
 * The host that `ssh destination` would reach, logged in to and verified as ssh would. ssh needs an account for this uid.
 *
 * A `jump` of your own inherits neither `HostKeyAlias`, `AddressFamily`, `BindAddress` nor additions to
 * `CASignatureAlgorithms`, and is accepted as new only if a file can record it. A host with a ProxyCommand takes no `jump`.
 */
export function resolveHost(destination: string, options?: ResolveHostOptions): Promise<HostOptions> {
  return resolveHostIn({}, destination, options);
}

export async function resolveHostIn(
  surroundings: Surroundings,
  destination: string,
  options?: ResolveHostOptions,
): Promise<HostOptions> {
  const given = checkObject('the options of resolveHost', options, [...SETTINGS_OPTIONS, ...CALLBACKS]);
  for (const name of CALLBACKS) optional(name, given[name], checkFunction);
  const warned = new Set<string>();
  const readSettings = options?.readSettings ?? sshSettings;
  let defaults: Promise<SshSettings> | undefined;
  const context: Context = {
    ...options,
    ...surroundings,
    ...checkSettingsOptions(given),
    readSettings,
    readDefaults: () =>
      (defaults ??= readSettings('user@host', { configFile: 'none', signal: context.signal })),
    onWarning(message) {
      if (warned.has(message)) return;
      warned.add(message);
      log(message);
      runCallback('onWarning', () => options?.onWarning?.(printable(message)));
    },
  };

  // A person may never answer askPassphrase.
  return boundedWait({
    signal: context.signal,
    start(resolve, reject) {
      resolveHop(destination, context.options ?? [], context, []).then(resolve, reject);
      return ignore;
    },
  });
}

/** `behind` names the hosts that are reached through this one. */
async function resolveHop(
  name: string,
  options: string[],
  context: Context,
  behind: string[],
): Promise<HostOptions> {
  parseSshDestination(name);
  if (behind.length > MAX_JUMPS) {
    const chain = [...behind.slice(0, 4), '...'].join(' through ');
    throw configError(`ProxyJump loops, or has more than ${MAX_JUMPS} hops: ${chain}`);
  }
  const { configFile, signal, readSettings, readDefaults } = context;
  const settings = await readSettings(name, { configFile, options, signal });
  await checkSupport(name, settings, readDefaults, context.onWarning);
  const withHash = (read: SshSettings, until: AbortSignal | undefined): Promise<SshSettings> =>
    withConnectionHash(read, (option) =>
      readSettings(name, { configFile, options: [option, ...options], signal: until }),
    );
  const readAgain = async (until: AbortSignal): Promise<SshSettings> =>
    withHash(await readSettings(name, { configFile, options, signal: until }), until);
  const { host, port } = addressOf(name, settings);
  const route = await routeOf(name, settings, context, behind);
  const keyFiles = {
    defaults: (await readDefaults()).get('identityfile') ?? [],
    mayComeLater: Boolean(route.via ?? (route.jump?.[0] as HostOptions | undefined)?.via),
  };
  return {
    name,
    // A colon in a name that is no IPv6 address would be read as the start of a port.
    host: isIP(host) ? host : bracketed(host),
    port,
    username: optional(`the User of ${name}`, settings.get('user')?.[0], checkUsername),
    hostKeys: await hostKeysOf(name, settings, context.onWarning),
    ...timesOf(settings, options),
    ...rekeyOf(settings),
    ...(familyOf(settings) !== 0 && { [ADDRESS_FAMILY]: familyOf(settings) }),
    ...(await algorithmsOf(name, settings, readDefaults, context.onWarning)),
    ...route,
    auth: await authOf(await withHash(settings, signal), readAgain, keyFiles, context),
  };
}

function addressOf(name: string, settings: SshSettings): { host: string; port: number } {
  const [label, host = ''] = [`the HostName of ${name}`, settings.get('hostname')?.[0]];
  const isRelayed = (valueOf(settings, 'proxycommand') ?? valueOf(settings, 'proxyjump')) !== undefined;
  return {
    host: isRelayed
      ? checkHostAlias(label, host.startsWith('[') ? host : bracketed(host))
      : checkHostname(label, host),
    port: checkPort(`the Port of ${name}`, Number(valueOf(settings, 'port') ?? 22)),
  };
}

function timesOf(settings: SshSettings, options: string[]): Pick<HostOptions, 'deadlines' | 'keepalive'> {
  const msOf = (keyword: string): number =>
    Math.min(Number(valueOf(settings, keyword) ?? 0) * 1000, MAX_TIMER_MS);
  const connectMs = msOf('connecttimeout');
  const intervalMs = msOf('serveraliveinterval');
  const count = Math.max(1, Number(valueOf(settings, 'serveralivecountmax') ?? 3));
  // Debian's ssh sets this interval by itself under BatchMode. It would leave a dead tunnel up for 20 minutes.
  const isUnchosen = intervalMs === 300_000 && isOn(settings, 'batchmode');
  // ssh -G prints 0 for its default too, so only a 0 among the options is known to be chosen.
  const isOff = intervalMs === 0 && options.some((option) => /^\s*ServerAliveInterval\b/i.test(option));
  return {
    ...(isOff && { keepalive: false }),
    ...(connectMs > 0 && { deadlines: { connectMs, versionMs: connectMs, handshakeMs: connectMs } }),
    ...(intervalMs > 0 &&
      !isUnchosen && { keepalive: { intervalMs, timeoutMs: Math.min(intervalMs * count, MAX_TIMER_MS) } }),
  };
}

/** ssh -G prints bytes and seconds, and 0 for no limit. */
function rekeyOf(settings: SshSettings): Pick<HostOptions, 'rekey'> {
  const [bytes = 0, seconds = 0] = valueOf(settings, 'rekeylimit')?.split(' ').map(Number) ?? [];
  const rekey = {
    ...(bytes > 0 && { bytes: Math.min(bytes, Number.MAX_SAFE_INTEGER) }),
    ...(seconds > 0 && { afterMs: Math.min(seconds * 1000, MAX_TIMER_MS) }),
  };
  return Object.keys(rekey).length > 0 ? { rekey } : {};
}

/** 0 stands for either. */
function familyOf(settings: SshSettings): number {
  return { inet: 4, inet6: 6 }[valueOf(settings, 'addressfamily') ?? ''] ?? 0;
}

function bindAddressOf(name: string, source: string, family: number): { [BIND_ADDRESS]: string } {
  const checked = checkHostname(`the BindAddress of ${name}`, source);
  if (family !== 0 && ![0, family].includes(isIP(checked))) {
    throw configError(`${name}: BindAddress ${checked} is no IPv${family} address, as AddressFamily demands`);
  }
  return { [BIND_ADDRESS]: checked };
}

async function routeOf(
  name: string,
  settings: SshSettings,
  context: Context,
  behind: string[],
): Promise<Pick<HostOptions, 'jump' | 'via'> & { [BIND_ADDRESS]?: string }> {
  const source = valueOf(settings, 'bindaddress');
  const command = valueOf(settings, 'proxycommand');
  if (command !== undefined) {
    if (source !== undefined) context.onWarning(`${name}: BindAddress has no effect on a ProxyCommand`);
    // Refuses a wrong token now, and not at every dial.
    expandProxy('ProxyCommand', command, settings);
    const commandFor = (host: string, port: number, hostname: string): string => {
      const own = addressOf(name, settings);
      if (hostname === own.host && port === own.port)
        return expandProxy('ProxyCommand', command, settings, { h: host });
      // The command may name its host outright, and would then lead there whatever it was asked for.
      throw configError(
        `the ProxyCommand of ${name} leads to that host only. Give the host "jump: []", or no ProxyCommand`,
      );
    };
    const { sharesTerminal } = context;
    const hasTimeout = Number(valueOf(settings, 'connecttimeout') ?? 0) > 0;
    return { via: commandDialer(commandFor, { likeSsh: true, sharesTerminal, hasTimeout }) };
  }

  const hops = valueOf(settings, 'proxyjump');
  if (hops === undefined) return source === undefined ? {} : bindAddressOf(name, source, familyOf(settings));
  // ssh starts another ssh for the last hop, and passes it only the file and the hops before it.
  const [, earlier, last = ''] = /^(?:(.*),)?(.*)$/.exec(expandProxy('ProxyJump', hops, settings)) ?? [];
  const options = earlier === undefined ? [] : [`ProxyJump=${earlier.replaceAll('%', '%%')}`];
  const { jump = [], ...hop } = await resolveHop(destinationOfHop(last), options, context, [...behind, name]);
  // As in ssh, a jump host goes by its own settings.
  const first = (jump[0] as HostOptions | undefined) ?? hop;
  if (source !== undefined && !(BIND_ADDRESS in first) && !first.via) {
    context.onWarning(
      `${name}: BindAddress has no effect behind a jump host. Set it for the first jump host`,
    );
  }
  return { jump: [...jump, hop] };
}
