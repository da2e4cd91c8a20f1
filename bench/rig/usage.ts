import { readdirSync, readFileSync } from 'node:fs';
import { sleep } from './time.js';

export const MIB = 2 ** 20;

/** User and system time of the processes in `pids`, in steps of 10 ms. */
export function otherCpuMs(pids: readonly number[]): number {
  let total = 0;
  for (const pid of pids) {
    const stat = readFileSync(`/proc/${pid}/stat`, 'utf8');
    const fields = stat.slice(stat.lastIndexOf(')') + 2).split(' ');
    total += (Number(fields[11]) + Number(fields[12])) * 10;
  }
  return total;
}

/** The same with this process, all threads. */
export function cpuMs(pids: readonly number[] = []): number {
  const { user, system } = process.cpuUsage();
  return (user + system) / 1000 + otherCpuMs(pids);
}

/** `VmRSS` is all that a process has in memory, and `RssAnon` leaves out the files that it shares with others. */
export function residentBytes(pid: number, field: 'VmRSS' | 'RssAnon'): number {
  return (
    Number(new RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync(`/proc/${pid}/status`, 'utf8'))?.[1]) * 1024
  );
}

/** Live heap and buffers of this process, and the private resident memory of the processes in `pids`. */
export async function heldBytes(pids: readonly number[] = []): Promise<number> {
  if (!gc) throw new Error('measuring memory needs --expose-gc');
  // Buffers are freed on another thread, after the collection that found them dead.
  for (let pass = 0; pass < 2; pass++) {
    await sleep(10);
    gc();
  }
  gc();
  const { heapUsed, external } = process.memoryUsage();
  return pids.reduce((total, pid) => total + residentBytes(pid, 'RssAnon'), heapUsed + external);
}

export const descriptors = (): number => readdirSync('/proc/self/fd').length;
