import t from 'tap';
import { tunnelpool } from '../fixtures/command.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { hostBlock, loginBlock, sshConfig } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { startEcho, startTarget } from '../fixtures/targets.js';
import { startStall } from '../fixtures/stalls.js';

const [sshd, echo, silent] = await Promise.all([
  startSshd({ flavour: 'openssh' }),
  startEcho(),
  startStall('silence'),
]);
t.teardown(() => Promise.all([sshd.close(), echo.close(), silent.close()]));
const [{ fingerprint }] = sshd.hostKeys;
const closed = await freePort();

const config = sshConfig(
  ...loginBlock('good', sshd),
  ...loginBlock('down', sshd, `Port ${closed}`),
  ...loginBlock('hung', sshd, `Port ${silent.port}`, 'ConnectTimeout 1'),
  ...loginBlock('stranger', sshd, 'UserKnownHostsFile none'),
  ...hostBlock('locked', sshd, `IdentityFile ${makeKey().path}`),
);
const check = (t, ...args) => tunnelpool(t, ['check', '-F', config, ...args]).ended();

t.test('prints the time of each phase, the version and the fingerprint, and exits 0', async (t) => {
  const { exitCode, stdout, stderr } = await check(t, '--target', echo.address, 'good');
  const [titles, row, ...rest] = stdout.split('\n');
  t.match(
    titles,
    /^DESTINATION +RESULT +RESOLVE +CONNECT +VERSION +HANDSHAKE +AUTH +TARGET +SERVER +HOST KEY$/,
  );
  t.match(row, /^good +ok +(-|\d+ ms)( +[\d.]+ m?s){5} +.*OpenSSH/);
  t.equal(row.indexOf(fingerprint), titles.indexOf('HOST KEY'));
  t.same([exitCode, rest, stderr], [0, [''], '']);
});

t.test('names the phase that failed, with its cause and cure, and exits 1', async (t) => {
  const { exitCode, stdout } = await check(t, 'good', 'down', 'hung', 'stranger', 'locked');
  t.equal(exitCode, 1);
  t.match(
    stdout,
    /^good +ok.*\ndown +failed: connect.*\nhung +failed: version.*\nstranger +failed: handshake.*\nlocked +failed: auth/m,
  );
  t.match(stdout, /^stranger.*StrictHostKeyChecking=accept-new$/m);
  t.match(stdout, /^locked.*publickey/m);
});

t.test('--json gives the same as data', async (t) => {
  const { exitCode, stdout } = await check(t, '--json', `--target=127.0.0.1:${closed}`, 'good', 'down');
  t.equal(exitCode, 1);
  t.match(JSON.parse(stdout), [
    {
      ...{
        destination: 'good',
        ok: false,
        fingerprint,
        hostKey: { type: 'ssh-ed25519', fingerprint, blob: undefined },
        serverVersion: /OpenSSH/,
        phasesMs: { auth: Number },
      },
      target: { address: `127.0.0.1:${closed}` },
      error: { reason: 'target-unreachable', phase: 'channel', code: 'ECONNREFUSED' },
    },
    { destination: 'down', ok: false, error: { reason: 'unreachable', phase: 'connect', retryable: true } },
  ]);
});

t.test('tries all destinations at once, and lets no host steer the terminal', async (t) => {
  // It answers none until all three are there.
  const sockets = [];
  const rude = await startTarget((socket) => {
    if (sockets.push(socket) === 3)
      for (const each of sockets) each.end('\x1b[2J\u009b\u202eHTTP/1.1 400\r\n');
  });
  t.teardown(() => rude.close());
  const { stdout } = await check(t, '--json', ...['a', 'b', 'c'].map((user) => `${user}@${rude.address}`));
  t.same(
    JSON.parse(stdout).map(({ error }) => error.reason === 'timeout'),
    [false, false, false],
  );
  t.notMatch(stdout.replaceAll('\n', ''), /[\p{Cc}\p{Bidi_Control}]/u);
});
