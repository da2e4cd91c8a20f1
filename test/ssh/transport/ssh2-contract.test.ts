// Holds the private parts of ssh2 that src/ssh/transport stands on. Run it before any upgrade of ssh2.
import { readdirSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { connect } from 'tunnelpool';
import {
  checkContract,
  checkExchange,
  CLIENT_PARTS,
  EXCHANGE_PARTS,
  PARTS_BY_EXCHANGE_TYPE,
} from '../../../dist/ssh/transport/ssh2-contract.js';
import { groupExchangeOnly } from '../../fixtures/costly-hosts.js';
import { freePort } from '../../fixtures/listen.js';
import { own } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import {
  digestOf,
  readText,
  seededDigest,
  seededStream,
  startSink,
  startSource,
} from '../../fixtures/targets.js';

const require = createRequire(import.meta.url);
const protocol = require('ssh2/lib/protocol/Protocol.js').prototype;
const { Client } = require('ssh2');
const MIB = 1024 * 1024;

const sshd = await startSshd();
const source = await startSource(12 * MIB);
t.teardown(() => Promise.all([sshd.close(), source.close()]));

function replace(t, object, name, value) {
  const original = object[name];
  object[name] = value;
  t.teardown(() => (object[name] = original));
  return original;
}

t.test('the installed ssh2 is the pinned one', async (t) => {
  const { dependencies } = JSON.parse(
    readFileSync(new URL('../../../package.json', import.meta.url), 'utf8'),
  );
  t.equal(require('ssh2/package.json').version, dependencies.ssh2);
});

t.test('the window is ours: it is refilled early and in small steps, and never by ssh2', async (t) => {
  const grants = [];
  const original = replace(t, protocol, 'channelWindowAdjust', function (id, bytes) {
    grants.push(bytes);
    original.call(this, id, bytes);
  });
  // A window that has grown is refilled by the clock, in bursts.
  await using tunnel = await connect(sshd.address, { ...sshd.options, limits: { windowBytes: 2 * MIB } });
  t.same(await digestOf(await tunnel.dial(source.address)), seededDigest(12 * MIB));
  t.ok(grants.length > 0);
  t.ok(Math.max(...grants) < MIB / 2, "ssh2's own refill is 1 MiB or more");
});

t.test("an upload goes on past the host's window, and across rekeys", async (t) => {
  const server = await own(t, startSshd({ config: ['RekeyLimit 1M'] }));
  const sink = await own(t, startSink());
  await using tunnel = await connect(server.address, server.options);
  const socket = seededStream(12 * MIB).pipe(await tunnel.dial(sink.address));
  t.same(JSON.parse(await readText(socket)), seededDigest(12 * MIB));
});

t.test("a refusal has the host's words, and none of ssh2's", async (t) => {
  await using tunnel = await connect(sshd.address, sshd.options);
  await t.rejects(tunnel.dial(`127.0.0.1:${await freePort()}`), { message: /\d \(Connection refused\)$/ });
});

t.test('the start-up check lists every private name that the folder uses', async (t) => {
  const folder = new URL('../../../src/ssh/transport/', import.meta.url);
  const source = readdirSync(folder, { recursive: true })
    .filter((name) => name.endsWith('.ts'))
    .map((name) => readFileSync(new URL(name, folder), 'utf8'));
  const used = new Set(source.join().match(/(?<=\.)_[a-z]\w*/gi));
  const listed = [CLIENT_PARTS, EXCHANGE_PARTS, ...Object.values(PARTS_BY_EXCHANGE_TYPE)]
    .flatMap(Object.keys)
    .flatMap((path) => path.split('.'));
  t.ok(used.has('_authsQueue'), 'the search finds them');
  t.same(
    [...used].filter((name) => !listed.includes(name)),
    [],
  );
});

function remove(root, path) {
  const keys = path.split('.');
  const last = keys.pop();
  const owner = keys.reduce((at, key) => at[key], root);
  if (Object.hasOwn(owner, last)) delete owner[last];
  else owner[last] = undefined;
}

t.test('each part is missed by name', async (t) => {
  const start = () =>
    new Client().connect({ sock: new PassThrough(), username: '', readyTimeout: 0 }).on('error', () => {});
  t.doesNotThrow(() => checkContract(start()));
  for (const path of Object.keys(CLIENT_PARTS)) {
    const client = start();
    remove(client, path);
    t.throws(() => checkContract(client), { reason: 'config', message: `lacks ${path}.` });
  }
});

t.test('each part of a key exchange is missed by name', async (t) => {
  const [, moduli] = groupExchangeOnly(2048);
  const kexes = { group: 'diffie-hellman-group14-sha256', groupex: 'diffie-hellman-group-exchange-sha256' };
  const config = [`KexAlgorithms ${Object.values(kexes).join()}`, moduli];
  const server = await own(t, startSshd({ flavour: 'openssh', config }));
  let exchange;
  const service = replace(t, protocol, 'service', function (name) {
    exchange = this._kex;
    service.call(this, name);
  });
  for (const [type, parts] of Object.entries(PARTS_BY_EXCHANGE_TYPE)) {
    await using tunnel = await connect(server.address, {
      ...server.options,
      algorithms: { kex: [kexes[type]] },
    });
    await tunnel.ping();
    t.equal(exchange.type, type);
    for (const path of Object.keys({ ...EXCHANGE_PARTS, ...parts })) {
      const { getPublicKey, convertPublicKey, computeSecret } = exchange;
      const copy = {
        ...exchange,
        getPublicKey,
        convertPublicKey,
        computeSecret,
        _protocol: { _decipher: { ...exchange._protocol._decipher } },
      };
      t.doesNotThrow(() => checkExchange(copy));
      remove(copy, path);
      t.throws(() => checkExchange(copy), { reason: 'config', message: `lacks _protocol._kex.${path}.` });
    }
  }
});

t.test('an ssh2 that lacks a part which the login needs is refused by name', async (t) => {
  replace(t, protocol, 'ping', undefined);
  await t.rejects(connect(sshd.address, sshd.options), {
    reason: 'config',
    message: /lacks _protocol\.ping/,
  });
});
