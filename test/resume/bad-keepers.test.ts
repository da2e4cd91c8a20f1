// A keeper that misbehaves fails its own tunnel, and not the one beside it.
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { echoed, pathWith, startKeeperHost, systemPython } from '../fixtures/keepers.js';
import { tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { isError, MiB, own, poolOf } from '../fixtures/scene.js';
import { roundTrip, seededStream, startEcho } from '../fixtures/targets.js';
import { nextEvent, until, within } from '../fixtures/waits.js';

const [echo, python] = [await own(t, startEcho()), await systemPython()];
t.jobs = 3;

/**
 * A `python3` that runs the real one. For the first tunnel that resumes, `fault` runs in place of passing a frame on. It
 * has `frame`, `firstCount` and `flood`.
 */
function pathWithFault(fault) {
  const script = join(tempDir(), 'python.cjs');
  writeFileSync(
    script,
    `const fs = require('node:fs');
    const { stdin, stdout } = process;
    const real = require('node:child_process').spawn('${python}', process.argv.slice(2));
    stdin.pipe(real.stdin.on('error', () => {}));
    real.on('close', () => stdout.write('', () => process.exit()));
    stdout.on('error', () => process.exit());
    const mark = (file, text) => {
      try { fs.writeFileSync(__dirname + '/' + file, text, { flag: 'wx' }); return true; } catch { return false; }
    };
    function flood(bytes) {
      real.stdout.pause();
      const more = () => stdout.write(bytes, () => setImmediate(more));
      more();
    }
    let [unread, isBad, firstCount] = [Buffer.alloc(0)];
    real.stdout.on('data', (chunk) => {
      unread = Buffer.concat([unread, chunk]);
      if (isBad === undefined) {
        const answer = unread.subarray(0, unread.indexOf('\\n') + 1);
        if (answer.length === 0) return;
        const [name] = String(answer).split(':');
        isBad = !mark(name, '') && (mark('bad', name) || fs.readFileSync(__dirname + '/bad', 'utf8') === name);
        if (isBad && ${fault === undefined}) process.exit(1);
        stdout.write(answer);
        unread = unread.subarray(answer.length);
      }
      while (unread.length >= 12) {
        const length = 12 + (unread.readUInt32BE(8) % 0xffffffff);
        if (unread.length < length) return;
        const frame = unread.subarray(0, length);
        unread = unread.subarray(length);
        firstCount ??= frame.readBigUInt64BE();
        if (isBad) { ${fault} } else stdout.write(frame);
      }
    });`,
  );
  return pathWith(`exec ${process.execPath} ${script} "$@"`);
}

/** Two tunnels with a socket each, just after both have lost their carrier. */
async function afterReset(t, fault, forMs) {
  const server = await own(t, startKeeperHost({ path: pathWithFault(fault) }));
  const relay = await own(t, startRelay(server));
  const pool = poolOf(t, server, {
    hosts: [relay.address],
    resume: { forMs },
    tunnels: { min: 2, max: 2 },
    keepalive: { intervalMs: 1000, timeoutMs: 4000 },
  });
  await until(() => pool.status()[0].tunnels === 2, 'two tunnels');
  const sockets = [await pool.dial(echo.address), await pool.dial(echo.address)];
  const failures = sockets.map(async (socket) => ({ socket, error: await nextEvent(socket, 'error') }));
  for (const socket of sockets) socket.on('error', () => {});
  relay.reset();
  return { pool, sockets, failure: within(Promise.any(failures), 'a socket to fail') };
}

const FAULTS = {
  'counts bytes that were never sent': ['stdout.write(frame.fill(1, 0, 4))', 'lost', /lost count/],
  'counts backwards': ['stdout.write(frame.fill(0, 0, 8))', 'lost', /lost count/],
  'changes a byte': ['if (length > 12) frame[length - 1] ^= 1; stdout.write(frame)', 'protocol'],
  'sends garbage without end': [
    'stdout.write(frame.fill(0xee, 8, 12)); flood(Buffer.alloc(65536, 7))',
    'protocol',
  ],
  'sends empty frames without end': ['flood(Buffer.alloc(60000, frame.subarray(0, 12).fill(0, 8)))', 'lost'],
  'ends the stream': ['stdout.write(frame.subarray(0, 12).fill(0xff, 8))', 'lost'],
  'attaches and says nothing': ['', 'lost'],
  'attaches and drops, for ever': ['process.exit()', 'lost', /resume\.forMs/],
  // The other tunnel's turn comes 5 s after each such failure.
  'never attaches': [undefined, 'lost', /resume\.forMs/, 16_000],
};
for (const [name, [fault, reason, message, forMs = 8000]] of Object.entries(FAULTS)) {
  t.test(`a keeper that ${name}`, async (t) => {
    const { pool, sockets, failure } = await afterReset(t, fault, forMs);
    const { socket, error } = await failure;
    isError(t, error, { reason }, message);
    t.equal(await echoed(sockets.find((each) => each !== socket)), 'x');
    t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
    t.ok(process.resourceUsage().maxRSS * 1024 < 512 * MiB, 'memory stays bounded');
  });
}

t.test('a keeper that never acknowledges is sent 16 MiB, and no more', async (t) => {
  const fault = 'frame.writeBigUInt64BE(firstCount); stdout.write(frame)';
  const { sockets, failure } = await afterReset(t, fault, 20_000);
  for (const socket of sockets) seededStream(32 * MiB).pipe(socket.resume(), { end: false });
  const { socket, error } = await failure;
  isError(t, error, { reason: 'lost' });
  t.ok(socket.bytesRead > 8 * MiB && socket.bytesRead < 17 * MiB, `${socket.bytesRead} bytes got through`);
  await until(() => sockets.some(({ bytesRead }) => bytesRead === 32 * MiB), 'the other to be whole');
});
