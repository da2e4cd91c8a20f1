import { execFileSync, spawnSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import t from 'tap';
import { optionsFor, parseArguments } from '../../../dist/cli/args/arguments.js';
import { flagSettings } from '../../../dist/cli/args/flag-settings.js';
import { forwardsOf } from '../../../dist/cli/args/forward-spec.js';
import { sshSettings } from 'tunnelpool/ssh-config';
import { tunnelpool } from '../../fixtures/command.js';
import { freePort } from '../../fixtures/listen.js';
import { sshConfig } from '../../fixtures/ssh-client.js';

const configFile = sshConfig();
const parse = (line) => parseArguments(line.split(' '));
const meaning = (forwards) => forwards.map(({ side, listen, to }) => ({ side, listen, to }));

t.test('--help and --version exit 0, and wrong usage exits 2 with one line', async (t) => {
  const { version } = JSON.parse(readFileSync('package.json', 'utf8'));
  t.same(await tunnelpool(t, ['--version']).ended(), {
    exitCode: 0,
    stdout: `tunnelpool ${version}\n`,
    stderr: '',
  });
  t.match(await tunnelpool(t, ['check', '--help']).ended(), { exitCode: 0, stdout: /Usage:/ });
  for (const args of [[], ['check'], ['-F', '/no/such/file', 'db'], ['-F', configFile, 'a;b\x1b[2J']]) {
    const { exitCode, stdout, stderr } = await tunnelpool(t, args).ended();
    t.same([exitCode, stdout], [2, '']);
    t.match(stderr, /^tunnelpool: \P{Cc}+\n$/u);
  }
});

t.test('refuses by name what it lacks', async (t) => {
  const refusals = {
    '-N1 db': /^-1 is not supported/,
    '-B eth0 db': /^-B is not supported.*with -b$/,
    '-O exit db': /^-O is not supported.*SIGTERM$/,
    'check -f db': /^-f does not belong/,
    '-W db:22 db': /^-W is not supported/,
    '--frob db': /^--frob is not supported/,
    '-M -S ctl db': /^-M -S: expected port/,
    '-o CheckHostIP=yes db': /CheckHostIP=yes is not supported/,
    '-o VerifyHostKeyDNS=ask db': /VerifyHostKeyDNS=ask is not supported/,
    '-o KnownHostsCommand=/bin/keys db': /only against known_hosts/,
    '-o RemoteCommand=reboot db': /runs no remote command/,
    '-o constructor=1 db': /constructor is not supported/,
    '-o ForkAfterAuthentication=maybe db': /expected yes or no/,
    '-o ServerAliveIntervall=3 db': /ServerAliveIntervall is not supported/,
    '-o Port db': /expected Key=Value/,
    'db -L': /-L needs a value/,
    '--tunnels 0 db': /^--tunnels 0: tunnels.min must be a whole number from 1 to 64/,
    '--tunnels 4:2 db': /tunnels.min \(4\) must not exceed tunnels.max \(2\)/,
    '--tunnels=1:65 db': /from 1 to 64/,
    '--tunnels 2: db': /expected MIN or MIN:MAX/,
    '-p 70000 db': /-p 70000/,
    '-J a,\tb db': /with no space/,
    '-R a;b:80:db:80 db': /"a;b" is not a host/,
    '-L 80 db': /^-L 80: expected/,
    '-L 80:db db': /^-L 80:db: expected/,
    '-D 80:db:80 db': /^-D 80:db:80: expected/,
    '-L 80:db:http db': /"http" is not a port/,
    '-L 80:db:0 db': /"0" is not a port/,
    '-L 80::80 db': /"" is not a host/,
    '-L 80:::1:80 db': /needs brackets/,
    '-L 80:[::1:80 db': /left open/,
    '--json db': /--json belongs to tunnelpool check/,
    'check -L 1:a:1 db': /-L does not belong/,
    'check --json=1 db': /takes no value/,
    'check --target db db': /--target db: expected host:port/,
    'db db': /given twice/,
    'db /bin/true': /runs no remote command/,
  };
  for (const [line, message] of Object.entries(refusals)) t.throws(() => parse(line), { message }, line);
});

t.test('lists every bad flag in one run', async (t) => {
  const { exitCode, stderr } = await tunnelpool(
    t,
    '-fsN -W db:22 --frob -p 0 -oTunnel=yes db -L'.split(' '),
  ).ended();
  t.equal(exitCode, 2);
  t.same(
    stderr
      .trimEnd()
      .split('\n')
      .map((line) => line.split(' ')[1]),
    ['-s', '-W', '--frob', '-p', '-o', '-L'],
  );
});

t.test('notes what it ignores, unless it asks for what tunnelpool does in any case', async (t) => {
  t.same(parse('-2CtXYAKy -M20000:7 -S ctl -e ~ -oIPQoS=af21 -oSetEnv=TOKEN=secret db').ignored, [
    ...['-2', '-C', '-t', '-X', '-Y', '-A', '-K', '-y', '-M 20000:7', '-S', '-e', '-o IPQoS', '-o SetEnv'],
  ]);
  t.same(
    parse('-NTnakx -M0 -S none -e none -oCompression=no -oCheckHostIP=no -oTCPKeepAlive=yes db').ignored,
    [],
  );
});

t.test("every flag in ssh's usage and every keyword of ssh -G is known", async (t) => {
  const problemOf = (...args) => {
    try {
      parseArguments([...args, 'db']);
      return '';
    } catch (error) {
      return error.message;
    }
  };
  const usage = spawnSync('ssh', { encoding: 'utf8' }).stderr;
  const flags = [...usage.matchAll(/\[-(\w+)/g)].flatMap(([, letters]) => [...letters]);
  const keywords = [...(await sshSettings('db', { configFile })).keys()].filter(
    (keyword) => keyword !== 'host',
  );
  t.ok(flags.length > 40 && keywords.length > 60);
  t.same(
    flags.filter((flag) => /see tunnelpool --help/.test(problemOf(`-${flag}`, '1'))),
    [],
  );
  t.same(
    keywords.filter((keyword) => /is it spelt/.test(problemOf('-o', `${keyword}=yes`))),
    [],
  );
});

t.test('a final sleep is ignored, and other words are destinations', async (t) => {
  for (const command of [['sleep', '3600'], ['sleep 1d'], ['--', '/bin/sleep', 'infinity']]) {
    const { destinations, ignored } = parseArguments(['a', 'b', ...command]);
    t.same(destinations, ['a', 'b']);
    t.match(ignored, [/^the remote command ".*sleep /]);
  }
  t.same(parse('sleep 10').destinations, ['sleep', '10']);
});

t.test('a word that looks like a command is refused, unless it is known to be a host', async (t) => {
  const [HostName, Port] = ['HostName 127.0.0.1', `Port ${await freePort()}`];
  const config = sshConfig('Host a job top 101', HostName, 'Host *', Port, 'ProxyCommand false');
  const check = (...words) => tunnelpool(t, ['check', '-F', config, ...words]).ended();
  for (const [word, ...words] of [
    ['cat', 'cat'],
    ['30', 'job', '30'],
    ['bash', 'bash', '-c', 'w'],
  ]) {
    const stderr = new RegExp(`^tunnelpool: "${word}" is no destination.*ssh://${word} if it is a host\n$`);
    t.match(await check('a', ...words), { exitCode: 2, stdout: /^$/, stderr });
  }
  t.match(
    (await check('a', 'top', '101', 'ssh://cat')).stdout,
    /^a +failed.*\ntop +failed.*\n101 +failed.*\nssh:\/\/cat +failed/m,
  );
});

t.test('reads each spelling of a forward as ssh does', async (t) => {
  const tcp = [
    '80:db:90',
    'localhost:80:db:90',
    '*:80:db:90',
    ':80:db:90',
    '[::1]:80:[::2]:90',
    '80:[db]:90',
  ];
  const unix = [
    '80:/run/db',
    '127.0.0.2:80:/run/db',
    '/run/a:db:90',
    '/run/a:/run/db',
    './a:db:90',
    '/a\\:b:db:90',
  ];
  const socks = ['1080', '*:1080', '[::1]:1080', 'localhost:1080'];
  const cases = [
    ...[...tcp, ...unix].flatMap((spec) => [
      ['-L', spec],
      ['-R', spec],
    ]),
    ...socks.flatMap((spec) => [
      ['-D', spec],
      ['-R', spec],
    ]),
    ['-L', '/run/my app:/run/their db'],
    ['-R', '0:db:90'],
    ['-o', 'LocalForward 80 db:90'],
    ['-o', 'RemoteForward="/run/my app" db:90'],
    ['-o', 'DynamicForward=1080'],
  ];
  for (const args of cases) {
    const printed = execFileSync('ssh', ['-GT', '-F', configFile, ...args, 'db'], { encoding: 'utf8' });
    const settings = new Map(
      [...printed.matchAll(/^(\w+forward) (.*)$/gm)].map(([, key, line]) => [key, [line]]),
    );
    t.same(meaning(parseArguments([...args, 'db']).forwards), meaning(forwardsOf(settings)), args.join(' '));
  }
  t.same(meaning(parse('-L[::1]:80:[::2]:90 -R :80:/run/db -D 1080 db').forwards), [
    { side: 'local', listen: { host: '::1', port: 80 }, to: { host: '::2', port: 90 } },
    { side: 'remote', listen: { host: '*', port: 80 }, to: { path: '/run/db' } },
    { side: 'local', listen: { port: 1080 }, to: 'socks' },
  ]);
});

t.test('the user and port are those that ssh would take', async (t) => {
  const lines = [
    '-l a b@db',
    'b@db -l a',
    '-p1 -p2 db',
    '-p 1 ssh://db:2',
    'ssh://b@db:2 -p 1',
    '-oUser=a -l c db',
  ];
  for (const line of lines) {
    const printed = execFileSync('ssh', ['-GT', '-F', configFile, ...line.split(' ')], { encoding: 'utf8' });
    const args = parse(line);
    const [destination] = args.destinations;
    const settings = await sshSettings(destination, { configFile, options: optionsFor(args, destination) });
    t.match(printed, `user ${settings.get('user')}\nhostname db\nport ${settings.get('port')}\n`, line);
  }
  const several = parse('-l ops a root@b');
  t.same(
    several.destinations.map((name) => optionsFor(several, name)),
    [['user=ops'], []],
  );
});

t.test('without ssh, the flags come to what ssh -G makes of them', async (t) => {
  const flags = [
    ...[
      '-i',
      '/my "keys"/a',
      '-i/b',
      '-4',
      '-J',
      'gate',
      '-o',
      'ProxyCommand=nc %h %p',
      '-o',
      'ConnectTimeout 1m5',
    ],
    ...['-o', "UserKnownHostsFile='/my hosts' /more", '-o', 'IdentitiesOnly = Yes', '-p', '23'],
  ];
  const keywords = [
    'host',
    'hostname',
    'user',
    'port',
    'identityfile',
    'addressfamily',
    'proxyjump',
    'proxycommand',
  ];
  for (const destination of ['DB', 'me@db:24', 'me@[::1]:24', '::1', 'ssh://me%40corp@db:24']) {
    const options = optionsFor(parseArguments([...flags, destination]), destination);
    const [ours, theirs] = [
      flagSettings(destination, options),
      await sshSettings(destination, { configFile: 'none', options }),
    ];
    const pick = (settings) =>
      [...keywords, 'connecttimeout', 'userknownhostsfile', 'identitiesonly'].map((key) => [
        key,
        settings.get(key),
      ]);
    t.same(pick(ours), pick(theirs), destination);
  }
  t.throws(() => flagSettings('db', ['stricthostkeychecking=maybe']), { message: /no such value/ });
  t.throws(() => flagSettings('db', ['ciphers=+aes128-cbc']), { message: /needs ssh/ });
});
