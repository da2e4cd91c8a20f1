// The key thread as a whole program meets it: in a bundle, at its exit, and where threads are forbidden.
import { once } from 'node:events';
import { join } from 'node:path';
import { text } from 'node:stream/consumers';
import { build } from 'esbuild';
import t from 'tap';
import { PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { spawnOwned, tempDir } from '../../fixtures/processes.js';
import { within } from '../../fixtures/waits.js';
import { bcryptKey, pbeKey, pbkdf2Key, pem, scryptKey } from './costly-keys.js';

const folder = tempDir();
const keys = [
  rewrite(makeKey(), PASSPHRASE, '-a', '2'),
  ...[pbkdf2Key(6000), pbeKey(3000), scryptKey(8192, 8, 1)].map((bytes) => pem('ENCRYPTED', bytes)),
];
const outcomes = 'opened\nwrong\nwrong\nwrong\n';
const program = `
  import { connect } from 'tunnelpool';
  const { keys, passphrase, end } = JSON.parse(process.env.INPUT);
  const controller = new AbortController();
  let replies = 0;
  process.on('worker', (worker) => {
    worker.on('message', ({ bytes }) => bytes && replies++).unref();
    if (end) setTimeout(() => (end === 'exit' ? process.exit() : controller.abort(new Error('aborted'))), 300);
  });
  const via = { dial: () => Promise.reject(new Error('opened')) };
  const options = { via, username: 'ann', signal: controller.signal };
  const calls = keys.map((privateKey) => connect('host', { ...options, auth: { privateKey, passphrase } }));
  Promise.allSettled(calls).then((results) => {
    for (const { reason } of results) console.log(reason.cause?.message === 'opened' ? 'opened' : reason.message.split(' ').at(-1));
    console.log(replies + ' on the thread');
  });`;

async function bundle(name, options) {
  const outfile = join(folder, name);
  const stdin = { contents: program, resolveDir: import.meta.dirname };
  await build({
    stdin,
    outfile,
    bundle: true,
    platform: 'node',
    external: ['*.node', 'cpu-features'],
    ...options,
  });
  return outfile;
}

async function run(args, input = { keys }) {
  const env = { HOME: folder, INPUT: JSON.stringify({ passphrase: PASSPHRASE, ...input }) };
  const child = spawnOwned(process.execPath, args, { cwd: folder, env });
  t.teardown(() => void child.kill('SIGKILL'));
  const ended = Promise.all([text(child.stdout), text(child.stderr), once(child, 'close')]);
  const [stdout, stderr, [code]] = await within(ended, 'the program to end');
  return { stdout, stderr, code };
}

const esm = {
  format: 'esm',
  define: { __dirname: 'import.meta.dirname' },
  banner: {
    js: "import { createRequire as bannerRequire } from 'node:module'; const require = bannerRequire(import.meta.url);",
  },
};
const plain = await bundle('plain.cjs', { format: 'cjs' });

t.test('works in a bundle, with no node_modules', async (t) => {
  const files = [
    plain,
    await bundle('plain.mjs', esm),
    await bundle('small.mjs', { ...esm, minify: true }),
    await bundle('small.cjs', { format: 'cjs', minify: true, keepNames: true, target: 'es2020' }),
  ];
  for (const file of files) {
    t.same(await run([file]), { stdout: `${outcomes}4 on the thread\n`, stderr: '', code: 0 });
  }
});

t.test('work that nobody waits for does not hold the exit', async (t) => {
  // Together these would take many minutes.
  const keys = Array(50).fill(bcryptKey(1024));
  t.same(await run([plain], { keys, end: 'exit' }), { stdout: '', stderr: '', code: 0 });
  t.match(await run([plain], { keys, end: 'abort' }), { stdout: /^(aborted\n){50}0 on/, code: 0 });
});

t.test('where threads are forbidden, keys still open, with one warning', async (t) => {
  const flag = process.allowedNodeEnvironmentFlags.has('--permission')
    ? '--permission'
    : '--experimental-permission';
  const { stdout, stderr } = await run([flag, '--allow-fs-read=*', plain]);
  t.equal(stdout, `${outcomes}0 on the thread\n`);
  t.equal(stderr.match(/keys will block the event loop/g).length, 1);
});
