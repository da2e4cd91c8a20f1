// What sshd cannot be made to send.
import { once } from 'node:events';
import { text } from 'node:stream/consumers';
import { setImmediate } from 'node:timers/promises';
import t from 'tap';
import { connect } from 'tunnelpool';
import { fails, NEVER_MS, own } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { nextMessage, startScriptedHost } from '../../fixtures/scripted-host.js';
import { startSshd } from '../../fixtures/sshd.js';
import { until, within } from '../../fixtures/waits.js';

const host = await own(t, startScriptedHost());

t.test('an EOF with no exit status is a cut', async (t) => {
  const tunnel = await connect(host.address, host.options);
  t.teardown(() => tunnel.close({ drainMs: 0 }));
  host.peer.on('exec', (stream) => stream.end('half'));
  const command = await tunnel.spawn('dump');
  await fails(t, text(command.stdout), { reason: 'lost', retryable: false }, /gave no exit status/);
  await fails(t, command.exited, { reason: 'lost' });
});

t.test('a command that was refused for a passing shortage starts though no other ends', async (t) => {
  const CHANNEL_OPEN = 90;
  const tunnel = await connect(host.address, host.options);
  t.teardown(() => tunnel.close({ drainMs: 0 }));
  const { peer } = host;
  await tunnel.spawn('tail');
  peer.ignores.add(CHANNEL_OPEN);
  const waiting = tunnel.spawn('next', { timeoutMs: NEVER_MS });
  const id = (await nextMessage(peer, CHANNEL_OPEN)).subarray(12, 16);
  // CHANNEL_OPEN_FAILURE for "resource shortage", with no text.
  peer.send(Buffer.of(92, ...id, 0, 0, 0, 4, ...Buffer.alloc(8)));
  await tunnel.ping();
  peer.ignores.clear();
  await t.resolves(within(waiting, 'the command'));
});

t.test('4 MB in one-byte packets fit in a heap of 64 MiB', async (t) => {
  const [BYTES, BATCH] = [4_000_000, 20_000];
  const body = `
    const { insecureAcceptAnyHostKey } = await import('tunnelpool');
    const options = { username: 'any', auth: { password: 'any' }, hostKeys: insecureAcceptAnyHostKey() };
    const tunnel = await connect(input.host, options);
    console.log('connected');
    await once(process.stdin, 'data');
    const { stdout, stderr } = await tunnel.exec('dribble');
    console.log(stdout.length + stderr.length, /^x+$/.test(stdout + stderr));
    process.exit();`;
  const heap = { NODE_OPTIONS: '--max-old-space-size=64' };
  const script = runScript(await own(t, startSshd()), body, { host: host.address }, heap);
  await script.printed('connected');
  script.child.stdin.write('go');
  const [stream] = await once(host.peer, 'exec');
  const { outgoing } = stream;
  // CHANNEL_DATA and CHANNEL_EXTENDED_DATA, each with one "x".
  const payloads = [
    Buffer.of(94, 0, 0, 0, 0, 0, 0, 0, 1, 120),
    Buffer.of(95, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 1, 120),
  ];
  for (const payload of payloads) {
    payload.writeUInt32BE(outgoing.id, 1);
    for (let sent = 0; sent < BYTES / 2; sent += BATCH) {
      await until(() => outgoing.window >= BATCH);
      outgoing.window -= BATCH;
      host.peer.repeat(payload, BATCH);
      await setImmediate();
    }
  }
  stream.exit(0);
  stream.end();
  t.strictSame(await script.ended(), { code: 0, stdout: `connected\n${BYTES} true\n`, stderr: '' });
});
