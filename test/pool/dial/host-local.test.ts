// Targets that mean another place on each host.
import { join } from 'node:path';
import t from 'tap';
import { tempDir } from '../../fixtures/processes.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, named, own, poolOf } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const path = join(tempDir(), 'echo.sock');
await own(t, startEcho({ path }));
const [a, b] = await Promise.all([2, 3].map((n) => own(t, startRelay(sshd, { host: `127.0.0.${n}` }))));
const hosts = named({ a, b });
const local = `localhost:${echo.port}`;
const via = async (dial) => (await dial).destroy().via;

t.test('a pool of several hosts refuses one, and names the cure', async (t) => {
  const pool = poolOf(t, sshd, { hosts });
  for (const target of [
    local,
    path,
    echo.address,
    `[::1]:${echo.port}`,
    `0.0.0.0:${echo.port}`,
    `127.1:${echo.port}`,
  ])
    await fails(t, pool.dial(target), { reason: 'config' }, /different place on each.*pool\.host\(name\)/);
});

t.test('hosts that are at localhost only behind a jump host own no address here', async (t) => {
  const behind = ['a', 'b'].map((name) => ({ name, host: sshd.address, jump: [sshd.address] }));
  await fails(t, poolOf(t, sshd, { hosts: behind }).dial(echo.address), { reason: 'config' });
});

t.test('also if the dial came before the hosts did', async (t) => {
  const pool = poolOf(t, sshd, { hosts: [] });
  const dial = fails(t, pool.dial(local), { reason: 'config' });
  pool.update(hosts);
  await dial;
});

t.test('one host, host(), hosts, serves and route each choose', async (t) => {
  const pool = poolOf(t, sshd, { hosts });
  const serving = [hosts[0], { ...hosts[1], serves: ['localhost'] }];
  const dials = [
    poolOf(t, sshd, { hosts: [hosts[1]] }).dial(path),
    pool.host('b').dial(path),
    pool.dial(local, { hosts: ['b'] }),
    poolOf(t, sshd, { hosts: serving }).dial(local),
    poolOf(t, sshd, { hosts, route: () => ['b'] }).dial(path),
  ];
  t.same(await Promise.all(dials.map(via)), Array(5).fill('b'));
});

t.test("a host's own loopback address goes through no host that is elsewhere", async (t) => {
  const lookup = (_name, _options, callback) => callback(null, [{ address: a.host, family: 4 }]);
  const down = { name: 'down', host: '127.0.0.1', port: 1 };
  const pool = poolOf(t, sshd, { hosts: [down, `elsewhere.test:${a.port}`], lookup });
  await pool.ready();
  const { candidates } = await fails(t, pool.dial(echo.address, { timeoutMs: 100 }), { reason: 'no-host' });
  t.same(
    candidates.map(({ host }) => host),
    ['down'],
  );
});
