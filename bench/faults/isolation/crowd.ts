// A pool with a `route`, one healthy host, many that are down, and many dials that wait for those.
import { createPool } from 'tunnelpool';
import type { Route } from '../../clients/client.js';
import { loginOptions } from '../../clients/tunnelpool.js';
import { LOOPBACK } from '../../rig/sockets.js';
import { sleep } from '../../rig/time.js';
import type { Dial } from './fleet.js';

export interface Crowd {
  hosts: number;
  dials: number;
  /** Nothing listens on it, at any address. */
  closedPort: number;
  forMs: number;
}

export interface RoutedPool {
  /** Dials through the healthy host. */
  dial: Dial;
  /** Adds the hosts, starts all the dials at once, and lets them wait. Throws if any of them ends. */
  gather(crowd: Crowd): Promise<void>;
}

const loopback = (network: number, at: number): string =>
  `127.${network}.${Math.floor(at / 250)}.${(at % 250) + 1}`;

export function routedPool(route: Route): RoutedPool {
  const healthy = { name: 'healthy', host: LOOPBACK, port: route.port };
  const pool = createPool({
    ...loginOptions(route),
    hosts: [healthy],
    route(to, hosts) {
      const isHealthy = 'host' in to && to.host === LOOPBACK;
      return hosts.map(({ name }) => name).filter((name) => (name === healthy.name) === isHealthy);
    },
  });
  return {
    dial: () => pool.dial({ host: LOOPBACK, port: route.targetPort }),
    async gather({ hosts, dials, closedPort: port, forMs }) {
      pool.update([healthy, ...Array.from({ length: hosts }, (_, at) => ({ host: loopback(1, at), port }))]);
      const waiting = Array.from({ length: dials }, (_, at) => pool.dial({ host: loopback(2, at), port }));
      if (await Promise.race([...waiting, sleep(forMs)]))
        throw new Error('a host that is down carried a dial');
    },
  };
}
