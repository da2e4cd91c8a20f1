// The process of a service that reaches each of its tenants through one on-demand pool.
import { monitorEventLoopDelay } from 'node:perf_hooks';
import { getHeapCodeStatistics, queryObjects } from 'node:v8';
import { createOnDemandPool, pinnedHostKeys, TunnelError } from 'tunnelpool';
import type { OnDemandPool, OnDemandPoolOptions } from 'tunnelpool';
import { dialAndRequest } from '../rig/requests.js';
import { serve } from '../rig/serve.js';
import { ignore, LOOPBACK } from '../rig/sockets.js';
import { now, sleep } from '../rig/time.js';
import { descriptors, heldBytes } from '../rig/usage.js';

/** What a tenant has typed into the service's form. */
export interface Account {
  host: string;
  port: number;
  username: string;
  auth: { privateKey: string; passphrase?: string };
  hostKey: string;
  deadlines?: OnDemandPoolOptions['deadlines'];
}

export interface Load {
  /** One for each tenant, in the order of their calls. */
  accounts: Account[];
  callers: number;
  targetPort: number;
}

export interface Call {
  /** Absent if the dial failed. */
  dialMs?: number;
  failure?: Partial<Pick<TunnelError, 'reason' | 'phase' | 'option'>> & { message: string };
}

export interface Served {
  /** In the order of the accounts. */
  calls: Call[];
  ms: number;
  mostPlaces: number;
  /** How many calls waited for a place, at the end of each attempt. */
  lineLengths: number[];
  longestDelayMs: number;
  p99DelayMs: number;
}

let pool: OnDemandPool | undefined;

function current(): OnDemandPool {
  if (!pool) throw new Error('no pool is open');
  return pool;
}

async function callTenant(key: string, { hostKey, ...account }: Account, port: number): Promise<Call> {
  const call: Call = {};
  const startedAt = now();
  try {
    await dialAndRequest(async () => {
      const remote = current().host(key, { ...account, hostKeys: pinnedHostKeys([hostKey]) });
      const socket = await remote.dial({ host: LOOPBACK, port });
      call.dialMs = now() - startedAt;
      return socket;
    });
  } catch (error) {
    const { reason, phase, option } = error instanceof TunnelError ? error : ({} as Partial<TunnelError>);
    call.failure = { reason, phase, option, message: String(error) };
  }
  return call;
}

/** Each caller takes the next tenant as soon as its last call has ended. */
async function serveTenants({ accounts, callers, targetPort }: Load): Promise<Served> {
  const calls: Call[] = [];
  const calling = new Set<string>();
  const lineLengths: number[] = [];
  let mostPlaces = 0;
  const countPlaces = (): void => {
    const hosts = current().status();
    mostPlaces = Math.max(mostPlaces, hosts.length);
    lineLengths.push(calling.size - hosts.filter(({ name }) => calling.has(name)).length);
  };
  const queue = accounts.entries();
  const caller = async (): Promise<void> => {
    for (const [at, account] of queue) {
      const key = `tenant-${at}`;
      calling.add(key);
      calls[at] = await callTenant(key, account, targetPort);
      calling.delete(key);
    }
  };

  const delay = monitorEventLoopDelay({ resolution: 5 });
  delay.enable();
  // The monitor ignores the time before its first tick.
  await sleep(20);
  current().on('attempt', countPlaces);
  const startedAt = now();
  await Promise.all(Array.from({ length: callers }, caller));
  const ms = now() - startedAt;
  current().off('attempt', countPlaces);
  await sleep(20);
  delay.disable();
  const [longestDelayMs, p99DelayMs] = [delay.max / 1e6, delay.percentile(99) / 1e6];
  return { calls, ms, mostPlaces, lineLengths, longestDelayMs, p99DelayMs };
}

const sampleTimer = setTimeout(ignore);

/** Asks the heap, because Node's list of active resources leaves out a timer that does not keep the process alive. */
const timers = (): number => queryObjects(sampleTimer.constructor, { format: 'count' });

/** Leaves out compiled code, which V8 goes on adding long after a warm-up. */
async function dataBytes(): Promise<number> {
  const bytes = await heldBytes();
  const code = getHeapCodeStatistics();
  return bytes - code.code_and_metadata_size - code.bytecode_and_metadata_size;
}

const api = {
  serveTenants,
  timers,
  open(options: Pick<OnDemandPoolOptions, 'maxHosts' | 'idleMs'>): void {
    pool = createOnDemandPool({ ...options, allowAddress: (address) => address.startsWith('127.') });
  },
  hosts: (): number => current().status().length,
  usage: async () => ({ bytes: await dataBytes(), descriptors: descriptors() }),

  /** Closes the pool and lets go of it, so that the heap loses all that it held. */
  async discard(): Promise<void> {
    const discarded = new WeakRef(current());
    await current().close({ drainMs: 0 });
    pool = undefined;
    await heldBytes();
    if (discarded.deref()) throw new Error('something still holds the closed pool');
  },
};

export type TenantsWorker = typeof api;
serve(api);
