// ioredis through a pool: one server, a cluster, or a master that sentinels name.
import type { Socket } from 'node:net';
import { connect as connectTls } from 'node:tls';
import {
  AbstractConnector,
  Cluster,
  type ClusterNode,
  type ClusterOptions,
  Redis,
  type RedisOptions,
} from 'ioredis';
import { createSocket, type Dialer } from 'tunnelpool';

type ConnectorClass = NonNullable<RedisOptions['Connector']>;

/**
 * The `Connector` option of a client whose connections go through `dialer`. `tls` and `path` work as usual. With `role`,
 * the client leaves a server that has another role, and connects again.
 */
export function through(dialer: Dialer, role?: 'master'): ConnectorClass {
  return class extends AbstractConnector {
    options: RedisOptions;

    constructor(options: unknown) {
      super(2000); // This is ioredis's default disconnectTimeout.
      this.options = options as RedisOptions;
    }

    override check(info: { role?: string }): boolean {
      return role === undefined || info.role === role;
    }

    connect(): Promise<Socket> {
      const { host, port, path, tls } = this.options;
      const socket = createSocket(dialer).connect({ host, port, path });
      // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- It acts as a net.Socket.
      this.stream = tls ? connectTls(Object.assign({ host, socket }, tls)) : socket;
      return Promise.resolve(this.stream.once('error', (error: Error) => (this.firstError = error)));
    }
  };
}

/**
 * A cluster whose every node is dialed through `dialer`:
 *
 *     const cluster = createCluster(pool, [{ host: 'cache.internal', port: 6379 }]);
 *     cluster.on('error', console.error).on('node error', console.error);
 *
 * `cluster.subscribe` ignores `redisOptions.Connector`, and would connect directly. So this also makes the connector the
 * default of ALL ioredis clients in the process. To keep some outside the pool, pass `setDefault: false`, and subscribe
 * with a plain `Redis` that has `Connector: through(pool)`.
 */
export function createCluster(
  dialer: Dialer,
  nodes: ClusterNode[],
  { setDefault = true, ...options }: ClusterOptions & { setDefault?: boolean } = {},
): Cluster {
  const Connector = through(dialer);
  if (setDefault) Object.assign(Redis['defaultOptions'] as RedisOptions, { Connector });
  return new Cluster(nodes, {
    // The SSH host resolves the names.
    dnsLookup: (name, done) => done(null, name),
    ...options,
    redisOptions: { ...options.redisOptions, Connector },
  });
}

/**
 * ioredis ignores its `sentinels` option when it has a connector. This one asks the sentinels for the master before each
 * connection, and so follows a failover:
 *
 *     const sentinels = ['sentinel-1.internal:26379', 'sentinel-2.internal:26379'];
 *     const Connector = throughSentinels(pool, 'mymaster', sentinels);
 *     const redis = new Redis({ Connector }).on('error', console.error);
 *
 * The sentinels' `password` and `tls` go in `sentinelOptions`, and the master's go to `new Redis`. The master's `tls`
 * also needs a `servername`.
 */
export function throughSentinels(
  dialer: Dialer,
  masterName: string,
  sentinels: string[],
  sentinelOptions: RedisOptions = {},
): ConnectorClass {
  async function findMaster(address: string): Promise<{ host: string; port: number }> {
    const sentinel = new Redis(address, {
      commandTimeout: 5000,
      ...sentinelOptions,
      Connector: through(dialer),
      retryStrategy: null,
    });
    const reply = sentinel.on('error', console.error).call('SENTINEL', 'get-master-addr-by-name', masterName);
    const master = (await reply.finally(() => sentinel.disconnect())) as [string, string] | null;
    if (!master) throw new Error(`${address} knows no master of that name`);
    return { host: master[0], port: Number(master[1]) };
  }

  const toMaster: Dialer = {
    dial: async (_to, options) => dialer.dial(await Promise.any(sentinels.map(findMaster)), options),
  };
  // During a failover, a sentinel may still name a server that has become a replica.
  return through(toMaster, 'master');
}
