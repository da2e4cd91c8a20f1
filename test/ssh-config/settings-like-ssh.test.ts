import { execFileSync } from 'node:child_process';
import { copyFileSync, readFileSync, writeFileSync } from 'node:fs';
import { delimiter, dirname } from 'node:path';
import t from 'tap';
import { connect } from 'tunnelpool';
import { resolveHost, sshSettings } from 'tunnelpool/ssh-config';
import { unjudgedIn } from '../../dist/ssh-config/keywords.js';
import { usualAgent } from '../../dist/trust/credentials/agent.js';
import { signKey } from '../fixtures/host-certificates.js';
import { startAgent } from '../fixtures/key-agents.js';
import { makeKey } from '../fixtures/keys.js';
import { sshdFor } from '../fixtures/logins.js';
import { needs } from '../fixtures/needs.js';
import { tempDir } from '../fixtures/processes.js';
import { condaForge } from '../fixtures/programs.js';
import { fileWith, hostBlock, loginBlock, netcat, sshConfig } from '../fixtures/ssh-client.js';
import { BOTH_GET_IN, bothRefuse, verdicts } from '../fixtures/verdicts.js';

const [small, authority, userAuthority] = [
  makeKey({ type: 'rsa', bits: 1024 }),
  makeKey({ type: 'rsa', bits: 1024 }),
  makeKey(),
];
const [hostKey, bound] = [makeKey(), makeKey()];
const [sshd, edge] = await Promise.all([
  sshdFor(t, {
    flavour: 'openssh',
    hostKeys: [hostKey, small],
    authorizedKeys: [small.publicKey, bound.publicKey],
    config: [
      `HostCertificate ${fileWith(signKey(authority, hostKey, '-h', '-n', '127.0.0.1'))}`,
      `TrustedUserCAKeys ${userAuthority.path}.pub`,
      'PubkeyAcceptedAlgorithms ssh-ed25519*,rsa-sha2-256*,ssh-rsa',
    ],
  }),
  sshdFor(t, { flavour: 'openssh', username: 'CORP\\ann', authorizedKeys: [bound.publicKey] }),
]);
const agent = await startAgent(small);
t.teardown(() => agent.close());

const both = (...lines) => verdicts(hostBlock('node', sshd, ...lines));
const usualKey = `IdentityFile ${sshd.userKey.path}`;
const smallKey = `IdentityFile ${small.path}`;
const resolve = (lines, options) => resolveHost('node', { configFile: sshConfig(...lines), ...options });
const logIn = async (host) => (await connect(await host)).close();

async function useSsh10(t) {
  const { PATH } = process.env;
  t.teardown(() => void (process.env.PATH = PATH));
  process.env.PATH = dirname((await condaForge('openssh=10')).bin('ssh')) + delimiter + PATH;
}

t.test("RequiredRSASize holds for the host's key, and not for its authority", async (t) => {
  const rsaHost = [usualKey, 'HostKeyAlgorithms rsa-sha2-512'];
  t.same(await both(...rsaHost, 'RequiredRSASize 1024'), BOTH_GET_IN);
  const refused = bothRefuse(/1024 bits, and RequiredRSASize is 1025/);
  t.match(await both(...rsaHost, 'RequiredRSASize 1025'), refused);
  t.match(await both(...rsaHost, 'RequiredRSASize 1025', 'NoHostAuthenticationForLocalhost yes'), refused);
  const trust = `UserKnownHostsFile ${fileWith(`@cert-authority * ${authority.publicKey}\n`)}`;
  t.same(await both(usualKey, trust, 'RequiredRSASize 3072'), BOTH_GET_IN);
});

t.test('RequiredRSASize holds for our keys: in a file, in an agent or certified', async (t) => {
  const certificate = `CertificateFile ${fileWith(signKey(userAuthority, small, '-n', sshd.username))}`;
  const onlyCertified = 'PubkeyAcceptedAlgorithms rsa-sha2-256-cert-v01@openssh.com';
  const sha256 = 'PubkeyAcceptedAlgorithms rsa-sha2-256';
  for (const key of [
    [smallKey, sha256],
    [`IdentityAgent ${agent.path}`, sha256],
    [smallKey, certificate, 'PubkeyAcceptedAlgorithms rsa-sha2-256*'],
  ]) {
    t.same(await both(...key), BOTH_GET_IN);
    t.match(await both(...key, 'RequiredRSASize 2048'), bothRefuse(/not offered: it has 1024 bits/));
  }
  await t.resolves(logIn(resolve(hostBlock('node', sshd, smallKey, certificate, onlyCertified))));
});

