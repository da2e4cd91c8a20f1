// npm run bench:smoke: a short pass of every benchmark. Their exit codes say whether they work, not how fast.
import { spawnSync } from 'node:child_process';
import { join } from 'node:path';

const PASSES = {
  speed: ['--rounds', '1', '--scale', '0.05'],
  faults: ['--quick'],
  resilience: ['--quick'],
  soak: ['--minutes', '0.15'],
};

const broken = Object.entries(PASSES).filter(([name, flags]) => {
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
