// What a customer's settings can reach and set. 127.0.0.1 plays the internet, and 127.0.0.2 the service's own network.
import dns from 'node:dns';
import fs from 'node:fs/promises';
import { syncBuiltinESMExports } from 'node:module';
import t from 'tap';
import { createOnDemandPool } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { plainDialer } from '../../fixtures/dialers.js';
import { startDns } from '../../fixtures/dns.js';
import { makeKey } from '../../fixtures/keys.js';
import { fails, NEVER_MS, own, tunnelTo } from '../../fixtures/scene.js';
import {
  fileWith,
  hostBlock,
  loginBlock,
  netcat,
  sshConfig,
  startSshAgent,
} from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho, startTarget } from '../../fixtures/targets.js';
import { nextEvent, rejection, until } from '../../fixtures/waits.js';

const [OUTSIDE, INSIDE] = ['127.0.0.1', '127.0.0.2'];
const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const gate = await own(t, startSshd({ flavour: 'openssh', host: INSIDE, hostKeys: [makeKey()] }));
const echo = await own(t, startEcho());
const internal = await own(
  t,
  startTarget((socket) => socket.end('secret service\r\n'), { host: INSIDE }),
);
const names = await own(
  t,
  startDns({
    'bastion.test': [OUTSIDE],
    'old.test': [OUTSIDE],
    'xn--bcher-kva.test': [OUTSIDE],
    'internal.test': [INSIDE],
    'two.test': ['127.0.0.3', OUTSIDE],
    'empty.test': [],
  }),
);
const bastion = { host: sshd.host, port: sshd.port, ...sshd.options };
const ownGate = { host: gate.address, ...gate.options };
const allowAddress = (address) => address === OUTSIDE;

function poolFor(t, options = { allowAddress }) {
  const pool = createOnDemandPool(options);
  t.teardown(() => pool.close({ drainMs: 0 }));
  return pool;
}

let tenants = 0;
const dial = (pool, change) => pool.host(`t${++tenants}`, { ...bastion, ...change }).dial(echo.address);
const serves = async (t, pool, change) => t.equal(await roundTrip(await dial(pool, change)), 'hello');
const refuses = (t, pool, change, option, message) =>
  fails(t, dial(pool, change), { reason: 'config', option, retryable: false }, message);

t.test('by default no spelling of a loopback address is connected to', async (t) => {
  const pool = poolFor(t, {});
  const { port } = internal;
  for (const host of [INSIDE, '127.2', '2130706434', '0x7f.2', `::ffff:${INSIDE}`, 'internal.test']) {
    await refuses(t, pool, { host, port }, 'host');
    await refuses(t, pool, { jump: [{ host, port }] }, 'jump[0].host');
  }
  for (const host of [OUTSIDE, 'localhost', 'a.localhost']) await refuses(t, pool, { host }, 'host');
  await refuses(t, pool, { allowAddress: () => true }, 'host');
  t.equal(internal.accepted, 0);
});

t.test('a private name and an unknown one get the same answer', async (t) => {
  const pool = poolFor(t);
  const answerTo = async (host) => {
    const remote = pool.host('a', { ...bastion, host, port: internal.port });
    const error = await rejection(remote.dial(echo.address));
    return { ...error, message: error.message.replace(host, 'NAME') };
  };
  const answer = await answerTo('internal.test');
  t.notMatch(answer.message, /127|secret/);
  for (const host of ['unknown.test', 'empty.test']) t.strictSame(await answerTo(host), answer, host);
});

t.test("allowAddress holds behind the pool's own jump and via, which it does not judge", async (t) => {
  const via = await tunnelTo(t, gate);
  for (const way of [{ jump: [ownGate] }, { via }, { via, jump: [ownGate] }]) {
    const pool = poolFor(t, { allowAddress, ...way });
    const { port } = internal;
    for (const host of [INSIDE, 'internal.test']) {
      await refuses(t, pool, { host, port }, 'host');
      await refuses(t, pool, { jump: [{ host, port }] }, 'jump[0].host');
    }
    await serves(t, pool, { host: 'bastion.test' });
    await refuses(t, poolFor(t, way), {}, 'host');
  }
  await refuses(t, poolFor(t), { host: INSIDE, port: internal.port, via }, 'host');
  t.equal(internal.accepted, 0);
});

t.test('a via is given the address that was judged, and the next one if that fails', async (t) => {
  const via = plainDialer(sshd);
  await serves(t, poolFor(t, { allowAddress, via }), { host: 'two.test' });
  t.strictSame(via.asked, [{ host: OUTSIDE, port: sshd.port }]);
  await serves(t, poolFor(t, { allowAddress: () => true, jump: [ownGate] }), { host: 'two.test' });
});

t.test("behind a customer's own jump host, the network is the customer's", async (t) => {
  await serves(t, poolFor(t), { ...ownGate, port: gate.port, jump: [bastion] });
});

