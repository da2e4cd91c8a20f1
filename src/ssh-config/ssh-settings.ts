import { checkArray, checkObject, checkSignal, checkString, configError, optional } from '../core/check.js';
import { finalStatusOf, spawnForAnswer } from '../core/child-process.js';
import { boundedWait } from '../core/time/deadline.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { clip, formatMs } from '../core/text.js';
import { parseSshDestination } from './destination.js';

/** What `ssh -G` prints: each keyword in lower case, with one value for each of its lines. */
export type SshSettings = ReadonlyMap<string, readonly string[]>;

export interface SshSettingsOptions {
  /** ssh's `-F`. Default: the user's and the system's files. */
  configFile?: string;
  /** ssh's `-o`, each as `"Key=Value"`. The first value of a key wins. */
  options?: string[];
  signal?: AbortSignal;
}

/** `Match exec` runs any program, and CanonicalizeHostname asks DNS. */
const DEADLINE_MS = 30_000;
const MAX_OUTPUT_LENGTH = 1024 * 1024;

const NO_ACCOUNT = 'ssh does not run under a uid that has no account';

/** Why `sshSettings` could not ask ssh at all, if that is what this error is. */
export function whyNoSsh(error: unknown): string | undefined {
  const code = codeOf((error as Error | undefined)?.cause);
  if (code === 'ENOUSER') return NO_ACCOUNT;
  // A missing ssh fails this way too, if the PATH has a folder that this user may not search.
  if (code === 'EACCES') return 'the PATH has no ssh that this user may run';
  return code === 'ENOENT' ? 'ssh is not on the PATH' : undefined;
}

export const SETTINGS_OPTIONS = ['configFile', 'options', 'signal'] as const;

export function checkSettingsOptions(
  given: Partial<Record<keyof SshSettingsOptions, unknown>>,
): SshSettingsOptions {
  return {
    configFile: optional('configFile', given.configFile, checkArgument),
    options: optional('options', given.options, (name, value) => checkArray(name, value, checkArgument)),
    signal: optional('signal', given.signal, checkSignal),
  };
}

function checkArgument(name: string, value: unknown): string {
  const text = checkString(name, value);
  if (/[\0\r\n]/.test(text)) throw configError(`${name} holds a line break or a NUL`, undefined, name);
  return text;
}

/** Asks the installed `ssh` what its configuration says of a destination. It connects to nothing. */
export async function sshSettings(destination: string, options?: SshSettingsOptions): Promise<SshSettings> {
  const given = checkSettingsOptions(checkObject('the options of sshSettings', options, SETTINGS_OPTIONS));
  const { username, host, port, isUrl } = parseSshDestination(destination);
  const portFlag = port === undefined ? [] : ['-p', String(port)];
  // ssh lets options win over a destination's user and a URL's port. It has no host:port, so there we choose.
  const output = await runSsh(destination, given.signal, [
    '-GT',
    ...(given.configFile === undefined ? [] : ['-F', given.configFile]),
    ...(isUrl ? [] : portFlag),
    ...(given.options ?? []).flatMap((option) => ['-o', option]),
    ...(isUrl ? portFlag : []),
    ...(username === undefined ? [] : ['-l', username]),
    '--',
    host,
  ]);

  // Older versions leave this line out.
  const settings = new Map<string, string[]>([['host', [host]]]);
  for (const [, keyword = '', value = ''] of output.matchAll(/^(?!host )(\w+) (.*)$/gm)) {
    settings.set(keyword.toLowerCase(), [...(settings.get(keyword.toLowerCase()) ?? []), value]);
  }
  if (!settings.has('hostname')) throw configError(`${destination}: ssh -G gave no HostName. Is it OpenSSH?`);
  return settings;
}

function runSsh(name: string, signal: AbortSignal | undefined, args: string[]): Promise<string> {
  const hang = `${name}: ssh -G gave no answer within ${formatMs(DEADLINE_MS)}. Does a Match exec hang?`;
  return boundedWait({
    signal,
    defaultMs: DEADLINE_MS,
    late: () => new TunnelError('timeout', hang, { phase: 'resolve', host: name }),
    start(resolve, reject) {
      const fail = (problem: string, cause?: Error): void =>
        reject(configError(`${name}: ${problem}`, cause));
      const { child, stop } = spawnForAnswer('ssh', args, {
        stdio: ['ignore', 'pipe', 'pipe'],
        windowsHide: true,
      });
      child.on('error', (error) => {
        const missing =
          "no ssh is on the PATH, and only ssh can read ssh's configuration. Install the OpenSSH client";
        fail(codeOf(error) === 'ENOENT' ? missing : `cannot run ssh: ${messageOf(error)}`, error);
      });
      // A child that did not start may have no pipes.
      const { pid, stdout, stderr } = child;
      if (pid === undefined || !stdout || !stderr) return stop;
      const output = { stdout: '', stderr: '' };
      const finish = (): void => {
        const status = finalStatusOf(child);
        if (status === undefined) return;
        const said = output.stderr.trim().replace(/\s*\n/g, '; ') || `it ended with ${status}`;
        // After a success stderr is not awaited: a daemon that a Match exec started may hold it for ever.
        if (status === 0) resolve(output.stdout);
        else if (!stderr.readableEnded) return;
        else if (!said.startsWith('No user exists'))
          fail(`ssh refuses its configuration: ${clip(said, 500)}`);
        else
          fail(`${NO_ACCOUNT}. Add one to /etc/passwd`, Object.assign(new Error(said), { code: 'ENOUSER' }));
      };
      child.on('exit', finish);
      for (const stream of ['stdout', 'stderr'] as const) {
        child[stream]?.on('end', finish);
        child[stream]?.setEncoding('utf8').on('data', (text: string) => {
          output[stream] += text;
          if (output[stream].length > MAX_OUTPUT_LENGTH) fail('ssh -G printed over 1 MiB');
        });
      }
      return () => {
        stop();
        stderr.destroy();
      };
    },
  });
}

/** A keyword's one value. `none` is ssh's word for no value. */
export function valueOf(settings: SshSettings, keyword: string): string | undefined {
  const value = settings.get(keyword)?.[0];
  return value?.toLowerCase() === 'none' ? undefined : value;
}

export function minRsaBitsOf(settings: SshSettings): number {
  return Number(valueOf(settings, 'requiredrsasize') ?? 0);
}

/** ssh prints some switches as yes and no, and others as true and false. */
export function isOn(settings: SshSettings, keyword: string, fallback = false): boolean {
  const value = valueOf(settings, keyword);
  return value === undefined ? fallback : !/^(no|false|off)$/i.test(value);
}
