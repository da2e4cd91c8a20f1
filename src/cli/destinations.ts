// From the command line to hosts.
import { existsSync } from 'node:fs';
import { isIP } from 'node:net';
import { join } from 'node:path';
import { isatty } from 'node:tty';
import createDebug from 'debug';
import type { HostOptions, TunnelPool } from '../index.js';
import { type ResolveHostOptions, sshSettings, type SshSettings } from '../ssh-config/index.js';
import { resolveHostIn } from '../ssh-config/resolve-host.js';
import { isOn, whyNoSsh } from '../ssh-config/ssh-settings.js';
import { homeFolder } from '../core/ssh-folder.js';
import { optionsFor, type Arguments } from './args/arguments.js';
import { flagSettings, optionsForJumps } from './args/flag-settings.js';
import { checkNoCommand } from './args/remote-command.js';
import { ignoredVariables } from './autossh-environment.js';
import { report, type Verbosity } from './output/report.js';
import { terminal } from './output/terminal.js';
import { bannerPrinter, type Prompts, whyNoPrompt } from './prompts.js';
import { UsageError } from './args/usage-error.js';

/** A person may have to follow a link in the banner, or approve the login on a phone. */
const ATTENDED_LOGIN_MS = 120_000;

/** `createDebug.enable` overwrites this variable. */
const USERS_DEBUG = process.env.DEBUG ?? '';

export interface Destination {
  /** As written, and the host's name in the pool. */
  name: string;
  host: HostOptions;
  settings: SshSettings;
}

function noteUnreadConfiguration(configFile: string | undefined, why: string): void {
  if (configFile === 'none' || configFile === '/dev/null') return;
  if (configFile !== undefined) throw new UsageError(`-F ${configFile} needs ssh, and ${why}`);
  const own = join(homeFolder(), '.ssh', 'config');
  if (existsSync(own)) report.warn(`${own} is not read, because ${why}`);
}

async function resolve(name: string, args: Arguments, shared: ResolveHostOptions): Promise<Destination> {
  const options = optionsFor(args, name);
  let own: SshSettings | undefined;
  // With stderr elsewhere the command outlives a hang-up, which would end a ProxyCommand that shared its terminal.
  const sharesTerminal = terminal() !== undefined && isatty(2);
  const host = await resolveHostIn({ sharesTerminal, whyNoPrompt: whyNoPrompt() }, name, {
    ...shared,
    options,
    // The destination is read first, and its jump hosts after it.
    async readSettings(destination, given) {
      const settings = await sshSettings(destination, given).catch((error: unknown) => {
        const why = whyNoSsh(error);
        if (why === undefined) throw error;
        noteUnreadConfiguration(given.configFile, why);
        // The question for ssh's own defaults has no options, and gains none.
        if (!given.options) return flagSettings(destination, []);
        return flagSettings(destination, [...given.options, ...(own ? optionsForJumps(options) : [])]);
      });
      if (!own && !args.verbosity) setVerbosity(verbosityOf(settings));
      own ??= settings;
      return settings;
    },
  });
  const settings = own ?? new Map<string, string[]>();
  if (shared.askPrompt && !isOn(settings, 'batchmode'))
    host.deadlines = { ...host.deadlines, authMs: ATTENDED_LOGIN_MS };
  // A ProxyCommand may be asking on the terminal, where we cannot see it.
  const first = (host.jump?.[0] as HostOptions | undefined) ?? host;
  if (sharesTerminal && first.via && !isOn(settings, 'batchmode'))
    first.deadlines = { versionMs: ATTENDED_LOGIN_MS, ...first.deadlines };
  return { name, host: { ...host, resume: args.resume, onBanner: bannerPrinter(settings) }, settings };
}

function verbosityOf(settings: SshSettings): Verbosity | undefined {
  const level = settings.get('loglevel')?.[0]?.toLowerCase() ?? '';
  // ERROR is what people set to hush ssh's banners. They still want to hear of a tunnel that is down.
  if (/^(quiet|silent|fatal)$/.test(level)) return 'quiet';
  if (/^debug[23]$/.test(level)) return 'debug';
  return /^(verbose|debug1?)$/.test(level) ? 'verbose' : undefined;
}

function setVerbosity(verbosity: Verbosity | undefined): void {
  if (verbosity === undefined || verbosity === report.verbosity) return;
  if (verbosity === 'debug') createDebug.enable('tunnelpool:*');
  else if (report.verbosity === 'debug') createDebug.enable(USERS_DEBUG);
  report.verbosity = verbosity;
}

export async function resolveDestinations(
  args: Arguments,
  prompts: Prompts,
  stop: AbortSignal,
): Promise<Destination[]> {
  setVerbosity(args.verbosity);
  const failed = new AbortController();
  const signal = AbortSignal.any([failed.signal, stop]);
  // One askPassphrase for all, so that a key which several destinations share is asked about once.
  const shared: ResolveHostOptions = {
    ...prompts,
    configFile: args.configFile,
    onWarning: (message) => report.warn(message),
    signal,
  };
  try {
    await checkNoCommand(args.destinations, args.configFile, signal);
    const destinations = await Promise.all(args.destinations.map((name) => resolve(name, args, shared)));
    // A reload may have taken a LogLevel away.
    if (!args.verbosity && !destinations.some(({ settings }) => verbosityOf(settings)))
      setVerbosity('normal');
    // This waits for the configuration, whose LogLevel may hush it.
    const ignored = [...new Set(args.ignored), ...(args.command === 'run' ? ignoredVariables() : [])];
    if (ignored.length > 0) report.warn(`ignoring ${ignored.join(', ')}`);
    return destinations;
  } catch (error) {
    // Ends the `ssh -G` of each other destination.
    failed.abort(error);
    throw error;
  }
}

/**
 * In `host myscript`, ssh sees a command where we see a second destination. So if a later word that nothing marks as
 * a host cannot be found at its first attempt, this says how it was read. -q does not hush it.
 */
export function explainStrayWords(pool: TunnelPool, destinations: Destination[]): void {
  const doubted = new Map(
    destinations
      .slice(1)
      .filter(({ name, host }) => name.toLowerCase() === host.host.toLowerCase() && !isIP(name))
      .map(({ name, host }) => [name, host]),
  );
  pool.on('state', ({ host: name, to, error }) => {
    const host = doubted.get(name);
    if (!host || to === 'connecting') return;
    doubted.delete(name);
    // Behind a proxy, a name that does not exist looks like any other failure to connect.
    const isProxied = Boolean(host.jump ?? host.via);
    if (error?.phase !== 'resolve' && !(isProxied && error?.reason === 'unreachable')) return;
    report.alert(
      `warning: "${name}" was taken as another destination, and cannot be reached. ` +
        'tunnelpool runs no remote command: if it is one, leave it out',
    );
  });
}
