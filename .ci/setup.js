// Lets `npm start`, `npm test` and the benchmarks run on a fresh clone: installs what is missing, then builds.
import { execSync } from 'node:child_process';
import { readdirSync, statSync } from 'node:fs';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const changedAt = (path) => statSync(join(root, path), { throwIfNoEntry: false })?.mtimeMs ?? 0;
const run = (command) => execSync(command, { cwd: root, stdio: ['ignore', 2, 2] });

if (changedAt('node_modules/.package-lock.json') < changedAt('package-lock.json'))
  run('npm ci --include=dev');

const sources = readdirSync(join(root, 'src'), { recursive: true }).map((file) => join('src', file));
if (sources.some((file) => changedAt(file) > changedAt('dist/index.js'))) run('npm run --silent build');
