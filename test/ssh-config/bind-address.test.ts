import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { freePort } from '../fixtures/listen.js';
import { own } from '../fixtures/scene.js';
import { loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startSynDropper } from '../fixtures/stalls.js';
import { startTarget } from '../fixtures/targets.js';

const sshd = await own(t, startSshd({ flavour: 'openssh' }));

async function logIn(lines, gate = []) {
  const warnings = [];
  const configFile = sshConfig(...loginBlock('node', sshd, ...lines), ...loginBlock('gate', sshd, ...gate));
  const host = await resolveHost('node', { configFile, onWarning: (message) => warnings.push(message) });
  await (await connect(host)).close();
  return warnings;
}

t.test('the host sees the connection come from BindAddress', async (t) => {
  t.same(await logIn(['BindAddress 127.0.0.2', 'HostName localhost']), []);
  t.match(sshd.log(), /Accepted publickey for \S+ from 127\.0\.0\.2 /);
  t.same(await logIn(['BindAddress localhost', 'AddressFamily inet']), [], 'it may be a name');
});

t.test("as in ssh, only the first jump host's own counts", async (t) => {
  t.same(await logIn(['BindAddress 127.0.0.4', 'ProxyJump gate'], ['BindAddress 127.0.0.3']), []);
  t.match(sshd.log(), /Accepted publickey for \S+ from 127\.0\.0\.3 /);
  t.match(await logIn(['BindAddress 127.0.0.4', 'ProxyJump gate']), [/no effect behind a jump host/]);
  t.match(await logIn(['BindAddress 127.0.0.4', `ProxyCommand ${netcat} %h %p`]), [
    /no effect on a ProxyCommand/,
  ]);
  const proxied = ['BindAddress 127.0.0.4', `ProxyCommand ${netcat} %h %p`];
  const warnings = await logIn(['BindAddress 127.0.0.4', 'ProxyJump gate'], proxied);
  t.notMatch(warnings.join(), /Set it for the first jump host/, 'it is set there');
  t.notMatch(sshd.log(), '127.0.0.4');
});

t.test('gets past an address that drops the connect, and one that hangs up', async (t) => {
  const dropper = await own(t, startSynDropper('127.0.0.5'));
  const { port } = dropper;
  const host = await own(t, startSshd({ flavour: 'openssh', port }));
  await own(
    t,
    startTarget((socket) => socket.end(), { host: '127.0.0.6', port }),
  );
  const names = { dropping: ['::1', '127.0.0.5', '127.0.0.1'], rude: ['127.0.0.6', '127.0.0.1'] };
  const lookup = (name, _, done) =>
    done(
      null,
      names[name].map((address) => ({ address })),
    );
  const configFile = sshConfig(...loginBlock('*', host, 'HostName %h', 'BindAddress 127.0.0.2'));
  for (const name of Object.keys(names)) {
    await (await connect(await resolveHost(name, { configFile }), { lookup })).close();
  }
  await t.resolves(host.waitForLog(/(Accepted publickey for \S+ from 127\.0\.0\.2 [^]*){2}/));
});

t.test('allowAddress judges such a host, and such a jump host', async (t) => {
  const configFile = sshConfig(
    ...loginBlock('node', sshd, 'BindAddress 127.0.0.7'),
    ...loginBlock('behind', sshd, 'ProxyJump node'),
  );
  for (const name of ['node', 'behind']) {
    const tunnel = connect(await resolveHost(name, { configFile }), { allowAddress: () => false });
    await t.rejects(
      tunnel.then((open) => open.close()),
      { reason: 'config', message: /no address that is allowed/ },
    );
  }
  t.notMatch(sshd.log(), '127.0.0.7');
});

t.test('says what is wrong, and keeps the deadline', async (t) => {
  const dropper = await own(t, startSynDropper());
  for (const [lines, expected] of [
    [['BindAddress a;b'], { reason: 'config', message: /BindAddress of node/ }],
    [['BindAddress 127.0.0.2', 'AddressFamily inet6'], { reason: 'config', message: /is no IPv6 address/ }],
    [
      ['BindAddress ::1'],
      { reason: 'unreachable', message: /BindAddress ::1: 127.0.0.1 has no IPv6 address/ },
    ],
    // The bind fails, so nothing is sent.
    [['BindAddress 192.0.2.1'], { code: 'EADDRNOTAVAIL', retryable: true, message: /have that address\?/ }],
    [
      ['BindAddress 127.0.0.2', `Port ${await freePort()}`],
      { code: 'ECONNREFUSED', message: /\): the TCP connect failed: .*Is sshd running/ },
    ],
    [
      ['BindAddress 127.0.0.2', `Port ${dropper.port}`, 'ConnectTimeout 1'],
      { reason: 'timeout', phase: 'connect' },
    ],
  ]) {
    await t.rejects(logIn(lines), expected, lines.join(', '));
  }
});
