// Runs a module in a process of its own, and calls its functions over IPC.
import { fork } from 'node:child_process';
import { join, relative } from 'node:path';
import { buildSync } from 'esbuild';
import { CACHE, ROOT } from './paths.js';
import type { Call, Reply } from './serve.js';

type Functions<Api> = { [Name in keyof Api]: (...args: never[]) => unknown };

export interface Child<Api extends Functions<Api>> {
  pid: number;
  call<Name extends keyof Api & string>(
    name: Name,
    ...args: Parameters<Api[Name]>
  ): Promise<Awaited<ReturnType<Api[Name]>>>;
  /** Ends the process, and every process that it started. */
  stop(): Promise<void>;
}

/** The process ended while a call was waiting. */
export class Crash extends Error {}

const bundles = new Map<string, string>();
const groups = new Set<number>();

function endGroup(pid: number): void {
  if (!groups.delete(pid)) return;
  try {
    process.kill(-pid, 'SIGKILL');
  } catch (error) {
    if ((error as NodeJS.ErrnoException).code !== 'ESRCH') throw error;
  }
}

process.on('exit', () => groups.forEach(endGroup));
for (const signal of ['SIGINT', 'SIGTERM', 'SIGHUP']) process.on(signal, () => process.exit(1));

// Plain JavaScript keeps a TypeScript loader's thread, memory and start-up time out of the measured process.
function bundle(entry: string): string {
  let outfile = bundles.get(entry);
  if (outfile) return outfile;
  const source = join(ROOT, 'bench', entry);
  outfile = join(CACHE, 'build', relative(ROOT, source).replace(/\.ts$/, '.js'));
  buildSync({
    entryPoints: [source],
    outfile,
    bundle: true,
    packages: 'external',
    platform: 'node',
    format: 'esm',
    target: 'node20',
  });
  bundles.set(entry, outfile);
  return outfile;
}

/** `entry` is a path under bench/ whose module calls `serve`. `prefix` is a command to run Node under. */
export function startChild<Api extends Functions<Api>>(
  entry: string,
  flags: string[] = [],
  prefix: string[] = [],
): Child<Api> {
  const [execPath, ...execArgv] = [...prefix, process.execPath, '--expose-gc', ...flags];
  const child = fork(bundle(entry), {
    execPath,
    execArgv,
    stdio: ['ignore', 'inherit', 'pipe', 'ipc'],
    serialization: 'advanced',
    detached: true,
  });
  const { pid } = child;
  if (pid === undefined) throw new Error(`could not start ${entry}`);
  groups.add(pid);

  let stderr = '';
  child.stderr?.on('data', (chunk: Buffer) => {
    stderr = (stderr + chunk.toString()).slice(-4000);
    if (process.env.DEBUG) process.stderr.write(chunk);
  });

  const waiting = new Map<number, (reply: Reply | Crash) => void>();
  let crash: Crash | undefined;
  child.on('message', (reply: Reply) => waiting.get(reply.id)?.(reply));
  child.on('exit', () => endGroup(pid));
  const ended = new Promise<void>((resolve) =>
    child.on('close', (code, signal) => {
      crash = new Crash(`${entry} ended with ${signal ?? `exit code ${String(code)}`}\n${stderr}`);
      for (const settle of waiting.values()) settle(crash);
      resolve();
    }),
  );

  let lastId = 0;
  return {
    pid,
    call: (name, ...args) =>
      new Promise((resolve, reject) => {
        if (crash) throw crash;
        const id = ++lastId;
        waiting.set(id, (reply) => {
          waiting.delete(id);
          if (reply instanceof Crash) reject(reply);
          else if ('error' in reply) reject(new Error(reply.error));
          else resolve(reply.value as never);
        });
        // A send fails only when the process is gone, which 'close' reports.
        child.send({ id, name, args } satisfies Call, () => undefined);
      }),
    stop: () => {
      endGroup(pid);
      return ended;
    },
  };
}
