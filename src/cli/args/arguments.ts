import type { Endpoint } from '../../core/address.js';
import { MAX_TIMER_MS } from '../../core/check.js';
import { messageOf } from '../../core/errors.js';
import { createPool } from '../../index.js';
import { LACKING } from '../../ssh-config/keywords.js';
import { parseBind, parseForward, parseTarget, portOf } from './forward-spec.js';
import type { Bind, Forward, ForwardFlag } from './forward-spec.js';
import { report, type Verbosity } from '../output/report.js';
import { checkDestinationWords, splitSleep } from './remote-command.js';
import { parseSshOption, quote, unquote, type SshOption } from './ssh-options.js';
import { UsageError } from './usage-error.js';

export interface Probe {
  /** As the user wrote it. */
  label: string;
  target: Endpoint;
}

export interface Arguments {
  command: 'run' | 'check' | 'help' | 'version';
  destinations: string[];
  /** Every connection flag, as the option that it stands for, in order. */
  options: SshOption[];
  /** How many of `options` stood before the first destination. */
  optionsBefore: number;
  configFile?: string;
  forwards: Forward[];
  insecureOpenProxy: boolean;
  /** Any destination will do for a target such as localhost. */
  replicas: boolean;
  background: boolean;
  logFile?: string;
  /** What has no effect, as the warning names it. */
  ignored: string[];
  status?: Bind;
  probes: Probe[];
  drainMs?: number;
  tunnels?: { min: number; max?: number };
  resume?: { forMs?: number };
  verbosity?: Verbosity;
  json: boolean;
  target?: Endpoint;
}

interface Flag {
  takesValue?: true;
  only?: 'run' | 'check';
  apply(args: Arguments, value: string, name: string): unknown;
}

const FORWARD_OPTIONS: Record<string, ForwardFlag | undefined> = {
  localforward: '-L',
  remoteforward: '-R',
  dynamicforward: '-D',
};

const option = (keyword: string, format = quote): Flag => ({
  takesValue: true,
  apply: (args, value) => args.options.push({ keyword, value: format(value) }),
});
const setting = (keyword: string, value: string): Flag => ({
  apply: (args) => args.options.push({ keyword, value }),
});
const ofRun = (apply: Flag['apply']): Flag => ({ takesValue: true, only: 'run', apply });
const forward = (flag: ForwardFlag): Flag =>
  ofRun((args, value) => args.forwards.push(parseForward(flag, value)));
const each = (names: string, flag: Flag): Record<string, Flag> =>
  Object.fromEntries(names.split(' ').map((name) => [name, flag]));
const ignoredUnlessNone: Flag = {
  takesValue: true,
  apply: (args, value, name) => value === 'none' || args.ignored.push(name),
};
const refused = (reason: string, takesValue?: true): Flag => ({
  takesValue,
  apply(_args, _value, name) {
    throw new UsageError(`${name} is not supported: ${reason}`);
  },
});
const unknown = refused('see tunnelpool --help');

