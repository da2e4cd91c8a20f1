import { parseBind, parseForward, parseTarget } from './forward-spec.js';
import type { Bind, Endpoint, Forward, ForwardFlag } from './forward-spec.js';
import type { Verbosity } from '../output/report.js';
import { parseSshOption, quote, unquote, type SshOption } from './ssh-options.js';
import { UsageError } from './usage-error.js';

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
  status?: Bind;
  tunnels?: { min: number; max?: number };
  verbosity?: Verbosity;
  json: boolean;
  target?: Endpoint;
}

interface Flag {
  takesValue?: true;
  only?: 'run' | 'check';
  apply(args: Arguments, value: string): unknown;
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
const forward = (flag: ForwardFlag): Flag => ({
  takesValue: true,
  only: 'run',
  apply: (args, value) => args.forwards.push(parseForward(flag, value)),
});
const alwaysSo: Flag = { apply: () => undefined };
const help: Flag = { apply: (args) => (args.command = 'help') };
const version: Flag = { apply: (args) => (args.command = 'version') };

const FLAGS: Record<string, Flag | undefined> = {
  '-L': forward('-L'),
  '-R': forward('-R'),
  '-D': forward('-D'),
  '-i': option('identityfile'),
  '-l': option('user'),
  '-p': option('port', checkPort),
  '-J': option('proxyjump', checkJumps),
  '-c': option('ciphers'),
  '-m': option('macs'),
  '-4': setting('addressfamily', 'inet'),
  '-6': setting('addressfamily', 'inet6'),
  '-g': setting('gatewayports', 'yes'),
  '-o': { takesValue: true, apply: addOption },
  '-F': { takesValue: true, apply: (args, value) => (args.configFile = value) },
  '-M': { takesValue: true, apply: checkMonitorPort },
  '-N': alwaysSo,
  '-T': alwaysSo,
  '-n': alwaysSo,
  '-a': alwaysSo,
  '-k': alwaysSo,
  '-x': alwaysSo,
  '-q': { apply: (args) => (args.verbosity = 'quiet') },
  '-v': {
    apply: (args) => (args.verbosity = /verbose|debug/.test(args.verbosity ?? '') ? 'debug' : 'verbose'),
  },
  '-h': help,
  '--help': help,
  '-V': version,
  '--version': version,
  '--http-connect': {
    takesValue: true,
    only: 'run',
    apply: (args, value) => {
      const listen = parseBind('--http-connect', value);
      args.forwards.push({ label: `--http-connect ${value}`, side: 'local', listen, to: 'http-connect' });
    },
  },
  '--insecure-open-proxy': { only: 'run', apply: (args) => (args.insecureOpenProxy = true) },
  '--status': {
    takesValue: true,
    only: 'run',
    apply: (args, value) => (args.status = parseBind('--status', value)),
  },
  '--tunnels': {
    takesValue: true,
    only: 'run',
    apply: (args, value) => (args.tunnels = parseTunnels(value)),
  },
  '--json': { only: 'check', apply: (args) => (args.json = true) },
  '--target': {
    takesValue: true,
    only: 'check',
    apply: (args, value) => (args.target = parseTarget('--target', value)),
  },
};

/** As `createPool` allows. */
const MAX_TUNNELS = 64;
const NO_SESSION = 'tunnelpool opens no session. Leave it out';
const CURES: Record<string, string | undefined> = {
  '-f': 'tunnelpool stays in the foreground. Run it under a service manager, or with nohup and &',
  '-C': 'tunnelpool does not compress. Leave it out',
  '-E': 'tunnelpool logs to stderr. Redirect that',
  '-S': 'tunnelpool has no control socket. Leave it out',
  '-A': NO_SESSION,
  '-t': NO_SESSION,
  '-X': NO_SESSION,
  '-Y': NO_SESSION,
};

function checkPort(value: string): string {
  if (/^\d{1,5}$/.test(value) && Number(value) >= 1 && Number(value) <= 65535) return value;
  throw new UsageError(`-p ${value}: expected a port from 1 to 65535`);
}

function parseTunnels(value: string): Arguments['tunnels'] {
  const [min = 0, max] = /^\d+(:\d+)?$/.test(value) ? value.split(':').map(Number) : [];
  if (min >= 1 && (max ?? min) >= min && (max ?? min) <= MAX_TUNNELS) return { min, max };
  throw new UsageError(
    `--tunnels ${value}: expected MIN or MIN:MAX, from 1 to ${MAX_TUNNELS}, with MIN no larger than MAX`,
  );
}

/** ssh would drop whatever follows a space, and so skip hops. */
function checkJumps(value: string): string {
  if (!/\s/.test(value)) return value;
  throw new UsageError(`-J ${value}: expected host[,host]..., with no space`);
}

function checkMonitorPort(_args: Arguments, value: string): void {
  if (value === '0') return;
  throw new UsageError(
    `-M ${value} is not supported: tunnelpool pings through the tunnel itself. Leave it out`,
  );
}

function addOption(args: Arguments, text: string): void {
  const parsed = parseSshOption(text);
  if (!parsed) return;
  const flag = FORWARD_OPTIONS[parsed.keyword];
  if (flag) args.forwards.push(parseForward(flag, unquote(parsed.value).join(':'), `-o ${text}`));
  else args.options.push(parsed);
}

/** As getopt reads them, and as in ssh, flags may also follow a destination. */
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
    json: false,
  };

  /** Returns whether the flag took a value. */
  const apply = (name: string, attached: string | undefined): boolean => {
    const flag = FLAGS[name];
    if (!flag) throw new UsageError(`${name} is not supported: ${CURES[name] ?? 'see tunnelpool --help'}`);
    if (flag.only && flag.only !== command) {
      throw new UsageError(
        `${name} ${flag.only === 'check' ? 'belongs' : 'does not belong'} to tunnelpool check`,
      );
    }
    const value = flag.takesValue ? (attached ?? rest.shift()) : '';
    if (value === undefined || (flag.takesValue && value === ''))
      throw new UsageError(`${name} needs a value`);
    flag.apply(args, value);
    return flag.takesValue ?? false;
  };
  const addDestination = (destination: string): void => {
    if (args.destinations.includes(destination)) throw new UsageError(`${destination} is given twice`);
    if (args.destinations.length > 0 && /^[^@]*(\s|^\.*\/)/.test(destination)) {
      throw new UsageError(`"${destination}" is no destination, and tunnelpool runs no remote command`);
    }
    if (args.destinations.push(destination) === 1) args.optionsBefore = args.options.length;
  };

  for (let word = rest.shift(); word !== undefined; word = rest.shift()) {
    if (word === '--') {
      rest.splice(0).forEach(addDestination);
    } else if (word.startsWith('--')) {
      const [, name = '', value] = /^([^=]*)(?:=(.*))?$/s.exec(word) ?? [];
      if (!apply(name, value) && value !== undefined) throw new UsageError(`${name} takes no value`);
    } else if (/^-./.test(word)) {
      for (let at = 1; at < word.length; at++) {
        if (apply(`-${word.charAt(at)}`, word.slice(at + 1) || undefined)) break;
      }
    } else addDestination(word);
    if (args.command !== command) return args;
  }
  if (args.destinations.length === 0) throw new UsageError('no destination is given. See tunnelpool --help');
  if (command === 'check' && args.forwards[0]) {
    throw new UsageError(`${args.forwards[0].label} does not belong to tunnelpool check`);
  }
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
