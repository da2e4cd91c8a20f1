import pg from 'pg';
import {
  createOnDemandPool,
  createSocket,
  generateKeyPair,
  type HostOptions,
  type OnDemandPool,
  type OnDemandPoolOptions,
  pinnedHostKeys,
  publicKeyOf,
  type Remote,
} from 'tunnelpool';
import { explainCheck, explainThrown, type Problem } from './explain.js';
import { missingFields, type Pin, type Settings } from './settings.js';

export interface Tenant {
  privateKey: string;
  settings?: Settings;
}

/** Show `newHostKey`, and send it back as `hostKey` if the customer accepts it. */
export type Answer = { ok: true } | (Problem & { newHostKey?: Pin });

/** A `Map` fits. A real store encrypts what it holds. */
export interface Store {
  get(id: string): Tenant | undefined | Promise<Tenant | undefined>;
  set(id: string, tenant: Tenant): unknown;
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

  /** Call it once, when the customer signs up. */
  async add(id: string): Promise<void> {
    const { privateKey } = await generateKeyPair({ comment: 'tenant-databases' });
    await this.#store.set(id, { privateKey });
  }

  /** The line that the customer adds to the bastion's authorized_keys. */
  async publicKey(id: string): Promise<string> {
    return publicKeyOf((await this.#get(id)).privateKey);
  }

  /** Tests the settings, and saves them if they pass. */
  async save(id: string, form: Settings): Promise<Answer> {
    const fields = missingFields(form);
    if (fields.length > 0) return { ok: false, fields, message: 'Fill this in. A port is from 1 to 65535' };
    const { privateKey, settings: earlier } = await this.#get(id);
    const settings = { ...form, hostKey: form.hostKey ?? earlier?.hostKey };
    try {
      const host = hostOf(settings, privateKey);
      const target = { host: settings.databaseHost, port: settings.databasePort };
      const { error, hostKey } = await this.#pool.check(host, { target });
      if (hostKey && error?.reason.startsWith('host-key-')) {
        const newHostKey = { type: hostKey.type, fingerprint: hostKey.fingerprint };
        return { ...explainCheck(error), fields: ['hostKey'], newHostKey };
      }
      if (error) return explainCheck(error);
      await runQuery(this.#pool.host(id, host), settings, 'select 1');
    } catch (error) {
      return explainThrown(error);
    }
    await this.#store.set(id, { privateKey, settings });
    return { ok: true };
  }

  async query(id: string, sql: string, values?: unknown[]): Promise<pg.QueryResultRow[]> {
    const { privateKey, settings } = await this.#get(id);
    if (!settings) throw new Error(`tenant ${JSON.stringify(id)} has no saved settings`);
    return runQuery(this.#pool.host(id, hostOf(settings, privateKey)), settings, sql, values);
  }

  close(): Promise<void> {
    return this.#pool.close();
  }

  async #get(id: string): Promise<Tenant> {
    const tenant = await this.#store.get(id);
    if (!tenant) throw new Error(`there is no tenant ${JSON.stringify(id)}`);
    return tenant;
  }
}

function hostOf(settings: Settings, privateKey: string): HostOptions {
  const { bastionHost: host, bastionPort: port, bastionUser: username, hostKey } = settings;
  const hostKeys = hostKey === undefined ? undefined : pinnedHostKeys([hostKey]);
  return { host, port, username, auth: { privateKey }, hostKeys };
}

async function runQuery(
  bastion: Remote,
  settings: Settings,
  sql: string,
  values?: unknown[],
): Promise<pg.QueryResultRow[]> {
  const socket = createSocket(bastion);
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
