// Installs the Kubernetes service's own dependencies, if they are missing or stale.
import { execSync } from 'node:child_process';
import { statSync } from 'node:fs';
import { join } from 'node:path';

const service = join(import.meta.dirname, '../../examples/apiserver-to-node/service');
const changedAt = (path) => statSync(join(service, path), { throwIfNoEntry: false })?.mtimeMs ?? 0;

if (changedAt('node_modules/.package-lock.json') < changedAt('package-lock.json'))
  execSync('npm ci --include=dev --ignore-scripts', { cwd: service, stdio: ['ignore', 2, 2] });