t.test('PubkeyAcceptedAlgorithms chooses the keys, and the order of their algorithms', async (t) => {
  const allowing = (key, list) => both(key, `PubkeyAcceptedAlgorithms ${list}`);
  t.match(await allowing(usualKey, '-ssh-ed25519'), bothRefuse(/PubkeyAcceptedAlgorithms leaves it out/));
  t.match(await allowing(smallKey, 'ssh-ed25519'), bothRefuse(/PubkeyAcceptedAlgorithms has no match/));
  t.same(await allowing(smallKey, 'rsa-sha2-256,rsa-sha2-512'), BOTH_GET_IN);
  t.match(await allowing(smallKey, 'rsa-sha2-512'), bothRefuse(/ssh-rsa key/));
});

t.test("an RSA key signs as the host's Match block for its user demands", needs.openssh10, async (t) => {
  const config = ['Match User *', 'PubkeyAcceptedAlgorithms rsa-sha2-256'];
  const modern = await sshdFor(t, { flavour: 'openssh-10', authorizedKeys: [small.publicKey], config });
  await useSsh10(t);
  t.same(await verdicts(hostBlock('node', modern, smallKey)), BOTH_GET_IN);
});

t.test('HashKnownHosts hashes the line that accept-new writes', async (t) => {
  const file = fileWith('');
  const lines = [usualKey, `UserKnownHostsFile ${file}`, 'HashKnownHosts yes', 'UpdateHostKeys no'];
  await logIn(resolve(hostBlock('node', sshd, ...lines, 'StrictHostKeyChecking accept-new')));
  t.match(readFileSync(file, 'utf8'), /^\|1\|\S+ ssh-ed25519 \S+\n$/);
  t.same(await both(...lines, 'StrictHostKeyChecking yes'), BOTH_GET_IN);
});

/** ssh -G prints these only once they are set. */
const UNSET_BY_DEFAULT = [
  ...[
    'BindAddress=::1',
    'BindInterface=lo',
    'CertificateFile=a',
    'ControlPath=a',
    'DynamicForward=1',
    'HostKeyAlias=a',
  ],
  ...[
    'IdentityAgent=a',
    'KbdInteractiveDevices=a',
    'KnownHostsCommand=a',
    'LocalCommand=a',
    'LocalForward=1 a:1',
  ],
  ...['PKCS11Provider=a', 'PreferredAuthentications=a', 'ProxyJump=a', 'RemoteCommand=a', 'RemoteForward=1'],
  ...[
    'RevokedHostKeys=a',
    'SendEnv=a',
    'SetEnv=a=b',
    'ChannelTimeout=session=1',
    'Tag=a',
    'VersionAddendum=a',
  ],
];

async function everyKeywordIsJudged(t) {
  const options = ['IgnoreUnknown=ChannelTimeout,Tag,VersionAddendum', ...UNSET_BY_DEFAULT];
  const settings = await sshSettings('node', { configFile: 'none', options });
  t.ok(settings.size > 80);
  t.same(unjudgedIn(settings), [], 'each is in a list of src/ssh-config/keywords.ts');
}

async function hashesLikeSsh(t) {
  const folder = tempDir();
  const route = ['ProxyJump gate@edge:2222', `ControlPath ${folder}/%C`, `IdentityFile ${folder}/%C`];
  const lines = ['Host node', ...route];
  const [path] = (await sshSettings('node', { configFile: sshConfig(...lines) })).get('controlpath');
  copyFileSync(bound.path, path);
  const { auth } = await resolve(lines);
  const [credential] = await auth({ host: 'node', signal: new AbortController().signal });
  t.equal(String(credential?.privateKey), bound.privateKey);
}

for (const [name, check] of [
  ['every keyword that ssh prints is judged', everyKeywordIsJudged],
  ['%C behind a jump host is the hash that ssh makes', hashesLikeSsh],
]) {
  t.test(name, check);
  t.test(`${name}, in OpenSSH 10`, needs.openssh10, (t) => useSsh10(t).then(() => check(t)));
}

t.test('warns of a check that we lack, and of a new keyword that is set', async (t) => {
  const warnings = [];
  const readSettings = async (name, options) =>
    new Map([...(await sshSettings(name, options)), ['newasusual', ['yes']], ['newandset', [name]]]);
  const lines = loginBlock('node', sshd, 'CheckHostIP yes', 'VerifyHostKeyDNS ask', 'ForwardAgent yes');
  await resolve(lines, { readSettings, onWarning: (message) => warnings.push(message) });
  t.same(
    warnings,
    ['CheckHostIP', 'VerifyHostKeyDNS', 'newandset'].map(
      (each) => `node: ${each} is not supported, and has no effect`,
    ),
  );
});

