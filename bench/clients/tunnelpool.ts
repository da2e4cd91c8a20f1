import { readFileSync } from 'node:fs';
import { createPool, pinnedHostKeys } from 'tunnelpool';
import type { PoolOptions } from 'tunnelpool';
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
