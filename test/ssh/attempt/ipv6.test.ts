import { readFileSync } from 'node:fs';
import { connect as connectTcp } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { connect, knownHosts } from 'tunnelpool';
import { freePort } from '../../fixtures/listen.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { hasIpv6, needs } from '../../fixtures/needs.js';
import { readText, roundTrip, startEcho } from '../../fixtures/targets.js';

const sshd = hasIpv6 ? await sshdFor(t, { host: '::1' }) : undefined;
const port = sshd?.port;

t.test('takes an IPv6 host or jump host in each spelling', needs.ipv6, async (t) => {
  const hosts = [
    `[::1]:${port}`,
    `${sshd.username}@[::1]:${port}`,
    { host: '::1', port },
    { host: '[::1]', port },
  ];
  for (const host of hosts) await t.resolves(logIn(sshd, { jump: [host] }, host), JSON.stringify(host));
  await t.resolves(logIn(sshd, { port }, '::1'));
});

t.test('dials and listens on IPv6', needs.ipv6, async (t) => {
  const echo = await startEcho({ host: '::1' });
  const tunnel = await connect(sshd.address, sshd.options);
  t.teardown(() => Promise.all([tunnel.close(), echo.close()]));
  for (const target of [`[::1]:${echo.port}`, { host: '::1', port: echo.port }]) {
    t.equal(await roundTrip(await tunnel.dial(target)), 'hello');
  }
  const { address } = await tunnel.listen(`[::1]:${await freePort('::1')}`, (socket) =>
    socket.end('from afar'),
  );
  t.equal(await readText(connectTcp(address.port, '::1')), 'from afar');
});

t.test('records an IPv6 host as ssh does', needs.ipv6, async (t) => {
  const path = join(sshd.dir, 'own_known_hosts');
  await logIn(
    sshd,
    { hostKeys: knownHosts({ files: [path], acceptNew: true }) },
    `[0:0:0:0:0:0:0:1]:${port}`,
  );
  t.equal(readFileSync(path, 'utf8'), `[::1]:${port} ${sshd.hostKeys[0].publicKey}\n`);
  await t.resolves(logIn(sshd, { hostKeys: knownHosts({ files: [path] }) }));
});

t.test('an error shows the address in brackets', needs.ipv6, async (t) => {
  const closed = await freePort('::1');
  t.match(await refusal(sshd, {}, { host: '::1', port: closed }), { host: `[::1]:${closed}` });
});
