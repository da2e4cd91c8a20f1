import { randomUUID } from 'node:crypto';
import pg from 'pg';
import {
  createOnDemandPool,
  createSocket,
  type HostKeyPolicy,
  type OnDemandPool,
  type OnDemandPoolOptions,
  pinnedHostKeys,
  type PoolEvents,
  type TunnelSocket,
} from 'tunnelpool';
import { explain, type Problem, problem } from './explain.js';
import { missingFields, type Pin, type Settings } from './settings.js';

export type Saved = Settings & { hostKey: Pin };
export type Answer = { ok: true; hostKey: Pin } | Problem;

/** A `Map` fits. A real store encrypts what it holds. */
export interface Store {
  get(tenant: string): Saved | undefined | Promise<Saved | undefined>;
  set(tenant: string, settings: Saved): unknown;
}

const DIAL_MS = 15_000;

/** Queries each tenant's PostgreSQL through that tenant's bastion. */
export class TenantDatabases {
  readonly #store: Store;
  readonly #pool: OnDemandPool;

  constructor(store: Store, { allowAddress }: Pick<OnDemandPoolOptions, 'allowAddress'> = {}) {
    this.#store = store;
    this.#pool = createOnDemandPool({ allowAddress, deadlines: { dialMs: DIAL_MS } });
  }

  /** Its errors are for your log. Only what `test` and `save` answer is fit for a customer. */
  async query(tenant: string, sql: string, values?: unknown[]): Promise<pg.QueryResultRow[]> {
    const saved = await this.#store.get(tenant);
    if (!saved) throw new Error(`tenant ${JSON.stringify(tenant)} has no saved settings`);
    const socket = this.#socket(`tenant:${tenant}`, saved, pinnedHostKeys([saved.hostKey]));
    return runQuery(socket, saved, sql, values);
  }

  /** Tries the settings once. It saves nothing, and leaves the tenant's own tunnel alone. */
  async test(tenant: string, settings: Settings): Promise<Answer> {
    const missing = missingFields(settings);
    if (missing.length > 0) return problem(missing, 'Fill this in. A port is a number from 1 to 65535.');
    let hostKey = settings.hostKey ?? (await this.#store.get(tenant))?.hostKey;
    const trustOnFirstUse: HostKeyPolicy = {
      verify({ type, fingerprint }) {
        hostKey ??= { type, fingerprint };
        return hostKey.fingerprint === fingerprint;
      },
    };

    // A key of its own gives the test a fresh login, which it can close without harm to the tenant's queries.
    const key = `test:${randomUUID()}`;
    let socket: TunnelSocket | undefined;
    // The pool would retry a bastion that is down until the dial's deadline, while the customer waits.
    const stopAtFailure = ({ host, error }: PoolEvents['attempt']): void => {
      if (host === key && error) socket?.destroy(error);
    };
    this.#pool.on('attempt', stopAtFailure);
    try {
      socket = this.#socket(
        key,
        settings,
        hostKey === undefined ? trustOnFirstUse : pinnedHostKeys([hostKey]),
      );
      await runQuery(socket, settings, 'select 1');
      // No query runs before a host key has been trusted.
      return { ok: true, hostKey: hostKey as Pin };
    } catch (error) {
      return explain(error);
    } finally {
      this.#pool.off('attempt', stopAtFailure);
      // It rejects if the bastion has stalled in the middle of the query, which the answer says already.
      await this.#pool.evict(key, { drainMs: 0 }).catch(() => {});
    }
  }

  /** Saves the settings if they pass the test. With a new private key or host key, this is the whole rotation. */
  async save(tenant: string, settings: Settings): Promise<Answer> {
    const answer = await this.test(tenant, settings);
    if (answer.ok) await this.#store.set(tenant, { ...settings, hostKey: answer.hostKey });
    return answer;
  }

  close(): Promise<void> {
    return this.#pool.close();
  }

  #socket(key: string, settings: Settings, hostKeys: HostKeyPolicy): TunnelSocket {
    const { bastionHost: host, bastionPort: port, bastionUser: username, privateKey, passphrase } = settings;
    const auth = { privateKey, passphrase };
    return createSocket(this.#pool.host(key, { host, port, username, auth, hostKeys }));
  }
}

async function runQuery(
  socket: TunnelSocket,
  settings: Settings,
  sql: string,
  values?: unknown[],
): Promise<pg.QueryResultRow[]> {
  const client = new pg.Client({
    stream: () => socket,
    host: settings.databaseHost,
    port: settings.databasePort,
    database: settings.databaseName,
    user: settings.databaseUser,
    password: settings.databasePassword,
    ssl: false,
    // Longer than a dial, so that the pool gets to say why one failed.
    connectionTimeoutMillis: DIAL_MS + 5000,
    query_timeout: 30_000,
  });
  // The query rejects with the same error. With no listener, it would also end the process.
  client.on('error', () => undefined);
  try {
    await client.connect();
    return (await client.query<pg.QueryResultRow>(sql, values)).rows;
  } finally {
    // pg would wait for the server to hang up, which a customer's server need never do.
    void client.end();
    socket.destroy();
  }
}
