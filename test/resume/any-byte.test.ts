// A cut at any byte, against the real keeper: of the stream alone, and of a whole tunnel that keeps changing its keys.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { readdirSync } from 'node:fs';
import { pipeline } from 'node:stream/promises';
import fc from 'fast-check';
import t from 'tap';
import { ResumableStream } from '../../dist/resume/stream.js';
import { KEEPER, startKeeperHost, systemPython } from '../fixtures/keepers.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { cut, own, poolOf } from '../fixtures/scene.js';
import { digestOf, seededChunks, seededDigest, seededStream, startEcho } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const { MODEL_SEED = 1, MODEL_RUNS } = process.env;
const runs = (count) => ({
  seed: Number(MODEL_SEED),
  numRuns: Number(MODEL_RUNS ?? count),
  endOnFailure: true,
});
const python = await systemPython();
const echo = await own(t, startEcho());
const ignore = () => {};
t.jobs = 2;

/** In a header, just after one, or deep in a payload. */
const offset = fc.oneof(fc.nat(30), fc.nat(2000), fc.nat(300_000));
const cutAt = fc.record({
  up: offset,
  down: offset,
  late: fc.boolean(),
  step: fc.constantFrom(1, 7, 65_536),
});

/**
 * One run of the keeper's command, whose pipes pass only so many bytes each way. What the old one held back it delivers
 * `late`, to both sides, while the next one starts.
 */
async function carry(stream, keeper, { up, down, late, step }, isOver) {
  const env = { SSH_CONNECTION: `- 1 ${echo.host} ${echo.port}`, TMPDIR: keeper.tmp };
  const child = spawn(python, ['-IS', KEEPER], { env, stdio: ['pipe', 'pipe', 'inherit'] });
  child.stdin
    .on('error', ignore)
    .write(`name ${++keeper.carriers} ${stream.received} 30000 1000 ${keeper.folder}\n`);
  keeper.exits.push(once(child, 'close'));
  const held = { up: [], down: [] };
  let [answer, take, stop] = [''];
  const stopped = new Promise((resolve) => (stop = resolve));
  const attached = once(child.stdout, 'data');
  const link = {
    consumed: ignore,
    write(frame, done) {
      const passes = Math.min(up, frame.length);
      up -= passes;
      child.stdin.write(frame.subarray(0, passes), () => (passes === frame.length ? done() : stop()));
      held.up.push(frame.subarray(passes));
    },
  };
  child.stdout.on('data', (chunk) => {
    if (!take) {
      const end = chunk.indexOf('\n') + 1 || chunk.length;
      answer += chunk.subarray(0, end);
      if (!answer.endsWith('\n')) return;
      keeper.folder = /^name:ready:(\w+):/.exec(answer)[1];
      [take, chunk] = [stream.attach(link), chunk.subarray(end)];
    }
    const passes = Math.min(down, chunk.length);
    down -= passes;
    for (let at = 0, size; at < passes; at += size)
      take(chunk.subarray(at, Math.min(passes, at + (size = at < 64 ? step : 65_536))));
    held.down.push(chunk.subarray(passes));
    if (passes < chunk.length) stop();
  });
  await (up === Infinity
    ? Promise.all([attached, isOver])
    : Promise.race([stopped, attached.then(() => isOver)]));
  if (up === Infinity) return;
  stream.detach();
  if (!late) return void child.stdin.end();
  down = Infinity;
  for (const chunk of held.up) child.stdin.write(chunk);
  for (const chunk of held.down.splice(0)) take(chunk);
}

t.test('the stream is whole, wherever its links are cut', async (t) => {
  const property = fc.asyncProperty(
    fc.array(cutAt, { minLength: 1, maxLength: 5, size: 'max' }),
    async (cuts) => {
      const bytes = 1_000_000;
      const stream = new ResumableStream();
      stream.askToStay();
      // The keeper goes with its first link, unless one frame has passed each way.
      cuts[0] = { ...cuts[0], up: cuts[0].up + 12, down: cuts[0].down + 12 };
      const keeper = { tmp: tempDir(), carriers: 0, folder: '', exits: [] };
      const received = [];
      const whole = new Promise((resolve, reject) =>
        stream
          .on('error', reject)
          .on('data', (chunk) => received.push(chunk) && stream.received === bytes && resolve()),
      );
      const sent = Buffer.concat([...seededChunks(bytes)]);
      for (let at = 0, size = 1; at < bytes; at += size++) stream.write(sent.subarray(at, at + size));
      for (const each of [...cuts, { up: Infinity, down: Infinity, step: 65_536 }])
        await within(carry(stream, keeper, each, whole), 'a carrier');
      await whole;
      // Without a link that still works, the keeper would wait.
      stream.destroy();
      await within(Promise.all(keeper.exits), 'its commands to end');
      return Buffer.concat(received).equals(sent) && readdirSync(keeper.tmp).length === 0;
    },
  );
  await t.resolves(fc.assert(property, runs(25)));
});

t.test('so is a socket, with a rekey every few packets', async (t) => {
  const sshd = await own(t, startKeeperHost());
  const cuts = fc.array(
    fc.record({
      lane: fc.constantFrom('up', 'down'),
      bytes: fc.nat(60_000),
      how: fc.constantFrom('reset', 'reset', 'hold'),
    }),
    { minLength: 3, maxLength: 3 },
  );
  const property = fc.asyncProperty(cuts, async (plan) => {
    const relay = await own(t, startRelay(sshd));
    const pool = poolOf(t, sshd, {
      hosts: [relay.address],
      resume: true,
      rekey: { bytes: 16_384 },
      tunnels: { max: 1 },
    });
    const socket = await pool.dial(echo.address, { allowHalfOpen: true });
    const planCut = () => {
      const [next, connection] = [plan.shift(), relay.connections.at(-1)];
      if (!next) return;
      connection[next.lane].limit = connection[next.lane].delivered + next.bytes;
      connection.stalled.then(() => connection[next.how]());
    };
    planCut();
    pool.on('pause', ({ paused }) => paused || planCut());
    const [digest] = await Promise.all([digestOf(socket), pipeline(seededStream(1_000_000), socket)]);
    t.strictSame([digest, plan], [seededDigest(1_000_000), []]);
    await cut(pool);
  });
  await fc.assert(property, runs(5));
});