const FLAGS: Record<string, Flag | undefined> = {
  '-L': forward('-L'),
  '-R': forward('-R'),
  '-D': forward('-D'),
  '-i': option('identityfile'),
  '-l': option('user'),
  '-p': option('port', (value) => String(portOf(`-p ${value}`, value, 1))),
  '-J': option('proxyjump', checkJumps),
  '-b': option('bindaddress'),
  '-P': option('tag'),
  '-c': option('ciphers'),
  '-m': option('macs'),
  '-4': setting('addressfamily', 'inet'),
  '-6': setting('addressfamily', 'inet6'),
  '-g': setting('gatewayports', 'yes'),
  '-o': { takesValue: true, apply: addOption },
  '-F': { takesValue: true, apply: (args, value) => (args.configFile = value) },
  '-f': { only: 'run', apply: (args) => (args.background = true) },
  '-E': ofRun((args, value) => (args.logFile = value)),
  '-M': { takesValue: true, apply: ignoreMonitorPort },
  ...each('-N -T -n -a -k -x', { apply: () => undefined }),
  ...each('-2 -A -C -K -t -X -Y -y', { apply: (args, _value, name) => args.ignored.push(name) }),
  ...each('-e -S', ignoredUnlessNone),
  '-1': refused('tunnelpool speaks only version 2 of SSH'),
  '-B': refused(LACKING.BindInterface, true),
  '-G': refused('run ssh -G'),
  '-I': refused(LACKING.PKCS11Provider, true),
  '-O': refused('tunnelpool has no control socket. Stop it with SIGTERM', true),
  '-Q': refused('run ssh -Q', true),
  '-s': refused(LACKING.RemoteCommand),
  '-W': refused('tunnelpool does not forward its stdin. Use -L', true),
  '-w': refused(LACKING.Tunnel, true),
  '-q': { apply: (args) => (args.verbosity = 'quiet') },
  '-v': {
    apply: (args) => (args.verbosity = /verbose|debug/.test(args.verbosity ?? '') ? 'debug' : 'verbose'),
  },
  ...each('-h --help', { apply: (args) => (args.command = 'help') }),
  ...each('-V --version', { apply: (args) => (args.command = 'version') }),
  '--http-connect': ofRun((args, value, name) => {
    const listen = parseBind(name, value);
    args.forwards.push({ label: `${name} ${value}`, side: 'local', listen, to: 'http-connect' });
  }),
  '--insecure-open-proxy': { only: 'run', apply: (args) => (args.insecureOpenProxy = true) },
  '--replicas': { only: 'run', apply: (args) => (args.replicas = true) },
  '--status': ofRun((args, value, name) => (args.status = parseBind(name, value))),
  '--probe': ofRun((args, value, name) =>
    args.probes.push({ label: `${name} ${value}`, target: parseTarget(name, value) }),
  ),
  '--drain': ofRun((args, value, name) => (args.drainMs = parseSeconds(name, value, 0))),
  '--log-format': { takesValue: true, apply: (_args, value) => setLogFormat(value) },
  '--tunnels': ofRun((args, value) => (args.tunnels = parseTunnels(value))),
  '--resume': { apply: (args) => (args.resume ??= {}) },
  '--resume-for': {
    takesValue: true,
    apply: (args, value, name) => (args.resume = { forMs: parseSeconds(name, value, 1) }),
  },
  '--json': { only: 'check', apply: (args) => (args.json = true) },
  '--target': {
    takesValue: true,
    only: 'check',
    apply: (args, value, name) => (args.target = parseTarget(name, value)),
  },
};

function parseSeconds(flag: string, value: string, least: number): number {
  const [seconds, most] = [Number(value), Math.floor(MAX_TIMER_MS / 1000)];
  if (/^\d+$/.test(value) && seconds >= least && seconds <= most) return seconds * 1000;
  throw new UsageError(`${flag} ${value}: expected a number of seconds, from ${least} to ${most}`);
}

/** It applies at once, so that the errors of this very command line are in that format. */
function setLogFormat(value: string): void {
  if (value !== 'text' && value !== 'json')
    throw new UsageError(`--log-format ${value}: expected text or json`);
  report.setFormat(value);
}

function parseTunnels(value: string): Arguments['tunnels'] {
  if (!/^\d+(:\d+)?$/.test(value)) throw new UsageError(`--tunnels ${value}: expected MIN or MIN:MAX`);
  const [min = 0, max] = value.split(':').map(Number);
  try {
    // The limits are the library's. A pool with no hosts opens nothing.
    void createPool({ hosts: [], tunnels: { min, max } }).close();
  } catch (error) {
    throw new UsageError(`--tunnels ${value}: ${messageOf(error)}`);
  }
  return { min, max };
}

/** ssh would drop whatever follows a space, and so skip hops. */
function checkJumps(value: string): string {
  if (!/\s/.test(value.trim())) return value.trim();
  throw new UsageError(`-J ${value}: expected host[,host]..., with no space`);
}

/** autossh tests the connection through this port. tunnelpool pings through the tunnel itself. */
function ignoreMonitorPort(args: Arguments, value: string): void {
  if (!/^\d+(:\d+)?$/.test(value)) {
    throw new UsageError(
      `-M ${value}: expected port[:echo_port], as in autossh. ssh's own -M is not supported`,
    );
  }
  if (value !== '0') args.ignored.push(`-M ${value}`);
}

