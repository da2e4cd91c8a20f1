import { spawnSync } from 'node:child_process';
import { createHmac } from 'node:crypto';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import fc from 'fast-check';
import t from 'tap';
import { knownHosts } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { dialerTo, logIn, sshdFor } from '../../fixtures/logins.js';
import { program } from '../../fixtures/programs.js';

const FILES = Number(process.env.TUNNELPOOL_KNOWN_HOSTS_FILES ?? 50);
const types = ['ed25519', 'ecdsa', 'rsa'];
const [own, foreign] = [types.map((type) => makeKey({ type })), types.map((type) => makeKey({ type }))];
const sshd = await sshdFor(t, { flavour: 'openssh', hostKeys: own });
const ssh = await program('ssh', 'openssh-client');
const paths = [join(sshd.dir, 'user'), join(sshd.dir, 'global')];

function hashed(name) {
  const salt = Buffer.alloc(20, name);
  return `|1|${salt.toString('base64')}|${createHmac('sha1', salt).update(name).digest('base64')}`;
}

function filesFor(names) {
  const name = fc.constantFrom(...names);
  const pattern = fc.tuple(fc.constantFrom('', '', '', '', '!'), name).map((parts) => parts.join(''));
  const hosts = fc.oneof(
    name,
    name.map(hashed),
    fc.array(pattern, { minLength: 1, maxLength: 3 }).map((list) => list.join()),
  );
  const whole = fc.constantFrom(...own, ...own, ...foreign).map((key) => key.publicKey);
  const key = fc.oneof(
    { arbitrary: whole, weight: 9 },
    whole.map((line) => line.slice(0, -8)),
    whole.map((line) => line.replace(/^\S+/, 'ssh-rsa')),
    whole.map((line) => line.replace(/^ssh-rsa/, 'rsa-sha2-512')),
  );
  const start = fc.constantFrom(
    ...Array(9).fill(''),
    ' \t',
    '# ',
    '@revoked ',
    '@revoked ',
    '@cert-authority ',
    '@other ',
  );
  const entry = fc.tuple(
    start,
    hosts,
    fc.constantFrom(' ', '\t', '  '),
    key,
    fc.constantFrom('', ' a comment', '\t'),
  );
  const junk = fc.constantFrom(
    '',
    '<<<<<<< HEAD',
    names[0],
    `${names[0]} 1024 35 1234`,
    '|1|a|b ssh-rsa AAAA',
  );
  const line = fc.oneof({ arbitrary: entry.map((parts) => parts.join('')), weight: 6 }, junk);
  const file = fc
    .tuple(fc.array(line, { maxLength: 4 }), fc.constantFrom('\n', '\r\n'), fc.boolean())
    .map(([lines, end, isEnded]) => lines.join(end) + (isEnded ? end : ''));
  // Few random files revoke the very key that is negotiated.
  const revoking = [own.map((key) => `@revoked ${names[0]} ${key.publicKey}\n`).join(''), ''];
  return [revoking, ...fc.sample(fc.tuple(file, file), { seed: 22, numRuns: FILES })];
}

function verdictOfSsh(more) {
  const options = [`UserKnownHostsFile=${paths[0]}`, `GlobalKnownHostsFile=${paths[1]}`, ...more]
    .concat('StrictHostKeyChecking=yes', 'CheckHostIP=no', 'UpdateHostKeys=no')
    .concat('KexAlgorithms=curve25519-sha256', 'PreferredAuthentications=none');
  const args = [...options.flatMap((option) => ['-o', option]), ...sshd.sshArgs(), sshd.host];
  const { stderr } = spawnSync(ssh.path, args, { env: ssh.env, encoding: 'utf8' });
  if (stderr.includes('Permission denied')) return 'accepted';
  if (stderr.includes('REVOKED HOST KEY')) return 'host-key-revoked';
  if (stderr.includes('IDENTIFICATION HAS CHANGED')) return 'host-key-changed';
  return /No \S+ host key is known/.test(stderr) ? 'host-key-unknown' : stderr;
}

async function compare(t, names, sshOptions, host, options) {
  const seen = new Set();
  for (const contents of filesFor(names)) {
    paths.forEach((path, index) => writeFileSync(path, contents[index]));
    const ours = await logIn(sshd, { ...options, hostKeys: knownHosts({ files: paths }) }, host).then(
      () => 'accepted',
      (error) => error.reason,
    );
    t.equal(ours, verdictOfSsh(sshOptions), ours, { contents });
    seen.add(ours);
  }
  t.equal(seen.size, 4, 'the files led to every verdict');
}

t.test("gives ssh's verdict for a name on port 22", async (t) => {
  const names = [
    'db.example',
    'DB.Example',
    '*.example',
    'd?.*',
    '*',
    'db',
    'web.example',
    '[db.example]:22',
  ];
  await compare(t, names, ['HostKeyAlias=db.example'], 'Db.example', { via: dialerTo(sshd) });
});

t.test("gives ssh's verdict for an address on another port", async (t) => {
  const { port } = sshd;
  const names = [`[127.0.0.1]:${port}`, `[127.0.0.?]:${port}`, '[127.0.0.1]:*', '127.0.0.1', '127.*', '*'];
  await compare(t, [...names, `127.0.0.1:${port}`, '[127.0.0.1]:1'], [], sshd.address, {});
});
