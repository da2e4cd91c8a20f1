// A client that is a program of its own, which forwards a local port.
import { spawn } from 'node:child_process';
import { connectTo } from '../rig/sockets.js';
import type { Client } from './client.js';

/** No outgoing connection takes a port of this address, so a port that was free stays free. */
export const FORWARD_HOST = '127.0.0.2';

export interface Forwarder {
  program: string;
  args: string[];
  env?: Record<string, string>;
  /** Where it listens, on `FORWARD_HOST`. */
  port: number;
  /** Whether to wait for its first output, which says that it is ready. Default: true. */
  waits?: boolean;
}

export async function startForwarder({ program, args, env, port, waits = true }: Forwarder): Promise<Client> {
  const child = spawn(program, args, { env: { PATH: process.env.PATH, SHELL: '/bin/sh', ...env } });
  let stderr = '';
  child.stderr.on('data', (chunk: Buffer) => (stderr = (stderr + chunk.toString()).slice(-1000)));
  const exited = new Promise<void>((resolve) => child.on('close', () => resolve()));
  await new Promise((resolve, reject) => {
    child.stdout.on('data', resolve);
    child.on('error', reject);
    if (!waits) child.on('spawn', resolve);
    void exited.then(() =>
      reject(Object.assign(new Error(stderr), { code: `exit ${child.exitCode ?? ''}` })),
    );
  });
  return {
    dial: () => connectTo(port, FORWARD_HOST),
    close: () => {
      child.kill();
      return exited;
    },
    pids: child.pid ? [child.pid] : [],
  };
}
