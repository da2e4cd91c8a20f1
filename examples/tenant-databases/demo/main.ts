import { createServer } from 'node:net';
import { makeKey } from '../../../test/fixtures/keys.js';
import { freePort, listen } from '../../../test/fixtures/listen.js';
import type { Settings } from '../service/settings.js';
import { type Answer, type Saved, TenantDatabases } from '../service/tenant-databases.js';
import { type Customer, startCustomers } from './customers.js';

console.log('Starting PostgreSQL and three bastions on loopback. A first run may have to fetch them.');
const customers = await startCustomers();
const internal = await listen(createServer(), { host: '127.0.0.2' });
// The default allows no loopback address. Here 127.0.0.1 plays the internet, and 127.0.0.2 our own network.
const service = new TenantDatabases(new Map<string, Saved>(), {
  allowAddress: (address) => address === '127.0.0.1',
});

function show(what: string, answer: Answer): void {
  if (answer.ok) console.log(`  ${what}: ok, host key ${answer.hostKey.fingerprint}`);
  else console.log(`  ${what}: mark ${answer.fields.join(', ')}\n    "${answer.advice}"`);
}

async function showQuery(tenant: string): Promise<void> {
  const rows = await service.query(tenant, 'select current_database()');
  console.log(`  ${tenant} queries: ${JSON.stringify(rows)}`);
}

async function showMistakes({ settings }: Customer): Promise<void> {
  const mistakes: Record<string, Partial<Settings>> = {
    'an address in our own network': { bastionHost: internal.host, bastionPort: internal.port },
    'a wrong bastion port': { bastionPort: await freePort() },
    'a wrong user': { bastionUser: 'tunel' },
    'half a key': { privateKey: settings.privateKey.slice(0, 200) },
    'no passphrase': { privateKey: makeKey({ passphrase: 'open sesame' }).privateKey },
    'a wrong database port': { databasePort: await freePort() },
    'a wrong database password': { databasePassword: 'guess' },
  };
  for (const [what, mistake] of Object.entries(mistakes))
    show(what, await service.test('acme', { ...settings, ...mistake }));
}

async function showRotation(customer: Customer): Promise<void> {
  const tally = { succeeded: 0, failed: 0 };
  const queryOnce = (): Promise<number> =>
    service.query('acme', 'select pg_sleep(0.02)').then(
      () => tally.succeeded++,
      () => tally.failed++,
    );
  let rotating = true;
  const workers = Array.from({ length: 4 }, async () => {
    while (rotating) await queryOnce();
    // These start after the old key was withdrawn.
    for (let count = 0; count < 5; count++) await queryOnce();
  });
  try {
    const next = makeKey();
    customer.authorize(customer.key, next);
    show('the new key', await service.save('acme', { ...customer.settings, privateKey: next.privateKey }));
    customer.authorize(next);
    console.log('  the old key is taken off the bastion');
  } finally {
    rotating = false;
    await Promise.all(workers);
  }
  console.log(`  ${tally.succeeded} queries succeeded, ${tally.failed} failed`);
  if (tally.failed > 0) process.exitCode = 1;
}

try {
  const [acme, globex] = [await customers.add('acme'), await customers.add('globex')];
  const initech = await customers.add('initech', ['AllowTcpForwarding no']);

  console.log("\n1. Two tenants save their settings. Each bastion's key is trusted on first use.");
  show('acme', await service.save('acme', acme.settings));
  show('globex', await service.save('globex', globex.settings));
  await showQuery('acme');
  await showQuery('globex');

  console.log('\n2. The connection test says which field is wrong.');
  await showMistakes(acme);
  show('a bastion that forwards nothing', await service.test('initech', initech.settings));
  console.log(`  connections to our own network: ${internal.accepted}`);

  console.log('\n3. acme rotates its private key while queries run.');
  await showRotation(acme);

  console.log('\n4. globex rebuilds its bastion.');
  await globex.rebuildBastion();
  const answer = await service.test('globex', globex.settings);
  show('the same settings', answer);
  const hostKey = answer.ok ? undefined : answer.newHostKey;
  show('accept the new key', await service.save('globex', { ...globex.settings, hostKey }));
  await showQuery('globex');
} finally {
  await service.close();
  await Promise.all([customers.close(), internal.close()]);
}
