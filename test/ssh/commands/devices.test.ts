// Network devices end their commands in ways that sshd does not. Each meets the real ssh, and us.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { createServer } from 'node:net';
import { Writable } from 'node:stream';
import { finished } from 'node:stream/promises';
import { setImmediate } from 'node:timers/promises';
import { inspect, promisify } from 'node:util';
import ssh2 from 'ssh2';
import t from 'tap';
import { connect, pinnedHostKeys } from 'tunnelpool';
import { Output } from '../../../dist/ssh/commands/output.js';
import { makeKey } from '../../fixtures/keys.js';
import { listen } from '../../fixtures/listen.js';
import { cut, fails, own } from '../../fixtures/scene.js';
import { sshConfig } from '../../fixtures/ssh-client.js';
import { rejection, until, within } from '../../fixtures/waits.js';

const [OUT, ERR] = ['interface eth0\n'.repeat(10_000), 'a warning\n'];
const hostKey = makeKey();

/** It answers each command with the output, and then calls `end`. */
async function startDevice(t, end) {
  const server = new ssh2.Server({ hostKeys: [hostKey.privateKey] }, (client) => {
    client.on('error', () => {}).on('authentication', (login) => login.accept());
    client.on('session', (accept) =>
      accept().on('exec', (start) => {
        const stream = start().resume();
        stream.stderr.write(ERR);
        stream.write(OUT, () => end(stream, client));
      }),
    );
  });
  return own(t, listen(createServer({ noDelay: true }, (socket) => server.injectSocket(socket))));
}

async function tunnelWith(t, end) {
  const options = {
    username: 'ann',
    auth: { password: 'any' },
    hostKeys: pinnedHostKeys([hostKey.publicKey]),
  };
  const tunnel = await connect((await startDevice(t, end)).address, options);
  t.teardown(() => cut(tunnel));
  return tunnel;
}

async function bySsh(t, end) {
  const { host, port } = await startDevice(t, end);
  const config = sshConfig('StrictHostKeyChecking no', 'LogLevel QUIET', `Port ${port}`, 'User ann');
  const { code, stdout } = await rejection(promisify(execFile)('ssh', ['-F', config, '-n', host, 'show']));
  return { code, whole: stdout === OUT };
}

const ENDINGS = {
  'a close with no exit status': (stream) => stream.end(),
  'a close with no EOF either': (stream) => stream.close(),
  'a hang-up': (_, client) => client.end(),
};

for (const [name, end] of Object.entries(ENDINGS)) {
  t.test(`${name}: ssh prints the output and fails, and our error has the output`, async (t) => {
    // At a hang-up, ssh drops what it has not yet printed.
    t.has(await bySsh(t, end), { code: 255, ...(name !== 'a hang-up' && { whole: true }) });
    const tunnel = await tunnelWith(t, end);
    const expected = { reason: 'lost', retryable: false, exitCode: null, signal: null };
    const error = await fails(t, within(tunnel.exec('show'), 'the command'), expected);
    t.strictSame([String(error.stdout) === OUT, String(error.stderr)], [true, ERR]);
    t.notMatch(inspect(error), /stdout|stderr/, 'a log does not get it');
    t.doesNotThrow(() => Object.assign(error, { stdout: String(error.stdout) }), 'the caller may replace it');
  });
}

t.test(
  "with no exit status, spawn's streams give all that came, however late they are read, and then fail",
  async (t) => {
    const tunnel = await tunnelWith(t, (stream) => stream.end());
    const readers = {
      async iterating(stream, take) {
        for await (const chunk of stream) await setImmediate(take(chunk));
      },
      piping(stream, take) {
        const write = (chunk, _, done) => void setImmediate(take(chunk)).then(() => done());
        const sink = stream.pipe(new Writable({ write }));
        return finished(stream).finally(() => finished(sink.end()));
      },
    };
    for (const [name, read] of Object.entries(readers)) {
      const command = await tunnel.spawn('show');
      await fails(t, command.exited, { reason: 'lost' }, /no exit status/);
      await setImmediate();
      let text = '';
      const error = await rejection(read(command.stdout, (chunk) => (text += chunk)));
      t.strictSame([error.reason, text.length], ['lost', OUT.length], name);
    }
  },
);

t.test(
  'the output is on the error of a command that is too slow too, but not on a reason of the caller',
  async (t) => {
    let written;
    const tunnel = await tunnelWith(t, () => (written = true));
    const stop = new AbortController();
    const aborted = rejection(tunnel.exec('show', { signal: stop.signal }));
    await until(() => written);
    stop.abort(await rejection(tunnel.dial('')));
    t.has(await aborted, { reason: 'config', stdout: undefined });
    const { stderr } = await fails(t, tunnel.exec('show', { timeoutMs: 3000 }), { reason: 'timeout' });
    t.equal(String(stderr), ERR);
  },
);

t.test('output that comes a byte at a time to a slow reader waits in blocks', async (t) => {
  const BYTES = 100_000;
  const output = new Output({ consumed: () => {} });
  output.on('readable', () => {});
  await setImmediate();
  for (let count = 0; count < BYTES; count++) output.receive(Buffer.from('x'));
  output.complete();
  await setImmediate();
  output.removeAllListeners('readable');
  const sizes = [];
  await once(output.on('data', ({ length }) => sizes.push(length)).resume(), 'end');
  t.equal(
    sizes.reduce((sum, size) => sum + size),
    BYTES,
  );
  t.ok(sizes.length < 20, `${sizes.length} chunks`);
});
