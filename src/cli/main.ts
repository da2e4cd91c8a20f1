#!/usr/bin/env node
import { createRequire } from 'node:module';
import { TunnelError } from '../index.js';
import { parseArguments } from './args/arguments.js';
import { check } from './check.js';
import { HELP } from './args/help.js';
import { messageOf, report } from './output/report.js';
import { run } from './run.js';
import { UsageError } from './args/usage-error.js';

async function main(argv: string[]): Promise<number> {
  const args = parseArguments(argv);
  if (args.command === 'check') return check(args);
  if (args.command === 'run') return run(args);
  const { version } = createRequire(import.meta.url)('../../package.json') as { version: string };
  process.stdout.write(args.command === 'help' ? HELP : `tunnelpool ${version}\n`);
  return 0;
}

// A reader that has gone, such as `head` or a closed log pipe, is no reason to drop the tunnels.
for (const stream of [process.stdout, process.stderr]) stream.on('error', () => undefined);

// Node's own listener prints several lines, even under -q or in the middle of a prompt.
process.removeAllListeners('warning').on('warning', ({ message, cause }) => {
  // Such a warning repeats the error of a `listener` event, which has its own line.
  if (!(cause instanceof TunnelError)) report.info(`warning: ${message}`);
});

main(process.argv.slice(2)).then(
  (exitCode) => {
    process.exitCode = exitCode;
  },
  (error: unknown) => {
    report.fatal(messageOf(error));
    const isUsage =
      error instanceof UsageError || (error instanceof TunnelError && error.reason === 'config');
    process.exitCode = isUsage ? 2 : 1;
  },
);
