// Lets `npm start`, `npm test` and the benchmarks run on a fresh clone: installs what is missing, then builds.
import { execSync } from 'node:child_process';
import { readdirSync, readFileSync, statSync } from 'node:fs';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const changedAt = (path) => statSync(join(root, path), { throwIfNoEntry: false })?.mtimeMs ?? 0;
const run = (command) => execSync(command, { cwd: root, stdio: ['ignore', 2, 2] });

if (changedAt('node_modules/.package-lock.json') < changedAt('package-lock.json')) {
  run('npm ci --include=dev');
}

// Left to itself, tap applies the plugins in .taprc only from its second run on.
if (process.argv.includes('--tap')) {
  const built = readFileSync(join(root, 'node_modules/@tapjs/test/test-built/dist/esm/index.js'), 'utf8');
  if (built.includes('@tapjs/typescript')) run('npx tap build');
}

const sources = readdirSync(join(root, 'src'), { recursive: true }).map((file) => join('src', file));
// The build writes this file last.
const builtAt = changedAt('dist/commonjs/library.cjs');
if (sources.some((file) => changedAt(file) > builtAt)) run('npm run --silent build');
