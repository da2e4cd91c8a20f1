// npm run bench:smoke: a short pass of every benchmark. Their exit codes say whether they work, not how fast.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';
import { MEASURE_NAMES, MEASURES } from './speed/measures.js';

const BRIEF = ['--rounds', '1', '--scale', '0.05'];
const measuresOn = (link: boolean): string[] => [
  '--measures',
  MEASURE_NAMES.filter((name) => Boolean(MEASURES[name].link) === link).join(),
];

const PASSES: [name: string, flags: string[]][] = [
  ['speed', [...BRIEF, ...measuresOn(false), '--servers', 'system']],
  // Every sample on a link waits for a handshake, so the peers make only one trip across.
  ['speed', [...BRIEF, ...measuresOn(true), '--clients', 'tunnelpool,resume']],
  ['speed', [...BRIEF, '--measures', 'cold-50', '--servers', 'system']],
  ['faults', ['--quick']],
  ['resilience', ['--quick']],
  ['soak', ['--minutes', '0.15']],
  ['soak', ['--minutes', '0.15', '--resume']],
];

const broken = PASSES.filter(([name, flags]) => {
  console.log(`\n# ${name} ${flags.join(' ')}\n`);
  const script = join(import.meta.dirname, name, 'main.ts');
  return (
    spawnSync(process.execPath, [...process.execArgv, script, ...flags], { stdio: 'inherit' }).status !== 0
  );
});

console.log(
  broken.length
    ? `\nBroken: ${broken.map(([name]) => name).join(', ')}`
    : '\nEvery benchmark ran. A pass this short says nothing about speed.',
);
process.exitCode = broken.length ? 1 : 0;
