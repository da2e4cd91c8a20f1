// Lines as people write them for autossh. A shell reads each, with only the program's name changed.
import { readFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { curl, echoThrough, shellLine, tunnelpool } from '../fixtures/command.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { own } from '../fixtures/scene.js';
import { loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startEcho, startHttp } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const [echo, web] = [await own(t, startEcho()), await own(t, startHttp())];
const config = sshConfig(
  ...loginBlock('bastion gate', sshd),
  'Host 127.0.0.1',
  `UserKnownHostsFile ${join(sshd.dir, 'known_hosts')}`,
);

/** `{echo}` and `{socks}` are each a fresh port, which must then carry data. */
const LINES = [
  'autossh -M 0 -f -N -L {echo}:{target} bastion',
  'autossh -M 20000 -fNT -R {echo}:{target} bastion',
  'autossh -M0 -fN -o "ServerAliveInterval 30" -o "ServerAliveCountMax 3" -L {echo}:{target} bastion',
  'autossh -M 20000:7 -N -C -D {socks} bastion',
  'autossh -f -M 0 -2 -N -q -i {key} -p {port} -R 127.0.0.1:{echo}:{target} {user}@127.0.0.1',
  'autossh -M 0 -NT -oCompression=yes -oIPQoS=throughput -L{echo}:{target} -- bastion',
  'autossh -M 0 {user}@127.0.0.1 -p {port} -i {key} -N -L localhost:{echo}:{target} -o UpdateHostKeys=yes',
  'autossh -M 0 -t -t -L {echo}:{target} bastion sleep 3600',
  "autossh -M 21000 -f -R {echo}:{target} bastion 'sleep 99999999'",
  'autossh -M 0 -4 -N -b 127.0.0.1 -L {echo}:{target} -R {echo}:{target} bastion',
  'autossh -M 0 -CNq -o BindAddress=127.0.0.1 -o ExitOnForwardFailure=yes -D 127.0.0.1:{socks} bastion',
  'AUTOSSH_PIDFILE={dir}/pid AUTOSSH_LOGFILE={dir}/log autossh -M 0 -fnNT -R {echo}:{target} bastion',
  'AUTOSSH_GATETIME=0 AUTOSSH_POLL=60 AUTOSSH_PORT=0 autossh -NR {echo}:{target} bastion',
  'AUTOSSH_DEBUG=1 AUTOSSH_LOGLEVEL=7 autossh -vM 20002 -NL {echo}:{target} -l {user} bastion',
  'autossh -M 0 -N -o ControlMaster=auto -o ControlPath={dir}/%C -o ControlPersist=10m -L {echo}:{target} bastion',
  'autossh -M 0 -N -A -X -J gate -o ForwardAgent=yes -o RequestTTY=force -L {echo}:{target} bastion',
  'autossh -fCNM 0 -S none -e none -E {dir}/ssh.log -o Protocol=2 -o CompressionLevel=9 -D {socks} bastion',
  `autossh -M 0 -N -F /dev/null -i {key} -o IdentitiesOnly=yes -o StrictHostKeyChecking=accept-new \\
    -o HashKnownHosts=yes -o UserKnownHostsFile={dir}/known_hosts -o GlobalKnownHostsFile=/dev/null \\
    -L {echo}:{target} ssh://{user}@127.0.0.1:{port}`,
  "autossh -M 0 -o 'LocalForward {echo} {target}' -o SessionType=none -o ForkAfterAuthentication=yes bastion",
  'nohup autossh -M 0 -xaNT -o "PubkeyAuthentication=yes" -o "PasswordAuthentication=no" -o CheckHostIP=no \\\n' +
    '  -o TCPKeepAlive=yes -o GSSAPIAuthentication=yes -o SendEnv=LANG -R {echo}:{target} bastion >/dev/null 2>&1',
];

const dir = tempDir();
const values = { dir, target: echo.address, key: sshd.userKey.path, port: sshd.port, user: sshd.username };
const CARRIES = {
  echo: async (port) => (await echoThrough(port)) === 'hello',
  socks: async (port) =>
    (await curl('--socks5', `127.0.0.1:${port}`, `http://${web.address}/x`)) === 'hello from /x',
};

t.jobs = 3;
const runs = LINES.map((template) =>
  t.test(template.replace(/\s*\\\n\s*/g, ' '), async (t) => {
    const forwards = [];
    let line = template.replace('autossh', 'tunnelpool');
    for (const [placeholder, name] of template.matchAll(/\{(\w+)\}/g)) {
      const value = values[name] ?? (await freePort());
      if (name in CARRIES) forwards.push(() => CARRIES[name](value));
      line = line.replace(placeholder, value);
    }
    const command = shellLine(t, line, config);
    if (/ -f|ForkAfter/.test(template)) t.match(await command.ended(), { exitCode: 0 }, command.output());
    else {
      const carrying = () => Promise.all(forwards.map((carries) => carries())).catch(() => false);
      await until(() => command.child.exitCode !== null || carrying(), 'the forwards to open');
    }
    for (const carries of forwards) t.ok(await carries(), 'carries data', { output: command.output() });
    t.notMatch(command.output(), /warning[^]*warning/);
  }),
);
await Promise.all(runs);

t.test('-o HashKnownHosts hashed the line that was added', async (t) => {
  t.match(readFileSync(join(dir, 'known_hosts'), 'utf8'), /^\|1\|\S+ ssh-ed25519 \S+\n$/);
});

t.test("with no ssh on the PATH, it hashes a jump host's line too", async (t) => {
  const [file, gate] = [join(tempDir(), 'known_hosts'), await own(t, startSshd({ flavour: 'openssh' }))];
  const line = `check -i ${sshd.userKey.path} -i ${gate.userKey.path} -oStrictHostKeyChecking=accept-new
    -oHashKnownHosts=yes -oUserKnownHostsFile=${file} -oGlobalKnownHostsFile=/dev/null
    -J ${gate.username}@${gate.address} ${sshd.username}@${sshd.address}`;
  t.match(await tunnelpool(t, line.split(/\s+/), { PATH: tempDir() }).ended(), { exitCode: 0 });
  t.match(readFileSync(file, 'utf8'), /^(\|1\|.*\n){2}$/);
});

t.test("the manual's systemd unit starts a tunnel", async (t) => {
  const manual = readFileSync(join(import.meta.dirname, '../../docs/command.md'), 'utf8');
  const port = await freePort();
  const line = /^ExecStart=\S*\/(tunnelpool .*)$/m
    .exec(manual)[1]
    .replace('5432:db:5432', `${port}:${echo.address}`);
  await shellLine(t, line, config).waitFor(/bastion: ready/);
  t.equal(await echoThrough(port), 'hello');
});