function addOption(args: Arguments, text: string): void {
  const parsed = parseSshOption(text);
  if (!parsed) return;
  if ('ignored' in parsed) {
    args.ignored.push(parsed.ignored);
    return;
  }
  const flag = FORWARD_OPTIONS[parsed.keyword];
  if (flag) args.forwards.push(parseForward(flag, unquote(parsed.value).join(':'), `-o ${text}`));
  else if (parsed.keyword !== 'forkafterauthentication') args.options.push(parsed);
  else if (/^"?(yes|true)"?$/i.test(parsed.value)) args.background = true;
  else if (!/^"?(no|false)"?$/i.test(parsed.value)) throw new UsageError(`-o ${text}: expected yes or no`);
}

/** As getopt reads them, and as in ssh, flags may also follow a destination. The error lists every problem. */
export function parseArguments(argv: readonly string[]): Arguments {
  const command = argv[0] === 'check' ? 'check' : 'run';
  const rest = argv.slice(command === 'check' ? 1 : 0);
  const args: Arguments = {
    command,
    destinations: [],
    options: [],
    optionsBefore: 0,
    forwards: [],
    insecureOpenProxy: false,
    replicas: false,
    background: false,
    ignored: [],
    probes: [],
    json: false,
  };

  const problems = new Set<string>();
  const noteProblem = (step: () => void): void => {
    try {
      step();
    } catch (error) {
      if (!(error instanceof UsageError)) throw error;
      problems.add(error.message);
    }
  };

  /** Returns whether the flag took a value. */
  const apply = (name: string, attached: string | undefined): boolean => {
    const flag = FLAGS[name] ?? unknown;
    const value = flag.takesValue ? (attached ?? rest.shift() ?? '') : '';
    if (flag.only && flag.only !== command) {
      problems.add(`${name} ${flag.only === 'check' ? 'belongs' : 'does not belong'} to tunnelpool check`);
    } else if (flag.takesValue && value === '') problems.add(`${name} needs a value`);
    else noteProblem(() => flag.apply(args, value, name));
    return flag.takesValue ?? false;
  };
  const words: string[] = [];
  const addWord = (word: string): void => {
    // A name that is pasted, or read from a file, often has white space around it.
    if (words.push(word.trim()) === 1) args.optionsBefore = args.options.length;
  };

  for (let word = rest.shift(); word !== undefined; word = rest.shift()) {
    if (word === '--') {
      rest.splice(0).forEach(addWord);
    } else if (word.startsWith('--')) {
      const [, name = '', value] = /^([^=]*)(?:=(.*))?$/s.exec(word) ?? [];
      if (!apply(name, value) && value !== undefined && FLAGS[name]) problems.add(`${name} takes no value`);
    } else if (/^-./.test(word)) {
      for (let at = 1; at < word.length; at++) {
        if (apply(`-${word.charAt(at)}`, word.slice(at + 1) || undefined)) break;
      }
    } else addWord(word);
    if (args.command !== command && problems.size === 0) return args;
  }

  const { destinations, sleep } = splitSleep(words);
  args.destinations = destinations;
  if (sleep)
    args.ignored.push(`the remote command "${sleep}" (the tunnels stay open until you stop tunnelpool)`);
  noteProblem(() => checkDestinationWords(destinations));
  if (command === 'check' && args.forwards[0]) {
    problems.add(`${args.forwards[0].label} does not belong to tunnelpool check`);
  }
  if (args.probes[0] && !args.status && problems.size === 0) {
    problems.add(`${args.probes[0].label} needs --status, which serves /readyz`);
  }
  if (problems.size > 0) throw new UsageError(...problems);
  if (destinations.length === 0) throw new UsageError('no destination is given. See tunnelpool --help');
  return args;
}

/** The options for one destination. Its own user or port beats a flag, save where ssh decides otherwise. */
export function optionsFor(args: Arguments, destination: string): string[] {
  const isOwn = (keyword: string): boolean =>
    (keyword === 'user' && destination.includes('@')) ||
    (keyword === 'port' && /^ssh:\/\/.*:\d+\/?$/.test(destination));
  const firstToLose = args.destinations.length === 1 ? args.optionsBefore : 0;
  return args.options
    .filter(({ keyword }, index) => index < firstToLose || !isOwn(keyword))
    .map(({ keyword, value }) => `${keyword}=${value}`);
}
