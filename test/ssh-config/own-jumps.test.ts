// A host from resolveHost, behind a `jump` or `via` that ssh's configuration knows nothing of.
import { readFileSync } from 'node:fs';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { plainDialer } from '../fixtures/dialers.js';
import { makeKey } from '../fixtures/keys.js';
import { fails, own } from '../fixtures/scene.js';
import { fileWith, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';

const node = await own(t, startSshd({ flavour: 'openssh' }));
const gate = await own(t, startSshd({ flavour: 'openssh', hostKeys: [makeKey()] }));
const pinnedGate = { host: gate.address, ...gate.options };
const keyOf = (sshd) => sshd.hostKeys[0].publicKey.split(' ').slice(0, 2).join(' ');
const gateLine = `[127.0.0.1]:${gate.port} ${keyOf(gate)}\n`;

async function logIn(lines, options, more = []) {
  const configFile = sshConfig(...loginBlock('node', node, ...lines), ...more);
  await (await connect(await resolveHost('node', { configFile }), options)).close();
}

async function refuses(t, login, host) {
  const { hostKey } = await fails(t, login, { reason: 'host-key-unknown' });
  t.equal(hostKey?.host, host);
}

t.test('NoHostAuthenticationForLocalhost covers only a direct connection', async (t) => {
  const lines = ['NoHostAuthenticationForLocalhost yes', 'UserKnownHostsFile /dev/null'];
  await t.resolves(logIn(lines));
  await refuses(t, logIn(lines, { jump: [pinnedGate] }), 'node');
  await refuses(t, logIn(lines, { via: plainDialer(node) }), 'node');
  const second = { host: gate.address, name: 'second' };
  await refuses(t, logIn(lines, { jump: [pinnedGate, second] }), 'second');
  const hop = loginBlock('gate', gate, ...lines);
  await t.resolves(logIn(['ProxyJump gate'], {}, hop));
  await refuses(t, logIn(['ProxyJump gate'], { via: plainDialer(gate) }, hop), 'gate');
});

t.test("a jump host is checked and recorded under its own name, not the host's alias", async (t) => {
  const jump = [gate.address];
  const aliased = (file) => ['HostKeyAlias stable', `UserKnownHostsFile ${file}`];
  const both = `${gateLine}stable ${keyOf(node)}\n`;
  await t.resolves(logIn(aliased(fileWith(both)), { jump }));
  const misfiled = fileWith(`stable ${keyOf(gate)}\nstable ${keyOf(node)}\n`);
  await refuses(t, logIn(aliased(misfiled), { jump }), gate.address);

  const file = fileWith('');
  await logIn([...aliased(file), 'StrictHostKeyChecking accept-new', 'HashKnownHosts no'], { jump });
  t.equal(readFileSync(file, 'utf8'), both);
});

t.test('a jump host from resolveHost keeps its own alias', async (t) => {
  const lines = ['HostKeyAlias door', `UserKnownHostsFile ${fileWith(`door ${keyOf(gate)}\n`)}`];
  const hop = await resolveHost('gate', { configFile: sshConfig(...loginBlock('gate', gate, ...lines)) });
  await t.resolves(logIn([], { jump: [hop] }));
});

t.test('a host that is never checked does not switch the check off for its jump host', async (t) => {
  const lines = ['StrictHostKeyChecking no', 'UserKnownHostsFile /dev/null'];
  await refuses(t, logIn(lines, { jump: [gate.address] }), gate.address);
  await t.resolves(logIn(lines, { jump: [pinnedGate] }));
});

t.test("a host's ProxyCommand is not taken for the way to a jump host", async (t) => {
  const file = fileWith('');
  const lines = [`ProxyCommand ${netcat} %h %p`, `UserKnownHostsFile ${file}`, 'StrictHostKeyChecking no'];
  await fails(t, logIn(lines, { jump: [gate.address] }), { reason: 'config' }, /leads to that host only/);
  t.equal(readFileSync(file, 'utf8'), '');
});

t.test("AddressFamily is the host's alone", async (t) => {
  const families = [];
  const lookup = (_name, { family }, done) => {
    families.push(family);
    done(null, [{ address: '127.0.0.1' }]);
  };
  const jump = [{ ...pinnedGate, host: `gate.test:${gate.port}` }];
  await logIn(['AddressFamily inet6'], { lookup, jump });
  await logIn(
    ['AddressFamily inet', 'HostName node.test', 'StrictHostKeyChecking no', 'UserKnownHostsFile /dev/null'],
    { lookup },
  );
  t.strictSame(families, [undefined, 4]);
});
