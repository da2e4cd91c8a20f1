import { createServer } from 'node:net';
import { freePort, listen } from '../../../test/fixtures/listen.js';
import type { Settings } from '../service/settings.js';
import { type Answer, type Tenant, TenantDatabases } from '../service/tenant-databases.js';
import { type Customer, startCustomers } from './customers.js';

console.log('Starting PostgreSQL and two bastions on loopback. A first run may have to fetch them.');
const customers = await startCustomers();
const internal = await listen(createServer(), { host: '127.0.0.2' });
// The default allows no loopback address. Here 127.0.0.1 plays the internet, and 127.0.0.2 our own network.
const service = new TenantDatabases(new Map<string, Tenant>(), {
  allowAddress: (address) => address === '127.0.0.1',
});

async function save(what: string, id: string, settings: Settings): Promise<Answer> {
  const answer = await service.save(id, settings);
  console.log(`  ${what}: ${answer.ok ? 'ok' : `mark ${answer.fields.join(', ')}\n    ${answer.message}`}`);
  return answer;
}

async function signUp(id: string, config?: string[]): Promise<Customer> {
  await service.add(id);
  const publicKey = await service.publicKey(id);
  console.log(`  ${id} authorizes ${publicKey}`);
  return customers.add(id, publicKey, config);
}

async function confirmHostKey(id: string, { settings }: Customer): Promise<void> {
  const answer = await save(`${id} sends the form`, id, settings);
  if (!answer.ok) await save('and accepts that key', id, { ...settings, hostKey: answer.newHostKey });
}

async function showQuery(id: string): Promise<void> {
  console.log(`  ${id} queries: ${JSON.stringify(await service.query(id, 'select current_database()'))}`);
}

try {
  console.log("\n1. A customer authorizes our key, and confirms its bastion's.");
  const acme = await signUp('acme');
  await confirmHostKey('acme', acme);
  await showQuery('acme');

  console.log('\n2. The connection test says which field is wrong.');
  const mistakes: Record<string, Partial<Settings>> = {
    'an address in our own network': { bastionHost: internal.host, bastionPort: internal.port },
    'a wrong bastion port': { bastionPort: await freePort() },
    'a wrong user': { bastionUser: 'tunel' },
    'a wrong database port': { databasePort: await freePort() },
    'a wrong database password': { databasePassword: 'guess' },
  };
  for (const [what, mistake] of Object.entries(mistakes))
    await save(what, 'acme', { ...acme.settings, ...mistake });
  console.log(`  connections to our own network: ${internal.accepted}`);

  console.log("\n3. Another customer's bastion forwards nothing.");
  await confirmHostKey('initech', await signUp('initech', ['AllowTcpForwarding no']));

  console.log('\n4. acme rebuilds its bastion.');
  await acme.rebuildBastion();
  await confirmHostKey('acme', acme);
  await showQuery('acme');
} finally {
  await service.close();
  await Promise.all([customers.close(), internal.close()]);
}
