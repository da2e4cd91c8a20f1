// Names that only ssh's configuration or the host interprets, beside the real ssh.
import { execFileSync } from 'node:child_process';
import t from 'tap';
import { parseArguments } from '../../../dist/cli/args/arguments.js';
import { echoThrough, tunnelpool } from '../../fixtures/command.js';
import { freePort } from '../../fixtures/listen.js';
import { own } from '../../fixtures/scene.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';

const [sshd, echo] = await Promise.all([
  own(t, startSshd({ flavour: 'openssh', username: 'ann' })),
  own(t, startEcho()),
]);
const config = sshConfig(...loginBlock('gate cloud/db/1 lxc:web', sshd, 'User nobody-here'));
// sshd takes what precedes the colon for the account.
const login = ['-F', config, '-l', 'ann:db1'];

t.test(
  'an alias and a user get in as they do with ssh, and white space around them is dropped',
  async (t) => {
    for (const alias of ['cloud/db/1', 'lxc:web']) {
      t.equal(execFileSync('ssh', [...login, alias, 'echo in'], { encoding: 'utf8' }), 'in\n');
    }
    const port = await freePort();
    const args = [...login, '--replicas', '-L', `${port}:\${TARGET}`, 'gate ', 'cloud/db/1', 'lxc:web\r'];
    const command = tunnelpool(t, args, { TARGET: `${echo.address} ` });
    for (const name of ['gate', 'cloud/db/1', 'lxc:web']) await command.waitFor(new RegExp(`${name}: ready`));
    t.equal(await echoThrough(port), 'hello');
  },
);

t.test('a colon in the user is told of -l, and what follows it is not shown', async (t) => {
  for (const words of [['ann:db1@gate'], ['check', 'gate', 'ann:db1@gate']]) {
    const { exitCode, stderr } = await tunnelpool(t, [...words, '-F', config]).ended();
    t.equal(exitCode, 2);
    t.match(stderr, / -l /);
    t.notMatch(stderr, /db1/);
  }
});

t.test('nor is it shown in any other complaint about a destination', (t) => {
  for (const words of [
    ['ann:db1@gate', 'ann:db1@gate'],
    ['gate', 'ann:db1 x@gate'],
  ]) {
    t.throws(() => parseArguments(words), { message: /ann:\*\*\*@gate/ });
  }
  t.end();
});

t.test("a target's name passes as ssh passes it, as long as it stays text", async (t) => {
  for (const host of ['svc/db', 'Db_1.', 'db#2']) {
    const printed = execFileSync('ssh', ['-GT', ...login, '-L', `80:${host}:90`, 'gate'], {
      encoding: 'utf8',
    });
    t.match(printed, `localforward 80 [${host}]:90\n`);
    for (const target of [`${host}:90`, `${host}:90 `, ` ${host} :90\n`]) {
      const args = parseArguments(['-L', `80:${target}`, '--status', '0', '--probe', target, 'gate']);
      const checked = parseArguments(['check', '--target', target, 'gate']);
      for (const to of [args.forwards[0].to, args.probes[0].target, checked.target])
        t.same(to, { host, port: 90 });
    }
  }
  t.throws(() => parseArguments(['-L', '80:d\x1bb:90', 'gate']), { message: /is not a host name/ });
});