t.test("a customer can neither skip the pool's jump host, nor choose how it is logged in to", async (t) => {
  const pool = poolFor(t, { ...gate.options, allowAddress, jump: [gate.address] });
  const logins = () => gate.log().match(/Accepted publickey/g)?.length ?? 0;
  const before = logins();
  for (const jump of [[], [sshd.address]]) await serves(t, pool, { jump });
  await until(() => logins() === before + 2);
  await fails(t, dial(pool, { username: 'chosen' }), { reason: 'auth' });
  t.notMatch(gate.log(), 'chosen');
});

t.test("the pool's own policy is told the id, whatever a customer calls a jump host", async (t) => {
  const verify = t.captureFn(() => true);
  const pool = poolFor(t, { allowAddress, hostKeys: { verify } });
  const jump = [{ host: sshd.address, name: 'another tenant' }];
  (await pool.host('a', { ...bastion, hostKeys: undefined, jump }).dial(echo.address)).destroy();
  t.strictSame(new Set(verify.args().map(([, { host }]) => host)), new Set(['a']));
});

t.test("the pool's own onBanner is told the id too", async (t) => {
  const talker = await own(t, startSshd({ flavour: 'openssh', config: [`Banner ${fileWith('Sign in\n')}`] }));
  const onBanner = t.captureFn(() => {});
  const pool = poolFor(t, { allowAddress, onBanner });
  const jump = [{ host: talker.address, ...talker.options, name: 'another tenant' }];
  (await pool.host('a', { ...bastion, jump }).dial(echo.address)).destroy();
  t.strictSame(onBanner.args(), [['Sign in\n', { host: 'a' }]]);
});

t.test('a ProxyCommand from resolveHost is given the address that was judged', async (t) => {
  const hostAt = (name) => {
    const lines = [`HostName ${name}`, `ProxyCommand ${netcat} %h %p`];
    const trust = ['UserKnownHostsFile /dev/null', 'StrictHostKeyChecking no'];
    return resolveHost('node', { configFile: sshConfig(...loginBlock('node', sshd, ...lines, ...trust)) });
  };
  const pool = poolFor(t);
  await serves(t, pool, await hostAt('bastion.test'));
  await refuses(t, pool, await hostAt('internal.test'), 'host');
});

t.test('jump hosts within jump hosts count towards the limit of 16', async (t) => {
  const hops = (count) => Array(count).fill(sshd.address);
  const jump = [{ host: sshd.address, jump: hops(8) }, ...hops(8)];
  await refuses(t, poolFor(t), { jump }, 'jump[0].jump', /over 16 hosts/);
});

t.test('a credential that comes from getters is told from another', async (t) => {
  class Stored {
    #key;
    constructor(key) {
      this.#key = key;
    }
    get privateKey() {
      return this.#key;
    }
  }
  const pool = poolFor(t);
  const dialWith = (key) => pool.host('a', { ...bastion, auth: new Stored(key) }).dial(echo.address);
  (await dialWith(bastion.auth.privateKey)).destroy();
  await fails(t, dialWith(makeKey().privateKey), { reason: 'auth' });
});

