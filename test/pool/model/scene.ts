// One story with a pool of hosts in memory, under the default deadlines and on a fake clock.
import t from 'tap';
import { insecureAcceptAnyHostKey } from 'tunnelpool';
import { TenantPool } from '../../../dist/pool/on-demand/on-demand-pool.js';
import { Pool } from '../../../dist/pool/pool.js';
import { PORTS, withFakeTime, World } from './world.js';

const LOGIN = { username: 'user', auth: { password: 'unused' }, hostKeys: insecureAcceptAnyHostKey() };

export function scene(name, { onDemand, ...options }, play) {
  t.test(name, (t) =>
    withFakeTime(1, async (clock) => {
      const world = new World();
      const pool = onDemand
        ? new TenantPool({ ...LOGIN, ...options }, world.openTunnel)
        : new Pool({ hosts: ['a'], ...LOGIN, ...options }, world.openTunnel);
      const logins = [];
      pool.on('attempt', () => logins.push(Date.now()));
      /** Gives an object that gains the dial's `socket` or `error`, and then the socket's own `error`. */
      const dial = (host = '192.0.2.1', { through = pool, port = PORTS.open, ...limits } = {}) => {
        const result = {};
        const fail = (error) => Object.assign(result, { error, at: Date.now() });
        through.dial({ host, port }, limits).then((socket) => {
          Object.assign(result, { socket: socket.on('error', fail).resume(), at: Date.now() });
        }, fail);
        return result;
      };
      await play({ t, world, clock, pool, logins, dial, wait: (ms) => clock.tickAsync(ms) });
      await Promise.all([pool.close({ drainMs: 0 }).catch(() => {}), clock.tickAsync(1000)]);
      t.equal(clock.countTimers(), 0, 'no timer is left');
    }),
  );
}