t.test('reads the configuration again after a refused login, and only then', async (t) => {
  const [key, runs, warnings] = [makeKey(), fileWith(''), []];
  const issued = fileWith(signKey(userAuthority, key, '-n', sshd.username, '-V', '-2d:-1d'));
  const renew = `Match exec "cp ${issued} ${key.path}-cert.pub && echo >> ${runs}"`;
  const configFile = sshConfig(renew, ...hostBlock('node', sshd, `IdentityFile ${key.path}`));
  const host = await resolveHost('node', { configFile, onWarning: (message) => warnings.push(message) });
  await t.rejects(logIn(host), { reason: 'auth', message: /expired/ });

  const text = readFileSync(configFile);
  writeFileSync(configFile, 'Half written');
  await t.rejects(logIn(host), { reason: 'auth' });
  t.match(warnings, [/the earlier configuration stays in use/]);

  writeFileSync(configFile, text);
  writeFileSync(issued, signKey(userAuthority, key, '-n', sshd.username));
  await logIn(host);
  await logIn(host);
  t.equal(readFileSync(runs, 'utf8'), '\n\n');
});

t.test('an agent key that is bound to destinations serves those, and no other', async (t) => {
  const names = fileWith(`node ${hostKey.publicKey}\nedge ${edge.hostKeys[0].publicKey}\n`);
  const allow = (...hosts) => {
    agent.add('-D');
    agent.add('-H', names, ...hosts.flatMap((each) => ['-h', each]), bound.path);
  };
  // The agent compares the key as the host shows it, and ssh would ask this host for its certificate.
  const useAgent = `IdentityAgent ${agent.path}\nHostKeyAlgorithms ssh-ed25519`;
  const viaEdge = [
    ...hostBlock('node', sshd, useAgent, 'ProxyJump edge'),
    ...hostBlock('edge', edge, useAgent),
  ];
  allow('node');
  t.same(await both(useAgent), BOTH_GET_IN);
  t.same(await both(useAgent, 'PubkeyAuthentication unbound'), BOTH_GET_IN);
  await t.resolves(
    connect(sshd.address, { ...sshd.options, auth: { agent: agent.path } }).then((tunnel) => tunnel.close()),
  );
  t.match(await verdicts(viaEdge), bothRefuse(/jump host edge.*name this host/));
  allow('node', 'edge');
  t.same(await verdicts(viaEdge), BOTH_GET_IN);
  const byAuthority = fileWith(`@cert-authority 127.0.0.1 ${authority.publicKey}\n`);
  agent.add('-H', byAuthority, '-h', '127.0.0.1', bound.path);
  t.same(await both(`IdentityAgent ${agent.path}`, `UserKnownHostsFile ${byAuthority}`), BOTH_GET_IN);
  allow('nobody@node');
  t.match(await both(useAgent), bothRefuse(/refused to sign/));

  // A forwarded agent has seen another hop, and then wants the host's key in what it signs.
  allow('edge', 'edge>node');
  const script = fileWith(
    `const { connect, insecureAcceptAnyHostKey } = await import('${import.meta.resolve('tunnelpool')}');
    const auth = { agent: process.env.SSH_AUTH_SOCK };
    const tunnel = await connect('${sshd.username}@${sshd.address}', { auth, hostKeys: insecureAcceptAnyHostKey() });
    await tunnel.close();
    console.log('in');`,
    'hop.mjs',
  );
  const forwarding = sshConfig(...hostBlock('edge', edge, useAgent, 'ForwardAgent yes'));
  t.equal(
    execFileSync('ssh', ['-F', forwarding, 'edge', process.execPath, script], { encoding: 'utf8' }),
    'in\n',
  );
});

t.test('DOMAIN\\user passes through a quoted %r', async (t) => {
  const said = fileWith('');
  const proxy = `ProxyCommand sh -c 'printf "%%s\\n" "$0" >> ${said}; exec ${netcat} %h %p' '%r'`;
  t.same(await verdicts(loginBlock('node', edge, proxy)), BOTH_GET_IN);
  t.equal(readFileSync(said, 'utf8'), 'CORP\\ann\n'.repeat(2));
  await t.resolves(resolve(['User "CORP\\ann lee"', "ProxyCommand echo '%r'"]));
  for (const [user, token] of [
    ['ann lee', '%r'],
    ['a\\$HOME', '"%r"'],
  ]) {
    await t.rejects(resolve([`User "${user}"`, `ProxyCommand echo ${token}`]), {
      message: /not a plain word/,
    });
  }
});

t.test('a host may have white space around it', async (t) => {
  await t.resolves(
    connect(` ${sshd.username}@${sshd.address}\r\n`, sshd.options).then((tunnel) => tunnel.close()),
  );
  await t.resolves(logIn(resolveHost('\tnode \n', { configFile: sshConfig(...loginBlock('node', sshd)) })));
});

t.test("finds Windows' agent, and its __PROGRAMDATA__", async (t) => {
  process.env.ProgramData = sshd.dir;
  const files = 'GlobalKnownHostsFile __PROGRAMDATA__/missing __PROGRAMDATA__/known_hosts';
  await t.resolves(logIn(resolve(loginBlock('node', sshd, 'UserKnownHostsFile none', files))));

  t.equal(usualAgent(), undefined);
  t.intercept(process, 'platform', { value: 'win32' });
  t.equal(usualAgent(), '\\\\.\\pipe\\openssh-ssh-agent');
});