t.test("only the pool's own options name an agent", async (t) => {
  const running = await own(t, startSshAgent());
  running.add(sshd.userKey);
  const agent = { agent: running.path };
  const pool = poolFor(t);
  await refuses(t, pool, { auth: agent }, 'auth.agent', /only the pool's own options/);
  await refuses(t, pool, { auth: [bastion.auth, agent] }, 'auth[1].agent');
  await refuses(t, pool, { auth: async () => agent }, 'auth.agent');
  await refuses(t, pool, { auth: Object.create(agent) }, 'auth.agent');
  const hop = { host: sshd.address, auth: [agent] };
  await refuses(t, pool, { jump: [sshd.address, hop] }, 'jump[1].auth[0].agent');
  await refuses(t, pool, { jump: [{ host: sshd.address, jump: [hop] }] }, 'jump[0].jump[0].auth[0].agent');

  for (const auth of [agent, () => agent])
    await serves(t, poolFor(t, { allowAddress, auth }), { auth: undefined });
  await serves(t, poolFor(t, { allowAddress, jump: [{ ...ownGate, auth: agent }] }));
  const configFile = sshConfig(...hostBlock('node', sshd, `IdentityAgent ${running.path}`));
  await serves(t, pool, await resolveHost('node', { configFile }));
});

t.test("data may tighten the pool's limits, and loosen none", async (t) => {
  const pool = poolFor(t, { allowAddress, deadlines: { dialMs: 60_000 }, rekey: { afterMs: 3_600_000 } });
  const cases = [
    ['deadlines.dialMs', { deadlines: { dialMs: 60_001 } }],
    ['deadlines.promptMs', { deadlines: { promptMs: NEVER_MS } }],
    ['keepalive.timeoutMs', { keepalive: { timeoutMs: NEVER_MS } }],
    ['keepalive.replacedMs', { keepalive: { replacedMs: NEVER_MS } }],
    ['keepalive.intervalMs', { keepalive: { intervalMs: NEVER_MS } }],
    ['keepalive.intervalMs', { keepalive: { intervalMs: 1 } }],
    ['keepalive', { keepalive: false }],
    ['rekey.afterMs', { rekey: { afterMs: 3_600_001 } }],
    ['rekey.afterMs', { rekey: { afterMs: 1 } }],
    ['rekey.bytes', { rekey: { bytes: 16 } }],
    ['algorithms.hostKey', { algorithms: { hostKey: ['ssh-rsa'] } }],
    ['host', { host: '::1%lo' }],
    ['limits', { limits: { socketsPerHost: 1e6 } }],
    ['tunnels', { tunnels: { min: 64 } }],
    ['bindAddress', { bindAddress: INSIDE }],
    ...['via', 'lookup', 'allowAddress', 'hostKeys', 'onBanner'].map((key) => [
      key,
      { [key]: { path: '/a' } },
    ]),
  ];
  for (const [option, change] of cases) {
    await refuses(t, pool, change, option);
    await refuses(t, pool, { jump: [{ ...bastion, ...change }] }, `jump[0].${option}`);
  }
  await serves(t, pool, {
    deadlines: { dialMs: 59_000 },
    keepalive: { intervalMs: 5000, replacedMs: 100 },
    rekey: { bytes: 2 ** 28 },
    algorithms: { hostKey: ['ssh-ed25519'] },
    jump: [sshd.address],
  });
});

t.test('data cannot turn resume on in a pool that has turned it off', async (t) => {
  const pool = poolFor(t, { allowAddress, resume: false });
  for (const resume of [true, {}, { forMs: 5000 }]) await refuses(t, pool, { resume }, 'resume');
  await serves(t, pool, { resume: false });
});

t.test("a host needs a user name, and never gets the process's", async (t) => {
  const { username } = bastion;
  await refuses(t, poolFor(t), { username: undefined }, 'username');
  await refuses(t, poolFor(t), { username: undefined, jump: [{ ...bastion }] }, 'username');
  await serves(t, poolFor(t), { username: undefined, host: `${username}@${sshd.host}` });
  await serves(t, poolFor(t, { allowAddress, username }), { username: undefined, jump: [sshd.address] });
});

t.test('names that hang delay no other, and their queries end with their attempts', async (t) => {
  const systemLookup = t.capture(dns, 'lookup', dns.lookup);
  const queries = t.capture(
    dns.promises.Resolver.prototype,
    'resolve4',
    dns.promises.Resolver.prototype.resolve4,
  );
  syncBuiltinESMExports();
  t.teardown(() => setImmediate(syncBuiltinESMExports));
  const pool = poolFor(t, { allowAddress, deadlines: { resolveMs: NEVER_MS, dialMs: NEVER_MS } });
  const hosts = Array.from({ length: 8 }, (_, index) => `hang${index}.test`);
  const hanging = hosts.map((host) => rejection(dial(pool, { host })));
  await until(() => hosts.every((host) => names.asked.has(host)));
  for (const host of ['bastion.test', 'BASTION.test.', 'old.test', 'bücher.test', 'localhost'])
    await serves(t, pool, { host });
  t.strictSame(
    systemLookup.calls.filter(({ args }) => args[0].includes('test')),
    [],
  );

  await pool.close({ drainMs: 0 });
  await Promise.all(hanging);
  const hung = queries.calls.filter(({ args }) => hosts.includes(args[0]));
  t.equal(hung.length, hosts.length);
  for (const { returned } of hung) await t.rejects(returned, { code: 'ECANCELLED' });
});

t.test('the hosts file comes before DNS', async (t) => {
  const { readFile } = fs;
  const text = `# ${INSIDE} internal.test\r\n${OUTSIDE}\tlisted Internal.test # bastion.test\r\n${INSIDE} a.listed\n`;
  fs.readFile = async (path, ...rest) => (path === '/etc/hosts' ? text : readFile(path, ...rest));
  syncBuiltinESMExports();
  t.teardown(() => {
    fs.readFile = readFile;
    syncBuiltinESMExports();
  });
  for (const host of ['listed', 'internal.test', 'localhost']) await serves(t, poolFor(t), { host });
  t.notOk(names.asked.has('listed') || names.asked.has('localhost'));
});

t.test('a failure of the name server may pass', async (t) => {
  const pool = poolFor(t);
  const attempt = nextEvent(pool, 'attempt');
  void rejection(dial(pool, { host: 'fail.test' }));
  t.hasStrict((await attempt).error, { reason: 'unreachable', code: 'EAI_AGAIN', retryable: true });
});
