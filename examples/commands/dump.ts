import { createWriteStream } from 'node:fs';
import { rename } from 'node:fs/promises';
import { pipeline } from 'node:stream/promises';
import type { Remote } from 'tunnelpool';

/**
 * Saves a command's output in a local file, which gets its name only if the output is complete. A dump that fails leaves
 * a .part file.
 *
 *     await dump(pool.host('deploy@bastion.example.com'), 'pg_dump -Fc app', 'app.dump');
 */
export async function dump(host: Remote, command: string, file: string): Promise<void> {
  const { stdin, stdout, stderr, exited } = await host.spawn(command);
  stdin.end();
  // With `pipe`, each command that is cut would leave its listeners on process.stderr.
  stderr.on('data', (chunk: Buffer) => process.stderr.write(chunk));
  await pipeline(stdout, createWriteStream(`${file}.part`));
  const { exitCode, signal } = await exited;
  if (exitCode !== 0) throw new Error(`The dump ended with ${String(signal ?? exitCode)}`);
  await rename(`${file}.part`, file);
}
