// Stands in for `ssh -G` on a machine with no ssh: the same answer, from the flags and ssh's defaults alone.
import { userInfo } from 'node:os';
import { isIPv6 } from 'node:net';
import { join } from 'node:path';
import { parseSshDestination } from '../../ssh-config/destination.js';
import type { SshSettings } from '../../ssh-config/index.js';
import { supportOf } from '../../ssh-config/keywords.js';
import { homeFolder } from '../../core/ssh-folder.js';
import { unquote } from './ssh-options.js';
import { UsageError } from './usage-error.js';

const YES_OR_NO = /^(yes|no|true|false)$/i;
const SECONDS = /^(\d+[smhdw]?)+$|^none$/i;
const UNIT_SECONDS: Record<string, number | undefined> = { m: 60, h: 3600, d: 86_400, w: 604_800 };

const VALUES: Record<string, RegExp | undefined> = {
  addressfamily: /^(any|inet|inet6)$/i,
  batchmode: YES_OR_NO,
  clearallforwardings: YES_OR_NO,
  connecttimeout: SECONDS,
  exitonforwardfailure: YES_OR_NO,
  gatewayports: YES_OR_NO,
  hashknownhosts: YES_OR_NO,
  identitiesonly: YES_OR_NO,
  kbdinteractiveauthentication: YES_OR_NO,
  loglevel: /^(quiet|fatal|error|info|verbose|debug[123]?)$/i,
  nohostauthenticationforlocalhost: YES_OR_NO,
  numberofpasswordprompts: /^\d+$/,
  passwordauthentication: YES_OR_NO,
  port: /^\d+$/,
  pubkeyauthentication: YES_OR_NO,
  serveralivecountmax: /^\d+$/,
  serveraliveinterval: SECONDS,
  streamlocalbindmask: /^0*[0-7]{1,3}$/,
  streamlocalbindunlink: YES_OR_NO,
  stricthostkeychecking: /^(yes|no|true|false|off|ask|accept-new)$/i,
};

/** ssh -G expands the tokens in these itself. */
const EXPANDED_BY_SSH = ['hostname', 'identityagent', 'userknownhostsfile'];
const REPEATABLE = ['identityfile', 'certificatefile'];
const RAW = ['proxycommand', 'proxyjump'];
/** With no configuration file to say it in, these flags hold for jump hosts too. */
const FOR_JUMPS =
  /^(identit|certificatefile|\w+knownhosts|stricthostkeychecking|batchmode|connecttimeout|addressfamily|bindaddress)/;

export function optionsForJumps(options: string[]): string[] {
  return options.filter((option) => FOR_JUMPS.test(option));
}

function normalise(keyword: string, written: string): string {
  const value = RAW.includes(keyword) ? written : unquote(written).join(' ');
  const pattern = VALUES[keyword];
  if (
    supportOf(keyword) === 'through-ssh' ||
    (EXPANDED_BY_SSH.includes(keyword) && /%|\$\{/.test(value) && !isIPv6(value))
  ) {
    throw new UsageError(`-o ${keyword}=${value} needs ssh, which is not on the PATH or does not run`);
  }
  if (pattern?.test(value) === false) throw new UsageError(`-o ${keyword}=${value}: ssh has no such value`);
  if (pattern !== SECONDS) return pattern ? value.toLowerCase() : value;
  const parts = Array.from(value.toLowerCase().matchAll(/(\d+)(\D?)/g));
  return String(
    parts.reduce((sum, [, count, unit = '']) => sum + Number(count) * (UNIT_SECONDS[unit] ?? 1), 0),
  );
}

function localUser(): string {
  try {
    return userInfo().username;
  } catch {
    throw new UsageError('this process has no user name to log in with. Write user@host');
  }
}

export function flagSettings(destination: string, options: string[]): SshSettings {
  const { username, host, port, isUrl } = parseSshDestination(destination);
  const settings = new Map<string, string[]>([['host', [host]]]);
  const fallBack = (keyword: string, ...values: string[]): void => {
    if (!settings.has(keyword)) settings.set(keyword, values);
  };

  if (port !== undefined && !isUrl) fallBack('port', String(port));
  for (const option of options) {
    const [, name = '', written = ''] = /^(\w+)=(.*)$/s.exec(option) ?? [];
    const keyword = name.toLowerCase();
    const value = normalise(keyword, written);
    if (REPEATABLE.includes(keyword)) settings.set(keyword, [...(settings.get(keyword) ?? []), value]);
    else if (!RAW.includes(keyword) || !RAW.some((rival) => settings.has(rival))) fallBack(keyword, value);
  }
  fallBack('hostname', host.toLowerCase());
  fallBack('port', String(port ?? 22));
  if (!settings.has('user')) fallBack('user', username ?? localUser());
  const own = (name: string): string => join(homeFolder(), '.ssh', name);
  fallBack(
    'identityfile',
    ...['id_rsa', 'id_ecdsa', 'id_ed25519'].map((name) => own(name).replaceAll('%', '%%')),
  );
  fallBack('userknownhostsfile', `${own('known_hosts')} ${own('known_hosts2')}`);
  fallBack('globalknownhostsfile', '/etc/ssh/ssh_known_hosts /etc/ssh/ssh_known_hosts2');
  return settings;
}
