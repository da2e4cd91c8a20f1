// Hosts whose entries somebody else has typed, and the fields of an error that a form reads.
import t from 'tap';
import { connect, createPool, knownHosts, pinnedHostKeys } from 'tunnelpool';
import { openTunnel } from '../../../dist/ssh/attempt/attempt.js';
import { createResources } from '../../../dist/ssh/resources.js';
import { checkDefaults, hostSettings } from '../../../dist/ssh/settings.js';
import { plainDialer } from '../../fixtures/dialers.js';
import { makeKey } from '../../fixtures/keys.js';
import { fails, isError, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startTarget } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const { address, port, options } = sshd;
const locked = makeKey({ passphrase: 'right', type: 'ecdsa', format: 'PEM' });
const stranger = makeKey();
const lookupOf =
  (...addresses) =>
  (_name, _options, callback) =>
    callback(
      null,
      addresses.map((address) => ({ address })),
    );

async function openUntrusted(entry, shared = {}) {
  const settings = hostSettings(
    { host: address, ...entry },
    checkDefaults({ allowAddress: () => true, ...shared }, 'untrusted'),
  );
  const tunnel = await openTunnel(settings, { resources: createResources({}), phasesMs: {} });
  await tunnel.close(0);
}

t.test('a config error has the path of its option', async (t) => {
  const { privateKey } = locked;
  const cases = [
    ['host', { host: 'a b' }],
    ['host', { host: '@127.0.0.1' }],
    ['host', { host: 'ssh://127.0.0.1' }],
    ['port', { port: 1 }],
    ['port', { host: '127.0.0.1', port: '22' }],
    ['username', { username: 'a\nb' }],
    ['colour', { colour: 1 }],
    ['deadlines.soonMs', { deadlines: { soonMs: 1 } }],
    ['algorithms.kex', { algorithms: { kex: ['none'] } }],
    ['allowAddress', { allowAddress: true }],
    ['auth.privateKey', { auth: { privateKey: 'junk' } }],
    ['auth.privateKey', { auth: () => ({ privateKey: '' }) }],
    ['auth.passphrase', { auth: { privateKey } }],
    ['auth.passphrase', { auth: { privateKey, passphrase: 'wrong' } }],
    ['auth[1].password', { auth: [{ password: 'a' }, { password: 1 }] }],
    ['auth[0].pasword', { auth: [{ pasword: 'a' }] }],
    ['jump[1].host', { jump: [address, 'a b'] }],
    ['jump[1].via', { jump: [address, { host: address, via: plainDialer(sshd) }] }],
    ['jump[0].auth.privateKey', { jump: [{ host: address, auth: { privateKey: 'junk' } }] }],
    ['jump[0].auth.passphrase', { jump: [{ host: address, auth: () => ({ privateKey }) }, address] }],
    ['jump[0].jump[0].port', { jump: [{ host: address, jump: [{ host: '127.0.0.1', port: 0 }] }] }],
  ];
  for (const [option, entry] of cases)
    await fails(t, connect({ host: address, ...entry }, options), { reason: 'config', option });

  const tunnel = await tunnelTo(t, sshd);
  await fails(t, tunnel.dial(address, { timeout: 1 }), { option: 'timeout' });
  await fails(t, tunnel.dial(address, 1), { reason: 'config', option: undefined });
  await fails(t, tunnel.dial({ host: '127.0.0.1', port: 0 }), { option: 'to.port' });
  t.throws(() => knownHosts({ files: [''] }), { option: 'files[0]' });
  t.throws(() => createPool({ hosts: [], limits: { sockets: 1 } }), { option: 'limits.sockets' });
  const pool = poolOf(t, sshd, { hosts: [{ host: address, auth: { privateKey: 'junk' } }] });
  isError(t, pool.status()[0].lastError, { option: 'auth.privateKey' });
});

t.test('a refused host key is on the error, and can be pinned as it is', async (t) => {
  const hostKeys = pinnedHostKeys([stranger.publicKey]);
  const { hostKey } = await fails(t, connect({ host: address, name: 'db' }, { ...options, hostKeys }), {
    reason: 'host-key-changed',
  });
  t.equal(`${hostKey.type} ${hostKey.blob.toString('base64')}`, sshd.hostKeys[0].publicKey);
  t.equal(hostKey.host, 'db');
  const stored = pinnedHostKeys([JSON.parse(JSON.stringify(hostKey))]);
  t.strictSame(stored.keyTypes(), [hostKey.type]);
  await tunnelTo(t, sshd, { hostKeys: stored });
  t.throws(() => pinnedHostKeys([{ ...hostKey, fingerprint: 'x' }]), { option: 'keys[0].fingerprint' });

  const jump = [{ host: address, name: 'outer', hostKeys }, address];
  const pool = poolOf(t, sshd, { hosts: [{ host: address, name: 'db', jump }] });
  const error = await until(() => pool.status()[0].lastError);
  isError(t, error, { reason: 'host-key-changed', host: 'db', hostKey: { ...hostKey, host: 'outer' } });
});

