// npm test [-- files or folders]: runs each tap file in a process of its own, and adds up tap's counts.
// tap's own runner starts every file behind three module loaders, which takes more CPU than most files do.
// Here the files are compiled once beforehand, and Node runs them bare.
import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { mkdirSync, mkdtempSync, readdirSync, readFileSync, rmSync, statSync, writeFileSync } from 'node:fs';
import { availableParallelism, tmpdir } from 'node:os';
import { dirname, join, relative, resolve } from 'node:path';
import { pathToFileURL } from 'node:url';
import { build, transform } from 'esbuild';

const root = join(import.meta.dirname, '..');
/** Most files spend half their time waiting for a server or a deadline. */
const JOBS = Number(process.env.TAP_JOBS) || Math.min(2 * availableParallelism() + 1, 12);
/** A file's own limit, which `t.setTimeout` changes. */
const TIMEOUT_SECONDS = 300;
/** For a file that is too stuck to time itself out. */
const KILL_AFTER_MS = 960_000;
/** These start first, so that the run does not end on one of them alone. */
const SLOW =
  /git-url|overrides|packed|penalties|keepalive|pauses|slowness|demo|any-dialer|mariadb|postgres|model|overrides|resume\/(clients|bad-keepers)|drain/;

function testFilesIn(path) {
  if (!statSync(path).isDirectory()) return [resolve(path)];
  const names = readdirSync(path, { recursive: true }).filter((name) => name.endsWith('.test.ts'));
  return names.sort().map((name) => resolve(path, name));
}

/** A compiled file uses the real dist/, and finds other files from where its source is. */
const inPlace = {
  name: 'in-place',
  setup(compiler) {
    compiler.onResolve({ filter: /^\.[./]*\/dist\// }, ({ path, resolveDir }) => ({
      path: pathToFileURL(resolve(resolveDir, path)).href,
      external: true,
    }));
    compiler.onLoad({ filter: /\.[jt]s$/ }, async ({ path }) => {
      const meta = { dirname: dirname(path), filename: path, url: pathToFileURL(path).href };
      const define = Object.fromEntries(
        Object.entries(meta).map(([key, value]) => [`import.meta.${key}`, JSON.stringify(value)]),
      );
      const options = { define, loader: 'ts', sourcefile: path, sourcemap: 'inline' };
      return { contents: (await transform(readFileSync(path, 'utf8'), options)).code };
    });
  },
};

function scratchIn(parent, prefix) {
  mkdirSync(parent, { recursive: true });
  const folder = mkdtempSync(join(parent, prefix));
  process.on('exit', () => rmSync(folder, { recursive: true, force: true, maxRetries: 3 }));
  return folder;
}

const children = new Set();

async function runFile(script, home) {
  // No test may see the real ~/.ssh or agent.
  const env = { ...process.env, HOME: home, SSH_AUTH_SOCK: undefined };
  const child = spawn(process.execPath, ['--enable-source-maps', script], {
    cwd: root,
    env: { ...env, TAP_TIMEOUT: String(TIMEOUT_SECONDS), TAP_COLOR: '0' },
    stdio: ['ignore', 'pipe', 'inherit'],
    timeout: KILL_AFTER_MS,
    killSignal: 'SIGKILL',
  });
  children.add(child);
  let output = '';
  child.stdout.setEncoding('utf8').on('data', (text) => (output += text));
  const [code, signal] = await once(child, 'close');
  children.delete(child);
  return { output, exit: signal ?? code };
}

/** Only a file that fails is shown. The output of each goes where tap's own runner puts it. */
function keep(file, output) {
  const path = join(root, '.tap/test-results', `${file}.tap`);
  mkdirSync(dirname(path), { recursive: true });
  writeFileSync(path, output);
}

/** From tap's last line, such as "# { total: 9, pass: 8, fail: 1 }". */
function countsOf({ output, exit }) {
  const line = output.match(/^# \{ total: .*/gm)?.at(-1) ?? '';
  const count = (name) => Number(new RegExp(`${name}: (\\d+)`).exec(line)?.[1] ?? 0);
  const [pass, fail, skip] = [count('pass'), count('fail'), count('skip') + count('todo')];
  // A file that crashed, or that checked nothing, counts as one failure. CI may leave nothing out.
  const failures = fail || Number(exit !== 0 || pass + skip === 0);
  return process.env.CI === 'true'
    ? { pass, fail: failures + skip, skip: 0 }
    : { pass, fail: failures, skip };
}

const paths = process.argv.length > 2 ? process.argv.slice(2) : [join(root, 'test')];
const files = [...new Set(paths.flatMap(testFilesIn))].map((file) => relative(root, file));
if (files.length === 0) throw new Error(`No test files in ${paths.join(', ')}`);
files.sort((a, b) => SLOW.test(b) - SLOW.test(a));

process.on('exit', () => children.forEach((child) => child.kill('SIGKILL')));
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit(1));

const [compiled, homes] = [scratchIn(join(root, '.cache'), 'test-'), scratchIn(tmpdir(), 'tunnelpool-')];
await build({
  absWorkingDir: root,
  entryPoints: files.map((file, index) => ({ in: file, out: String(index) })),
  outdir: compiled,
  bundle: true,
  packages: 'external',
  platform: 'node',
  format: 'esm',
  target: `node${process.versions.node}`,
  sourcemap: true,
  plugins: [inPlace],
});

console.log(`TAP version 14\n1..${files.length}`);
const sum = { pass: 0, fail: 0, skip: 0 };
const notes = [];
const queue = files.entries();
let finished = 0;

async function work() {
  for (const [index, file] of queue) {
    const startedAt = performance.now();
    const result = await runFile(join(compiled, `${index}.js`), mkdtempSync(join(homes, 'home-')));
    const seconds = ((performance.now() - startedAt) / 1000).toFixed(1);
    keep(file, result.output);
    const counts = countsOf(result);
    for (const name in sum) sum[name] += counts[name];
    if (counts.fail) {
      console.log(`# Subtest: ${file}\n${result.output.trimEnd().replace(/^/gm, '    ')}`);
      notes.push(`# FAILED ${file} (exit: ${result.exit})`);
    }
    console.log(
      `${counts.fail ? 'not ok' : 'ok'} ${++finished} - ${file} (${counts.pass} passed, ${seconds} s)`,
    );
    for (const [, name, reason] of result.output.matchAll(/^ *ok \d+ - (.*?) # (?:SKIP|TODO) ?(.*)/gm))
      notes.push(`# SKIP ${file}: ${name} (${reason})`);
  }
}
await Promise.all(Array.from({ length: JOBS }, work));

for (const note of notes.sort().reverse()) console.log(note);
const { pass, fail, skip } = sum;
console.log(`# { total: ${pass + fail + skip}, pass: ${pass}, fail: ${fail}, skip: ${skip} }`);
process.exitCode = fail ? 1 : 0;
