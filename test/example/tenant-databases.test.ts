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
import { freePort, listen } from '../fixtures/listen.js';
import { spawnOwned, tempDir } from '../fixtures/processes.js';
import { startStall, startSynDropper } from '../fixtures/stalls.js';
import { rejection, until } from '../fixtures/waits.js';

const dns = await startDns({ 'bastion.test': ['127.0.0.1'], 'internal.test': ['127.0.0.2'] });
const internal = await listen(createServer(), { host: '127.0.0.2' });
const customers = await startCustomers();
t.teardown(() => Promise.all([customers.close(), internal.close(), dns.close()]));

const store = new Map();
const service = new TenantDatabases(store, { allowAddress: (address) => address === '127.0.0.1' });
t.teardown(() => service.close());

/** A customer whose settings are saved. */
async function signUp(id) {
  await service.add(id);
  const customer = await customers.add(id, await service.publicKey(id));
  await service.save(id, { ...customer.settings, hostKey: pinOf(customer) });
  return customer;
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
const databaseOf = async (id) => (await service.query(id, 'select current_database() as name'))[0].name;
const BASTION = ['bastionHost', 'bastionPort'];
const DATABASE = ['databaseHost', 'databasePort'];
const acme = await signUp('acme');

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
  t.match(
    stdout,
    /acme authorizes ssh-ed25519 .*\n.*mark hostKey\n.*unknown.*\n.*key: ok\n.*queries: .*"acme"/,
  );
  t.equal(stdout.match(/: mark \w/g)?.length, 9);
  t.match(stdout, 'connections to our own network: 0\n');
  t.match(stdout, /mark hostKey\n.*has changed.*\n.*key: ok\n {2}acme queries: .*"acme".*\n$/);
  await until(
    () => !readdirSync(scratch).some((name) => name.startsWith('tunnelpool-')),
    'its folders to go',
  );
});

t.test('each mistake marks its fields, says what is wrong, and saves nothing', async (t) => {
  const saved = structuredClone(store.get('acme'));
  const closedPort = await freePort();
  const web = await started(
    t,
    listen(createServer((socket) => socket.resume().end('HTTP/1.1 400 No\r\n\r\n'))),
  );
  const initech = await customers.add('initech', await service.publicKey('acme'), ['AllowTcpForwarding no']);
  await customers.admin.query("create user barred nologin password 'secret'");

  const mistakes = {
    'no user': [{ bastionUser: undefined }, ['bastionUser'], /Fill/],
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
    'a URL': [{ bastionHost: 'ssh://bastion.test' }, ['bastionHost'], /URL/],
    'two ports': [{ bastionHost: `127.0.0.1:${closedPort}` }, BASTION, /differ/],
    'two users': [{ bastionHost: 'other@127.0.0.1' }, ['bastionUser'], /differ/],
    'a closed bastion port': [{ bastionPort: closedPort }, BASTION, /Is sshd running/],
    'a bastion port that is not SSH': [{ bastionPort: web.port }, BASTION, /another service/],
    'a wrong user': [{ bastionUser: 'other' }, ['bastionUser'], /refused/],
    'an empty host key': [{ hostKey: '' }, ['hostKey'], /empty/],
    'no forwarding': [{ ...initech.settings, hostKey: pinOf(initech) }, DATABASE, /AllowTcpForwarding/],
    'a database host with a port': [{ databaseHost: '127.0.0.1:1' }, ['databaseHost'], /not a host name/],
    'a closed database port': [{ databasePort: closedPort }, DATABASE, /refused/],
    'a database port that is not PostgreSQL': [{ databasePort: web.port }, DATABASE, /does not answer as/],
    'a wrong password': [{ databasePassword: 'guess' }, ['databaseUser', 'databasePassword'], /password/],
    'a barred user': [{ databaseUser: 'barred', databasePassword: 'secret' }, ['databaseUser'], /log in/],
    'a wrong database': [{ databaseName: 'acne' }, ['databaseName'], /does not exist/],
    "another's database": [{ databaseName: 'initech' }, ['databaseUser', 'databaseName'], /permission/],
  };
  for (const [name, [mistake, fields, message]] of Object.entries(mistakes)) {
    const answer = await service.save('acme', { ...acme.settings, ...mistake });
    t.strictSame(answer, { ok: false, fields, message: answer.message }, name);
    t.match(answer.message, message, name);
    t.equal(await databaseOf('acme'), 'acme', 'the saved settings still work');
  }
  t.strictSame(store.get('acme'), saved);
});

