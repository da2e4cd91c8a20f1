import { inspect } from 'node:util';
import t from 'tap';
import { connect, createPool, createSocket, TunnelError } from 'tunnelpool';
import { logIn } from '../fixtures/logins.js';
import { fails, isError, named, NEVER_MS, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';
import { nextEvent, rejection, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());
const CONFIG = { reason: 'config', code: 'EINVAL', retryable: false };
const badDurations = [0, -1, NaN, Infinity, 2 ** 31, '5', null];
const probe = async () => {};

const each = (group, keys, values, rest = {}) =>
  keys.flatMap((key) => values.map((value) => [key, { [group]: { ...rest, [key]: value } }]));
const top = (key, values) => values.map((value) => [key, { [key]: value }]);

const badForBoth = [
  ...each(
    'deadlines',
    ['resolveMs', 'connectMs', 'versionMs', 'handshakeMs', 'authMs', 'promptMs', 'dialMs', 'waitMs'],
    badDurations,
  ),
  ...each('keepalive', ['intervalMs', 'timeoutMs', 'replacedMs'], badDurations),
  ...each('limits', ['windowBytes', 'totalWindowBytes'], [-1, NaN, '1']),
  ...each('algorithms', ['kex', 'cipher', 'hostKey', 'mac'], ['aes128-ctr', [], ['rot13']]),
  ...['deadlines', 'keepalive', 'limits', 'algorithms'].flatMap((group) => [
    ...each(group, ['typo'], [1]),
    ...top(group, [5]),
  ]),
  ...top('port', [0, 65536, 1.5, '22']),
  ...top('username', ['', 7, 'a\nb']),
  ...top('auth', ['secret', 7, {}, []]),
  ...top('hostKeys', [true, 'any', {}]),
  ...top('jump', ['bastion', [7]]),
  ...top('via', [{}, 'proxy']),
  ...top('lookup', ['dns']),
  ...top('hostNoDelay', ['yes', 1]),
  ...top('readyTimeout', [1000]),
];

const badForPool = [
  ...top('hosts', [undefined, 'a', {}]),
  ...each('tunnels', ['min', 'max'], [0, 1.5, 65, '2']),
  ...each('tunnels', ['max'], [2], { min: 3 }),
  ...each('tunnels', ['idleMs'], badDurations),
  ...each('tunnels', ['typo'], [1]),
  ...top('tunnels', [4]),
  ...each('backoff', ['initialMs', 'maxMs'], badDurations),
  ...each('backoff', ['resetAfterMs'], [-1, NaN]),
  ...each('backoff', ['factor'], [0.5, NaN]),
  ...each('backoff', ['jitter'], [-0.1, 1.1]),
  ...each('backoff', ['typo'], [1]),
  ...each('healthCheck', ['probe'], [undefined, 'http://a']),
  ...each('healthCheck', ['intervalMs', 'timeoutMs'], badDurations, { probe }),
  ...each('healthCheck', ['failures'], [0, 1.5], { probe }),
  ...each('healthCheck', ['minReady'], [-1, 1.5], { probe }),
  ...each('limits', ['socketsPerHost'], [0, 1.5, NaN]),
  ...each('limits', ['waitingDials'], [-1, 1.5, NaN]),
  ...top('route', [['a']]),
  ...top('hedgeMs', badDurations),
  ...top('drainMs', [-1, NaN, 2 ** 31]),
];

function refusedByName(t, error, name, given) {
  const refused = error instanceof TunnelError && error.reason === 'config' && error.message.includes(name);
  t.ok(refused, `${inspect(given, { breakLength: Infinity })}: ${error}`);
}

t.test('createPool throws on a bad option, names it, and connects to nothing', async (t) => {
  const peer = await own(t, startStall('silence'));
  for (const [name, options] of [...badForBoth, ...badForPool]) {
    let error;
    try {
      void createPool({ ...sshd.options, hosts: [peer.address], ...options }).close();
    } catch (thrown) {
      error = thrown;
    }
    refusedByName(t, error, name, options);
  }
  t.throws(() => createPool(), { reason: 'config' });
  // A connect that had begun would arrive before a whole login ends.
  await logIn(sshd);
  t.equal(peer.accepted, 0);
});

t.test('connect rejects a bad option, and never throws', async (t) => {
  for (const [name, options] of [...badForBoth, ...top('signal', [{}])]) {
    const error = await connect(sshd.address, { ...sshd.options, ...options }).then(
      (tunnel) => tunnel.close(),
      (error) => error,
    );
    refusedByName(t, error, name, options);
  }
  for (const host of [undefined, '', '127.0.0.1:0', '127.0.0.1:x', 'a b', {}, '-oProxyCommand=x'])
    await fails(t, connect(host, sshd.options), CONFIG);
});

t.test("a host's own bad option fails that host alone", async (t) => {
  const hosts = [
    { ...named({ bad: sshd })[0], deadlines: { authMs: 0 } },
    { ...named({ worse: sshd })[0], serves: 'db' },
    sshd.address,
  ];
  const pool = poolOf(t, sshd, { hosts });
  await pool.ready();
  const errorOf = (host) => pool.status().find(({ name }) => name === host).lastError;
  isError(t, errorOf('bad'), { ...CONFIG, host: 'bad' }, /authMs/);
  isError(t, errorOf('worse'), CONFIG, /serves/);
});

t.test("a host's deadlines override the pool's field by field", async (t) => {
  const stuck = await own(t, startStall('silence'));
  const hosts = [{ ...named({ stuck })[0], deadlines: { authMs: NEVER_MS } }];
  const pool = poolOf(t, sshd, { hosts, deadlines: { versionMs: 50 } });
  isError(t, (await within(nextEvent(pool, 'attempt'), "the pool's versionMs", 5000)).error, {
    phase: 'version',
  });
});

t.test('every method rejects bad arguments, and the tunnel lives on', async (t) => {
  const [pool, tunnel] = [poolOf(t, sshd), await tunnelTo(t, sshd)];
  const remote = pool.host(sshd.address);
  const addresses = [
    undefined,
    80,
    '',
    'localhost',
    'localhost:0',
    'localhost:65536',
    '::1:80',
    'http://localhost:80',
    { host: 'localhost' },
    { host: 'a\r\nb', port: 80 },
    { path: '' },
  ];
  for (const dialer of [pool, remote, tunnel]) {
    for (const to of addresses) await fails(t, dialer.dial(to), CONFIG);
    for (const [name, options] of [
      ...top('timeoutMs', badDurations),
      ...top('signal', [{}]),
      ...top('allowHalfOpen', [1]),
      ...top('timeout', [5]),
    ])
      refusedByName(t, await rejection(dialer.dial(sshd.address, options)), name, options);
  }
  for (const host of [remote, tunnel]) {
    await fails(t, host.exec(['ls']), CONFIG, /command/);
    for (const [name, options] of [
      ...top('stdin', [5]),
      ...top('maxBuffer', [-1]),
      ...top('timeoutMs', [0]),
      ...top('cwd', ['/']),
    ])
      refusedByName(t, await rejection(host.exec('true', options)), name, options);
    await fails(
      t,
      host.listen('localhost', () => {}),
      CONFIG,
    );
    await fails(t, host.listen('127.0.0.1:0'), CONFIG, /onSocket/);
  }
  await fails(t, pool.ready({ count: -1 }), CONFIG, /count/);
  for (const closable of [pool, tunnel]) await fails(t, closable.close({ drainMs: NaN }), CONFIG, /drainMs/);
  t.throws(() => createSocket({}), { reason: 'config' });
  for (const host of [remote, tunnel]) t.equal((await host.exec('echo alive')).stdout, 'alive\n');
});