t.test('allowAddress sees one spelling, and a refused address gets no connection', async (t) => {
  const target = await own(
    t,
    startTarget((socket) => socket.destroy()),
  );
  const spellings = {
    '127.0.0.1': [
      '127.0.0.1',
      '2130706433',
      '0x7f.1',
      '0177.0.0.1',
      '127.1',
      '::FFFF:7F00:1',
      '[::ffff:127.0.0.1]',
    ],
    '::1': ['0:0:0:0:0:0:0:1', '::1%lo'],
  };
  for (const [canonical, hosts] of Object.entries(spellings)) {
    for (const host of hosts) {
      const seen = new Set();
      const refused = connect(
        { host, port: target.port },
        { ...options, allowAddress: (each) => !seen.add(each) },
      );
      await fails(t, refused, { reason: 'config', option: 'host', retryable: false });
      t.strictSame([...seen], [canonical], host);
    }
  }
  const thrown = new Error('secret');
  const lookup = lookupOf('127.0.0.1');
  const refusals = [
    () => 1,
    async () => true,
    () => Promise.reject(thrown),
    () => {
      throw thrown;
    },
  ];
  let error;
  for (const allowAddress of refusals) {
    error = await fails(t, connect(`db.test:${target.port}`, { ...options, lookup, allowAddress }), {
      option: 'host',
    });
    t.notMatch(error.message, /127|secret/);
  }
  t.equal(error.cause, thrown);
  t.equal(target.accepted, 0);
});

t.test('the addresses that pass are still tried', async (t) => {
  const barred = await own(
    t,
    startTarget((socket) => socket.destroy(), { host: '127.0.0.2', port }),
  );
  await tunnelTo(t, sshd, {
    address: `db.test:${port}`,
    lookup: lookupOf('127.0.0.2', '::ffff:127.0.0.2', '127.0.0.1'),
    allowAddress: (each) => each === '127.0.0.1',
  });
  t.equal(barred.accepted, 0);
});

t.test('allowAddress judges the first jump host, and nothing that another machine connects to', async (t) => {
  const allowAddress = t.captureFn((each) => each === '127.0.0.1');
  const jump = [`127.0.0.2:${port}`, address];
  await fails(t, connect(address, { ...options, allowAddress, jump }), {
    reason: 'config',
    option: 'jump[0].host',
  });
  await tunnelTo(t, sshd, { allowAddress, jump: [address] });
  await tunnelTo(t, sshd, { allowAddress, via: plainDialer(sshd) });
  t.strictSame(allowAddress.args(), [['127.0.0.2'], ['127.0.0.1']]);
});

t.test("an untrusted entry can narrow the pool's allowAddress, and cannot widen it", async (t) => {
  const [yes, no] = [{ allowAddress: () => true }, { allowAddress: () => false }];
  await fails(t, openUntrusted(yes, { ...options, ...no }), { option: 'host' });
  await fails(t, openUntrusted(no, { ...options, ...yes }), { option: 'host' });
  const jump = [{ host: address, ...yes }];
  await fails(t, openUntrusted({ jump }, { ...options, ...no }), { option: 'jump[0].host' });
  await tunnelTo(t, sshd, { address: { host: address, ...yes }, ...no });
});

t.test("an untrusted entry never gets the process's keys or known_hosts", async (t) => {
  const { auth, hostKeys, username } = options;
  await fails(t, openUntrusted({ auth }), { reason: 'config', option: 'hostKeys' });
  await fails(t, openUntrusted({ auth, hostKeys: null }), { reason: 'config', option: 'hostKeys' });
  for (const empty of [undefined, null, '', {}, [], () => undefined])
    await fails(t, openUntrusted({ hostKeys, username, auth: empty }), { reason: 'config', option: 'auth' });
  for (const privateKey of ['', undefined, null])
    await fails(t, openUntrusted({ hostKeys, auth: { privateKey } }), { option: 'auth.privateKey' });
  await fails(t, openUntrusted({ hostKeys }, { jump: [address] }), { option: 'auth' });
  await t.resolves(openUntrusted({ auth, hostKeys, username }, { jump: [address] }));
});