t.test('a peer that stays silent is named too', async (t) => {
  const [silent, silentKex, dropper] = await Promise.all(
    [startStall('silence'), startStall('silent-kex'), startSynDropper()].map((each) => started(t, each)),
  );
  const mistakes = [
    [{ bastionPort: dropper.port }, BASTION, /TCP connect/],
    [{ bastionPort: silent.port }, BASTION, /no SSH version line/],
    [{ bastionPort: silentKex.port }, BASTION, /handshake/],
    [{ databasePort: dropper.port }, DATABASE, /target/],
    [{ databasePort: silent.port }, DATABASE, /does not answer as/],
  ];
  await Promise.all(
    mistakes.map(async ([mistake, fields, message]) =>
      t.match(await service.save('acme', { ...acme.settings, ...mistake }), { fields, message }),
    ),
  );
});

t.test("a customer can neither reach nor map the service's own network", async (t) => {
  const tryHost = async (bastionHost, bastionPort = internal.port, by = service) => {
    const { fields, message } = await by.save('acme', { ...acme.settings, bastionHost, bastionPort });
    return { fields, message: message.replace(/^\S+ /, '') };
  };
  const unknown = await tryHost('unknown.test');
  t.strictSame(unknown.fields, ['bastionHost']);
  for (const host of ['127.0.0.2', '::ffff:127.0.0.2', 'internal.test'])
    t.strictSame(await tryHost(host), unknown, host);
  t.equal(internal.accepted, 0);

  const forwarder = await startForwarder(t, () => acme.bastion);
  const byDefault = await started(t, new TenantDatabases(store));
  t.strictSame(
    await tryHost('127.0.0.1', forwarder.port, byDefault),
    unknown,
    'the default refuses loopback',
  );
  t.equal(forwarder.accepted, 0);
});

t.test('no login is tried, and nothing is saved, until the customer accepts the host key', async (t) => {
  await service.add('globex');
  const globex = await customers.add('globex', await service.publicKey('globex'));
  const save = (hostKey?) => service.save('globex', { ...globex.settings, hostKey });
  const first = await save();
  t.has(first, { ok: false, fields: ['hostKey'], newHostKey: pinOf(globex) });
  t.strictSame(loginsAt(globex), []);
  await t.rejects(databaseOf('globex'), /"globex" has no saved settings/);
  t.strictSame([await save(first.newHostKey), await save()], [{ ok: true }, { ok: true }]);

  await globex.rebuildBastion();
  const restarted = await started(
    t,
    new TenantDatabases(store, { allowAddress: (address) => address === '127.0.0.1' }),
  );
  await t.rejects(restarted.query('globex', 'select 1'), { reason: 'host-key-changed' });
  const second = await save();
  t.match(second, { fields: ['hostKey'], message: /has changed/, newHostKey: pinOf(globex) });

  await globex.rebuildBastion();
  const late = await save(second.newHostKey);
  t.strictSame(late.newHostKey, pinOf(globex), 'accepting one key accepts no other');
  t.strictSame([store.get('globex').settings.hostKey, loginsAt(globex)], [first.newHostKey, []]);
  await save(late.newHostKey);
  t.equal(await databaseOf('globex'), 'globex');
});

t.test('a tunnel to a host whose key is no longer trusted carries no further query', async (t) => {
  const old = await signUp('old');
  const next = await customers.add('next', await service.publicKey('old'));
  let target = old.bastion;
  const balancer = await startForwarder(t, () => target);
  const settings = { ...old.settings, bastionPort: balancer.port };
  await service.save('old', settings);
  target = next.bastion;
  await service.save('old', { ...settings, hostKey: pinOf(next) });
  t.equal(await databaseOf('old'), 'old');
  t.ok(loginsAt(next).length >= 2, "the check's login, and the query's");
});

t.test('a bastion that dies under a query fails that query, and no more', async (t) => {
  const umbrella = await signUp('umbrella');
  const failure = rejection(service.query('umbrella', 'select pg_sleep(600)'));
  await until(
    async () =>
      (await customers.admin.query("select from pg_stat_activity where wait_event = 'PgSleep'")).rowCount,
  );
  await umbrella.bastion.restart();
  t.type(await failure, Error);
  t.equal(await databaseOf('umbrella'), 'umbrella');
});
