// Stands in for the customers: a real sshd for each, and one real PostgreSQL with a database and a user for each.
import { randomUUID } from 'node:crypto';
import pg from 'pg';
import { startPostgres } from '../../../test/fixtures/databases.js';
import { makeKey } from '../../../test/fixtures/keys.js';
import { type Sshd, startSshd } from '../../../test/fixtures/sshd.js';
import type { Settings } from '../service/settings.js';

export interface Customer {
  /** The form, filled in correctly. */
  settings: Settings;
  bastion: Sshd;
  /** Puts a bastion with a new host key at the same address. */
  rebuildBastion(): Promise<void>;
}

export interface Customers {
  /** Its bastion takes `publicKey`. `config` has lines of sshd_config. */
  add(name: string, publicKey: string, config?: string[]): Promise<Customer>;
  /** A connection as PostgreSQL's superuser, through no bastion. */
  admin: pg.Client;
  close(): Promise<void>;
}

export async function startCustomers(): Promise<Customers> {
  const password = randomUUID();
  const postgres = await startPostgres({ password });
  const [host, { port }] = ['127.0.0.1', postgres];
  const admin = new pg.Client({ host, port, user: 'app', password, database: 'postgres', ssl: false });
  await admin.connect();
  const customers: Customer[] = [];

  async function add(name: string, publicKey: string, config: string[] = []): Promise<Customer> {
    const [databasePassword, id] = [randomUUID(), pg.escapeIdentifier(name)];
    await admin.query(`create user ${id} password ${pg.escapeLiteral(databasePassword)}`);
    await admin.query(`create database ${id} owner ${id}`);
    await admin.query(`revoke connect on database ${id} from public`);
    const start = (at?: number): Promise<Sshd> =>
      startSshd({ port: at, config, username: 'tunnel', hostKeys: [makeKey()], authorizedKeys: [publicKey] });
    const bastion = await start();
    const customer: Customer = {
      bastion,
      settings: {
        bastionHost: bastion.host,
        bastionPort: bastion.port,
        bastionUser: bastion.username,
        databaseHost: host,
        databasePort: port,
        databaseName: name,
        databaseUser: name,
        databasePassword,
      },
      async rebuildBastion() {
        await customer.bastion.stop();
        customer.bastion = await start(bastion.port);
      },
    };
    customers.push(customer);
    return customer;
  }

  async function close(): Promise<void> {
    await admin.end();
    await Promise.all([postgres.close(), ...customers.map(({ bastion }) => bastion.stop())]);
  }

  return { add, admin, close };
}
