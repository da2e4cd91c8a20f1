#!/usr/bin/env node
import { createRequire } from 'node:module';
import { parseArguments } from './args/arguments.js';
import { HELP } from './args/help.js';
import { openLogFile } from './autossh-environment.js';
import { launch } from './background/launch.js';
import { check } from './check.js';
import { report } from './output/report.js';
import { terminal } from './output/terminal.js';
import { runProgram } from './program.js';
import { run } from './run.js';

void runProgram(async () => {
  const argv = process.argv.slice(2);
  const args = parseArguments(argv);
  if (args.command === 'check') return check(args);
  if (args.command === 'run') {
    const logFile = openLogFile(args);
    if (args.background) return launch(argv, logFile);
    report.file = logFile;
    return run(args, terminal());
  }
  const { version } = createRequire(import.meta.url)('../../package.json') as { version: string };
  process.stdout.write(args.command === 'help' ? HELP : `tunnelpool ${version}\n`);
  return 0;
});
