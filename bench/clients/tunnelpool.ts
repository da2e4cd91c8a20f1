import { readFileSync } from 'node:fs';
import { createPool, pinnedHostKeys } from 'tunnelpool';
import type { Host, HostOptions, PoolOptions } from 'tunnelpool';
import { LOOPBACK } from '../rig/sockets.js';
import { sleep } from '../rig/time.js';
import { hostOf } from './client.js';
import type { Login, Open } from './client.js';

/** Says who logs in and whom to trust. All else stays at its default. */
export function loginOptions(login: Login): Omit<PoolOptions, 'hosts'> {
  return {
    username: login.username,
    auth: { privateKey: readFileSync(login.keyFile), passphrase: login.passphrase },
    hostKeys: pinnedHostKeys([login.hostKey]),
  };
}

/** The benchmarks' hosts share one loopback, so any of them will do for a target there. A string is `host:port`. */
export function replicas(hosts: readonly Host[]): HostOptions[] {
  return hosts.map((entry) => {
    if (typeof entry !== 'string') return { ...entry, serves: [LOOPBACK] };
    const [host = '', port] = entry.split(':');
    return { name: entry, host, port: Number(port), serves: [LOOPBACK] };
  });
}

export const openTunnelpool: Open = async (route) => {
  const pool = createPool({
    ...loginOptions(route),
    ...route.pool,
    hosts: [`${hostOf(route)}:${route.port}`],
  });
  const target = { host: LOOPBACK, port: route.targetPort };
  await pool.ready();
  // A socket never moves, so those that are dialed before the other tunnels are up would all stay on the first.
  while ((pool.status()[0]?.tunnels ?? 0) < (route.pool?.tunnels?.min ?? 1)) await sleep(10);
  return { dial: () => pool.dial(target), close: () => pool.close(), pids: [] };
};

export const resuming =
  (resume: PoolOptions['resume']): Open =>
  (route) =>
    openTunnelpool({ ...route, pool: { ...route.pool, resume } });
