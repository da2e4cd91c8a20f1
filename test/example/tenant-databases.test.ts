import { once } from 'node:events';
import { chmodSync, readdirSync } from 'node:fs';
import { connect, createServer } from 'node:net';
import { join } from 'node:path';
import { pipeline } from 'node:stream';
import { text } from 'node:stream/consumers';
import t from 'tap';
import { startCustomers } from '../../examples/tenant-databases/demo/customers.js';
import { TenantDatabases } from '../../examples/tenant-databases/service/tenant-databases.js';
import { startDns } from '../fixtures/dns.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort, listen } from '../fixtures/listen.js';
import { spawnOwned, tempDir } from '../fixtures/processes.js';
import { startStall, startSynDropper } from '../fixtures/stalls.js';
import { rejection, until } from '../fixtures/waits.js';

const dns = await startDns({ 'bastion.test': ['127.0.0.1'], 'internal.test': ['127.0.0.2'] });
const internal = await listen(createServer(), { host: '127.0.0.2' });
const customers = await startCustomers();
const acme = await customers.add('acme');
t.teardown(() => Promise.all([customers.close(), internal.close(), dns.close()]));

function serviceFor(t, options = { allowAddress: (address) => address === '127.0.0.1' }, store = new Map()) {
  const service = new TenantDatabases(store, options);
  t.teardown(() => service.close());
  return { service, store };
}

async function started(t, starting) {
  const server = await starting;
  t.teardown(() => server.close());
  return server;
}

/** Passes each connection on to the server that `target` gives at that time. */
function startForwarder(t, target) {
  const forward = (socket) =>
    pipeline(socket, connect(target().port, target().host), socket, () => undefined);
  return started(t, listen(createServer(forward)));
}

const pinOf = ({ bastion }) => ({ type: 'ssh-ed25519', fingerprint: bastion.hostKeys[0].fingerprint });
const loginsAt = ({ bastion }) => bastion.log().match(/(?<=Accepted publickey .*)SHA256:\S+/g) ?? [];
const databaseOf = async (service, tenant) =>
  (await service.query(tenant, 'select current_database() as name'))[0].name;
const BASTION = ['bastionHost', 'bastionPort'];
const DATABASE = ['databaseHost', 'databasePort'];

t.test('the demo tells its story, cleans up and exits', async (t) => {
  const scratch = tempDir();
  // PostgreSQL runs as another user if this is root.
  chmodSync(scratch, 0o755);
  const child = spawnOwned(process.execPath, ['--import=tsx', 'examples/tenant-databases/demo/main.ts'], {
    cwd: join(import.meta.dirname, '../..'),
    env: { ...process.env, TMPDIR: scratch },
    timeout: 200_000,
  });
  const [stdout, stderr] = await Promise.all([text(child.stdout), text(child.stderr), once(child, 'close')]);
  t.same({ code: child.exitCode, stderr }, { code: 0, stderr: '' });
  t.match(stdout, /acme queries: .*"acme".*\n.*globex queries: .*"globex"/);
  t.equal(stdout.match(/: mark \w/g)?.length, 9);
  t.match(stdout, 'connections to our own network: 0\n');
  t.match(stdout, /the new key: ok.*\n.*\n {2}[1-9]\d+ queries succeeded, 0 failed\n/);
  t.match(stdout, /mark hostKey\n.*\n {2}accept the new key: ok.*\n {2}globex queries: .*"globex".*\n$/);
  await until(
    () => !readdirSync(scratch).some((name) => name.startsWith('tunnelpool-')),
    'its folders to go',
  );
});

