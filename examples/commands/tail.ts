import { createInterface } from 'node:readline';
import type { Remote } from 'tunnelpool';

const quote = (path: string): string => `'${path.replaceAll("'", `'\\''`)}'`;

/**
 * Gives the last 10 lines of a file on a host, and then each new one, until `signal` aborts or you leave the loop.
 *
 *     for await (const line of tail(pool.host('deploy@bastion.example.com'), '/var/log/app.log')) console.log(line);
 *
 * With `resume: true`, the loop outlives a lost connection and misses no line. Otherwise it throws: call `tail` again to
 * go on.
 */
export async function* tail(host: Remote, file: string, signal?: AbortSignal): AsyncGenerator<string> {
  try {
    const { stdout, stderr } = await host.spawn(`tail -n 10 -F -- ${quote(file)}`, { signal });
    // With `pipe`, each command that is cut would leave its listeners on process.stderr.
    stderr.on('data', (chunk: Buffer) => process.stderr.write(chunk));
    try {
      yield* createInterface({ input: stdout });
    } finally {
      // This stops the command.
      stdout.destroy();
    }
  } catch (error) {
    if (!signal?.aborted) throw error;
  }
}
