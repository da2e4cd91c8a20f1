// The check that guards the released API, against changes planted in the released reports.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { breaksIn } from '../../.ci/compatibility.js';

const POOL_DIAL = /(?<=interface TunnelPool [^]*)dial\(to: Address, options\?: DialOptions\).*/;
const inside = (name) => new RegExp(`(?<=interface ${name} .*\n)`);
const alias = (name) => new RegExp(`(?<=type ${name} = )`);

/** What to replace, with what, and in which report. */
const additions = {
  'an optional option': [inside('PoolOptions'), 'lazy?: boolean;\n'],
  'an optional option of a dial': [inside('DialOptions'), 'priority?: number;\n'],
  'a field of a result': [inside('HostStatus'), 'bytes: number;\n'],
  'a method of the pool': [inside('TunnelPool'), 'pause(): void;\n', '-metrics'],
  'an export': ['export function createSocket', 'export function more(): void;\n$&'],
  'an event': [inside('PoolEvents'), 'drain: { host: string };\n'],
  'a wider parameter': [
    POOL_DIAL,
    'dial(to: Address, options?: DialOptions & { hosts?: string[] }): Promise<TunnelSocket>;',
  ],
  'a parameter that takes more than the pool': ['(pool: TunnelPool', '$& | { id: string }', '-metrics'],
  'an optional parameter': ['status()', 'status(name?: string)'],
  'an overload': [POOL_DIAL, 'dial(port: number): Promise<TunnelSocket>;\n$&'],
  'a kind of credential': [alias('Credential'), '{ token: string } | '],
  'a required option made optional': ['hosts: Host[];', 'hosts?: Host[];'],
  'an array that may be read-only': ['update(hosts: Host[])', 'update(hosts: readonly Host[])'],
  'a disposable listener': ['interface Listener', '$& extends AsyncDisposable'],
  'a disposable listener of a proxy': ['interface Listener', '$& extends AsyncDisposable', '-proxy'],
  'a forgotten type that is exported': [/^type Reason/m, 'export $&'],
  'a forgotten type with a new name': [/WindowLimits/g, 'Windows'],
};

/** What the check must say, and then as above. */
const breaks = {
  'a removed function': ['createSocket: is gone', /export function createSocket.*/, ''],
  'a type that is no longer exported': ['HostState: is gone', 'export type HostState', 'type HostState'],
  'a removed method': ['.ping: is gone', /ping\(\).*/, ''],
  'a removed method of a class': ['.destroySoon: is gone', /destroySoon\(\).*/, ''],
  'a removed option': ['.jitter: is gone', 'jitter?: number;', ''],
  'a removed optional result': ['.rttMs: is gone', 'rttMs?: number;', ''],
  'a removed event': ['.attempt: is gone', 'attempt: {', 'attempted: {'],
  'a removed overload': ['.connect(', /connect\(port: number.*/, ''],
  'a removed parameter': ['(options): is gone', 'knownHosts(options?: KnownHostsOptions)', 'knownHosts()'],
  'a removed base': ['asyncDispose', 'extends Remote, AsyncDisposable', 'extends Remote'],
  'an option made required': ['.hedgeMs: is no longer optional', 'hedgeMs?:', 'hedgeMs:'],
  'a parameter made required': ['requires more', 'options?: ConnectOptions', 'options: ConnectOptions'],
  'a new required option': ['.zone: is new and required', inside('PoolOptions'), 'zone: string;\n'],
  'a new required method of a dialer': ['.id: is new and required', inside('Dialer'), 'id(): 1;\n', '-http'],
  'a narrowed parameter': ['.update(hosts)', 'update(hosts: Host[])', 'update(hosts: string[])'],
  'a narrowed union': ['.stdin: no longer includes Buffer', 'stdin?: string | Buffer', 'stdin?: string'],
  'a narrowed result of a callback': ['.keyTypes()', /(?<=keyTypes.*)string\[\] \| /, ''],
  'a widened result': ['.ping(): may now be null', 'Promise<number>', 'Promise<number | null>'],
  'a result that may be no pool': [
    'createPool(): may now be string',
    /(?<=createPool.*): TunnelPool/,
    '$& | string',
  ],
  'a parameter that takes no pool': [
    'no longer includes TunnelPool',
    '(pool: TunnelPool',
    '(pool: string | number',
    '-metrics',
  ],
  'a result that is any': ['.stdout: was string, and is any', 'stdout: string', 'stdout: any'],
  'a result made optional': ['.since: may now be undefined', 'since: Date', 'since?: Date'],
  'a widened field of an event': ['.ms: may now be string', /(?<= )ms: number;/, 'ms: number | string;'],
  'a field made read-only': ['.bytesRead: is now read-only', 'bytesRead:', 'readonly $&'],
  'a new state': ['may now be "idle"', alias('HostState'), "'idle' | "],
  'a new phase': ['may now be "proxy"', alias('Phase'), "'proxy' | "],
  'a new reason': ['may now be "busy"', alias('Reason'), "'busy' | "],
  'a removed reason': ['no longer includes "unhealthy"', " | 'unhealthy'", ''],
};

function planted([pattern, replacement, entry = '']) {
  const path = join(import.meta.dirname, `../../.ci/api/released/tunnelpool${entry}.api.md`);
  const before = readFileSync(path, 'utf8');
  const after = before.replace(pattern, replacement);
  if (after === before) throw new Error(`${path} has no ${pattern}`);
  return [before, after];
}

const changes = [...Object.values(additions), ...Object.values(breaks).map(([, ...change]) => change)];
const found = breaksIn(changes.map(planted));
const foundFor = (name) => found[Object.keys({ ...additions, ...breaks }).indexOf(name)];

t.test('an addition passes', async (t) => {
  for (const name of Object.keys(additions)) t.strictSame(foundFor(name), [], name);
});

t.test('what is gone or narrowed fails, and is named', async (t) => {
  for (const [name, [said]] of Object.entries(breaks)) t.match(foundFor(name).join('\n'), said, name);
});

t.test('a report that does not compile is refused', async (t) => {
  t.throws(() => breaksIn([planted(['since: Date', 'since: Day'])]), /Cannot find name 'Day'/);
});
