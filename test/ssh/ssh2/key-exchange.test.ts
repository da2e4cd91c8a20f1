// Diffie-Hellman with real hosts. Stalls are measured in CPU time, which a busy machine does not stretch.
import { createRequire } from 'node:module';
import t from 'tap';
import { connect } from 'tunnelpool';
import { GROUP_18_ONLY, groupExchangeOnly, startCostlyMock } from '../../fixtures/costly-hosts.js';
import { NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';

const echo = await own(t, startEcho());
const deadlines = { versionMs: NEVER_MS, handshakeMs: NEVER_MS, authMs: NEVER_MS };
const start = (t, ...config) =>
  own(t, startSshd({ flavour: 'openssh', config: [...config, 'LogLevel DEBUG1'] }));
const exchangesOf = (sshd) => sshd.log().match(/SSH2_MSG_NEWKEYS received/g)?.length ?? 0;
const TEXT = 'x'.repeat(40_000);

async function holdsNoTurn(t, work) {
  const { cpuMs } = await longestStall(work);
  t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
}

t.test('every Diffie-Hellman that sshd has still works, and a fixed group is preferred', async (t) => {
  const names = ['group-exchange-sha256', 'group-exchange-sha1', 'group1-sha1', 'group14-sha1']
    .concat('group14-sha256', 'group16-sha512', 'group18-sha512')
    .map((name) => `diffie-hellman-${name}`);
  const sshd = await start(t, `KexAlgorithms ${names.join()}`, ...groupExchangeOnly(2048));
  const chosen = () =>
    sshd
      .log()
      .match(/(?<=kex: algorithm: )\S+/g)
      .at(-1);
  for (const name of names) {
    const tunnel = await tunnelTo(t, sshd, { algorithms: { kex: [name] }, deadlines });
    t.same([chosen(), await roundTrip(await tunnel.dial(echo.address))], [name, 'hello']);
  }
  await tunnelTo(t, sshd, { deadlines });
  t.equal(chosen(), 'diffie-hellman-group16-sha512');
});

t.test('so do the groups that sshd lacks', async (t) => {
  const names = ['diffie-hellman-group15-sha512', 'diffie-hellman-group17-sha512'];
  const mock = await own(t, startCostlyMock(names));
  for (const name of names) {
    await holdsNoTurn(t, () => tunnelTo(t, mock, { algorithms: { kex: [name] }, deadlines }));
  }
});

for (const [bits, cipher] of [
  [3072, 'aes128-ctr'],
  [8192, 'aes256-ctr'],
]) {
  t.test(`a group exchange of ${bits} bits holds no turn, at first or in a rekey`, async (t) => {
    const sshd = await start(t, ...groupExchangeOnly(bits), `Ciphers ${cipher}`, 'RekeyLimit 16K');
    await holdsNoTurn(t, async () => {
      const tunnel = await tunnelTo(t, sshd, { deadlines });
      t.ok((await roundTrip(await tunnel.dial(echo.address), TEXT)) === TEXT);
    });
    t.ok(exchangesOf(sshd) > 1, 'it rekeyed');
    t.notMatch(sshd.log(), /using fixed modulus|no suitable primes/, 'with the prime of the moduli file');
  });
}

t.test('tunnels that share no pool hold no turn when they all start, and rekey, with group 18', async (t) => {
  const sshd = await start(t, ...GROUP_18_ONLY, 'RekeyLimit 16K');
  const { options } = sshd;
  const count = 20;
  await holdsNoTurn(t, async () => {
    const tunnels = await Promise.all(
      Array.from({ length: count }, () => connect(sshd.address, { ...options, deadlines })),
    );
    t.teardown(() => Promise.all(tunnels.map((tunnel) => tunnel.close({ drainMs: 0 }))));
    const sockets = await Promise.all(tunnels.map((tunnel) => tunnel.dial(echo.address)));
    await Promise.all(sockets.map((socket) => roundTrip(socket, TEXT.slice(0, 20_000))));
  });
  t.ok(exchangesOf(sshd) >= 2 * count, 'each rekeyed');
});

t.test('hosts that rekey without end hold no turn, and keep no other host from starting', async (t) => {
  const mock = await own(t, startCostlyMock(['diffie-hellman-group16-sha512']));
  const sshd = await start(t);
  await holdsNoTurn(t, async () => {
    const tunnels = await Promise.all(Array.from({ length: 6 }, () => tunnelTo(t, mock, { deadlines })));
    await Promise.all(tunnels.map((tunnel) => tunnel.dial(mock.target('endless-rekeys'))));
    t.equal(await roundTrip(await poolOf(t, sshd, { deadlines }).dial(echo.address)), 'hello');
  });
});

t.test("another user of ssh2 in the process keeps ssh2's own key exchange", async (t) => {
  const sshd = await start(t, 'KexAlgorithms diffie-hellman-group14-sha256');
  await tunnelTo(t, sshd, { deadlines });
  const client = new (createRequire(import.meta.url)('ssh2').Client)();
  t.teardown(() => client.destroy());
  const { host, port, username, userKey } = sshd;
  await new Promise((resolve, reject) =>
    client
      .on('ready', resolve)
      .on('error', reject)
      .connect({ host, port, username, privateKey: userKey.privateKey }),
  );
  t.ok('value' in Object.getOwnPropertyDescriptor(client._protocol, '_kex'));
  t.notOk(Object.hasOwn(client._protocol._kex, 'generateKeys'));
});