t.test('each mistake marks its fields, and says what to do', async (t) => {
  const { service, store } = serviceFor(t);
  await service.save('acme', acme.settings);
  const saved = structuredClone(store.get('acme'));
  const closedPort = await freePort();
  const web = await started(
    t,
    listen(createServer((socket) => socket.resume().end('HTTP/1.1 400 No\r\n\r\n'))),
  );
  const locked = makeKey({ passphrase: 'right' });
  const initech = await customers.add('initech', ['AllowTcpForwarding no']);
  await customers.admin.query("create user barred nologin password 'secret'");

  const mistakes = {
    'no user': [{ bastionUser: undefined }, ['bastionUser'], /Fill/],
    'no key': [{ privateKey: '' }, ['privateKey'], /Fill/],
    'no database login': [
      { databaseUser: '', databasePassword: '' },
      ['databaseUser', 'databasePassword'],
      /Fill/,
    ],
    'ports that are none': [
      { bastionPort: 65536, databasePort: '5432' },
      ['bastionPort', 'databasePort'],
      /65535/,
    ],
    'a URL': [{ bastionHost: 'ssh://bastion.test' }, ['bastionHost'], /public name/],
    'two ports': [{ bastionHost: `127.0.0.1:${closedPort}` }, BASTION, /own field/],
    'two users': [{ bastionHost: 'other@127.0.0.1' }, ['bastionUser'], /this field only/],
    'a closed bastion port': [{ bastionPort: closedPort }, BASTION, /No SSH server/],
    'a bastion port that is not SSH': [{ bastionPort: web.port }, BASTION, /No SSH server/],
    'a wrong user': [{ bastionUser: 'other' }, ['bastionUser', 'privateKey'], /authorized_keys/],
    'a wrong key': [{ privateKey: makeKey().privateKey }, ['bastionUser', 'privateKey'], /authorized_keys/],
    'a public key': [{ privateKey: acme.key.publicKey }, ['privateKey'], /private key/],
    'no passphrase': [{ privateKey: locked.privateKey }, ['passphrase'], /unlocks/],
    'a wrong passphrase': [{ privateKey: locked.privateKey, passphrase: 'wrong' }, ['passphrase'], /unlocks/],
    'an empty host key': [{ hostKey: '' }, ['hostKey'], /no host key/],
    'no forwarding': [{ ...initech.settings, hostKey: pinOf(initech) }, DATABASE, /AllowTcpForwarding/],
    'a database host with a port': [{ databaseHost: '127.0.0.1:1' }, ['databaseHost'], /no port/],
    'a closed database port': [{ databasePort: closedPort }, DATABASE, /cannot reach/],
    'a database port that is not PostgreSQL': [{ databasePort: web.port }, DATABASE, /does not answer as/],
    'a wrong password': [{ databasePassword: 'guess' }, ['databaseUser', 'databasePassword'], /refused/],
    'a barred user': [{ databaseUser: 'barred', databasePassword: 'secret' }, ['databaseUser'], /log in/],
    'a wrong database': [{ databaseName: 'acne' }, ['databaseName'], /no database/],
    "another's database": [{ databaseName: 'initech' }, ['databaseUser', 'databaseName'], /CONNECT/],
  };
  for (const [name, [mistake, fields, advice]] of Object.entries(mistakes)) {
    const answer = await service.save('acme', { ...acme.settings, ...mistake });
    t.strictSame(answer, { ok: false, fields, advice: answer.advice }, name);
    t.match(answer.advice, advice, name);
    t.equal(await databaseOf(service, 'acme'), 'acme', 'the saved settings still work');
  }
  t.strictSame(store.get('acme'), saved);
  t.equal(web.accepted, 2, 'a test makes one attempt');
});

t.test('a peer that stays silent is named too', async (t) => {
  const { service } = serviceFor(t);
  const [silent, silentKex, dropper] = await Promise.all(
    [startStall('silence'), startStall('silent-kex'), startSynDropper()].map((each) => started(t, each)),
  );
  const mistakes = [
    [{ bastionPort: dropper.port }, BASTION, /No SSH server/],
    [{ bastionPort: silent.port }, BASTION, /No SSH server/],
    [{ bastionPort: silentKex.port }, BASTION, /secure connection/],
    [{ databasePort: dropper.port }, DATABASE, /cannot reach/],
    [{ databasePort: silent.port }, DATABASE, /does not answer as/],
  ];
  await Promise.all(
    mistakes.map(async ([mistake, fields, advice]) =>
      t.match(await service.test('acme', { ...acme.settings, ...mistake }), { fields, advice }),
    ),
  );
});

t.test("a customer can neither reach nor map the service's own network", async (t) => {
  const { service } = serviceFor(t);
  const tryHost = (bastionHost) =>
    service.test('acme', { ...acme.settings, bastionHost, bastionPort: internal.port });
  const unknown = await tryHost('unknown.test');
  t.strictSame(unknown.fields, ['bastionHost']);
  for (const host of ['127.0.0.2', '::ffff:127.0.0.2', 'internal.test'])
    t.strictSame(await tryHost(host), unknown, host);
  t.equal(internal.accepted, 0);

  const forwarder = await startForwarder(t, () => acme.bastion);
  const settings = { ...acme.settings, bastionPort: forwarder.port };
  t.strictSame(
    await serviceFor(t, {}).service.test('acme', settings),
    unknown,
    'the default refuses loopback',
  );
  t.equal(forwarder.accepted, 0);
});

t.test('a test saves nothing and leaves no tunnel', async (t) => {
  const { service, store } = serviceFor(t);
  const forwarder = await startForwarder(t, () => acme.bastion);
  const answer = await service.test('acme', { ...acme.settings, bastionPort: forwarder.port });
  t.strictSame(answer, { ok: true, hostKey: pinOf(acme) });
  t.equal(store.size, 0);
  await t.rejects(service.query('acme', 'select 1'), /"acme" has no saved settings/);
  await until(() => forwarder.sockets.size === 0, 'the tunnel to close');
});

t.test('the first host key is kept in the store, until the customer accepts another', async (t) => {
  const globex = await customers.add('globex');
  const { service: first, store } = serviceFor(t);
  await first.save('globex', globex.settings);
  const firstPin = pinOf(globex);
  t.strictSame(store.get('globex').hostKey, firstPin);
  await globex.rebuildBastion();

  const { service } = serviceFor(t, undefined, store);
  t.match(await rejection(databaseOf(service, 'globex')), { reason: 'host-key-changed' });
  const answer = await service.save('globex', globex.settings);
  t.match(answer, { ok: false, fields: ['hostKey'], advice: /accept the new key/ });
  t.strictSame(answer.newHostKey, pinOf(globex));

  await globex.rebuildBastion();
  const late = await service.save('globex', { ...globex.settings, hostKey: answer.newHostKey });
  t.strictSame(late.newHostKey, pinOf(globex), 'accepting one key accepts no other');
  t.strictSame([store.get('globex').hostKey, loginsAt(globex)], [firstPin, []]);

  await service.save('globex', { ...globex.settings, hostKey: late.newHostKey });
  t.equal(await databaseOf(service, 'globex'), 'globex');
});

t.test('a tunnel to a host whose key is no longer trusted carries no further query', async (t) => {
  const [old, next] = [await customers.add('old'), await customers.add('next')];
  next.authorize(old.key);
  let target = old.bastion;
  const balancer = await startForwarder(t, () => target);
  const { service } = serviceFor(t);
  const settings = { ...old.settings, bastionPort: balancer.port };
  await service.save('old', settings);
  await databaseOf(service, 'old');
  target = next.bastion;
  await service.save('old', { ...settings, hostKey: pinOf(next) });
  await databaseOf(service, 'old');
  t.equal(loginsAt(next).length, 2, "the test's login, and the query's");
});

t.test('a rotation fails no query, not even one that runs all through it', async (t) => {
  const hooli = await customers.add('hooli');
  const { service } = serviceFor(t);
  await service.save('hooli', hooli.settings);
  await customers.admin.query('begin; lock table pg_catalog.pg_shdescription');
  const running = service.query('hooli', 'select count(*) >= 0 as done from pg_shdescription');
  await until(async () => (await customers.admin.query('select from pg_locks where not granted')).rowCount);

  const next = makeKey({ passphrase: 'right' });
  hooli.authorize(hooli.key, next);
  await service.save('hooli', { ...hooli.settings, privateKey: next.privateKey, passphrase: 'right' });
  hooli.authorize(next);
  const names = await Promise.all([1, 2, 3].map(() => databaseOf(service, 'hooli')));
  t.strictSame(names, ['hooli', 'hooli', 'hooli']);
  await customers.admin.query('commit');
  t.strictSame(await running, [{ done: true }]);
  const [before, after] = [hooli.key.fingerprint, next.fingerprint];
  t.strictSame(
    loginsAt(hooli),
    [before, before, after, after],
    'for each key, one test and one shared tunnel',
  );
});

t.test('a bastion that dies under a query fails that query, and no more', async (t) => {
  const umbrella = await customers.add('umbrella');
  const { service } = serviceFor(t);
  await service.save('umbrella', umbrella.settings);
  const failure = rejection(service.query('umbrella', 'select pg_sleep(600)'));
  await until(
    async () =>
      (await customers.admin.query("select from pg_stat_activity where wait_event = 'PgSleep'")).rowCount,
  );
  await umbrella.bastion.restart();
  t.type(await failure, Error);
  t.equal(await databaseOf(service, 'umbrella'), 'umbrella');
});
