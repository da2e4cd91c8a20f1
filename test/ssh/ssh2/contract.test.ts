// Holds the private parts of ssh2 that src/ssh/ssh2 stands on. Run it before any upgrade of ssh2.
import { once } from 'node:events';
import { readdirSync, readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { connect } from 'tunnelpool';
import { encode, Reader } from '../../../dist/core/encoding.js';
import {
  checkParts,
  DECIPHER_PARTS,
  EXCHANGE_PARTS,
  PARTS_BY_EXCHANGE_TYPE,
  PROTOCOL_PARTS,
  protocolOf,
} from '../../../dist/ssh/ssh2/contract.js';
import { SUPPORTED_ALGORITHMS } from '../../../dist/ssh/ssh2/offer.js';
import { groupExchangeOnly } from '../../fixtures/costly-hosts.js';
import { freePort } from '../../fixtures/listen.js';
import { own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { readText, seededDigest, seededStream, startSink, startTarget } from '../../fixtures/targets.js';
import { rejection } from '../../fixtures/waits.js';

const require = createRequire(import.meta.url);
const protocol = require('ssh2/lib/protocol/Protocol.js').prototype;
const { Client } = require('ssh2');
const MIB = 1024 * 1024;

const sshd = await own(t, startSshd());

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

t.test('under the first keys and later ones, ssh2 handles no message but that of a rekey', async (t) => {
  const handlers = require('ssh2/lib/protocol/handlers.js');
  const seen = new Set();
  handlers.forEach((handler, type) =>
    replace(t, handlers, type, handler && ((...args) => (seen.add(type), handler(...args)))),
  );
  const sink = await own(t, startSink());
  const tunnel = await tunnelTo(t, await own(t, startSshd({ config: ['RekeyLimit 1M'] })));
  const socket = seededStream(12 * MIB).pipe(await tunnel.dial(sink.address));
  t.same(JSON.parse(await readText(socket)), seededDigest(12 * MIB));
  t.equal((await tunnel.exec('echo up')).stdout, 'up\n');
  t.same([...seen], [20]);
});

t.test("a refusal has the host's words, and none of ssh2's", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  await t.rejects(tunnel.dial(`127.0.0.1:${await freePort()}`), { message: /\d \(Connection refused\)$/ });
});

t.test(
  'no marker is hidden: the host sees each that ssh2 offers, and ssh2 sees each of the host',
  async (t) => {
    const HOST_KEX = ['mlkem768x25519-sha256', 'ecdh-sha2-nistp256', 'a-later-fix-s@example.org'];
    const twice = (list) => [list, list];
    const lists = [
      HOST_KEX.join(),
      'ssh-ed25519',
      ...['aes128-ctr', 'hmac-sha2-256', 'none', ''].flatMap(twice),
    ];
    const kexinit = Buffer.concat([Buffer.alloc(17, 20), encode(...lists, false, 0)]);
    const padding = Buffer.alloc(4 + (8 - ((kexinit.length + 9) % 8)));
    const packet = encode(Buffer.concat([Buffer.of(padding.length), kexinit, padding]));
    let heard;
    const host = await own(
      t,
      startTarget((socket) => {
        socket.write('SSH-2.0-Mock\r\n');
        heard = new Promise((resolve) => {
          let bytes = Buffer.alloc(0);
          socket.on('data', (chunk) => {
            bytes = Buffer.concat([bytes, chunk]);
            if (!bytes.includes('none') || socket.writableEnded) return;
            resolve(new Reader(bytes.subarray(bytes.indexOf('\n') + 1 + 5 + 17)).text().split(','));
            socket.end(packet);
          });
        });
      }),
    );
    const markersIn = (names) => names.filter((name) => !SUPPORTED_ALGORITHMS.kex.includes(name));

    await once(
      new Client().connect({ host: host.host, port: host.port, username: '' }).on('error', () => {})._sock,
      'close',
    );
    const ofSsh2 = markersIn(await heard);
    t.ok(ofSsh2.includes('kex-strict-c-v00@openssh.com'), 'the search finds them');

    const { bufferParser } = require('ssh2/lib/protocol/utils.js');
    const read = [];
    const readList = replace(t, bufferParser, 'readList', () => read[read.push(readList()) - 1]);
    await rejection(connect(host.address, sshd.options));
    t.same(markersIn(await heard), ofSsh2);
    t.same(read[0], ['curve25519-sha256', ...HOST_KEX]);
  },
);

t.test('private names are used only in one folder, and the start-up check lists each', async (t) => {
  const folder = new URL('../../../src/ssh/', import.meta.url);
  const usedIn = (inSeam) => {
    const names = readdirSync(folder, { recursive: true }).filter(
      (name) => name.endsWith('.ts') && name.startsWith('ssh2/') === inSeam,
    );
    return [
      ...new Set(
        names.flatMap(
          (name) => readFileSync(new URL(name, folder), 'utf8').match(/(?<=\.)_[a-z]\w*/gi) ?? [],
        ),
      ),
    ];
  };
  const listed = [PROTOCOL_PARTS, DECIPHER_PARTS, EXCHANGE_PARTS, ...Object.values(PARTS_BY_EXCHANGE_TYPE)]
    .flatMap(Object.keys)
    .flatMap((path) => path.split('.'))
    .concat('_protocol');
  t.ok(usedIn(true).includes('_remoteKexinit'), 'the search finds them');
  t.same(
    usedIn(true).filter((name) => !listed.includes(name)),
    [],
  );
  t.same(
    usedIn(false).filter((name) => listed.includes(name)),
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
  // With a list of its own, a client shares no offer with others.
  const config = { username: '', readyTimeout: 0, algorithms: { cipher: ['aes128-ctr'] } };
  const start = () => new Client().connect({ ...config, sock: new PassThrough() }).on('error', () => {});
  t.doesNotThrow(() => protocolOf(start()));
  for (const path of Object.keys(PROTOCOL_PARTS)) {
    const client = start();
    remove(client._protocol, path);
    t.throws(() => protocolOf(client), { reason: 'config', message: `lacks _protocol.${path}.` });
  }
});

t.test('each part of a key exchange, and of a decipher, is missed by name', async (t) => {
  const [, moduli] = groupExchangeOnly(2048);
  const kexes = { group: 'diffie-hellman-group14-sha256', groupex: 'diffie-hellman-group-exchange-sha256' };
  const config = [`KexAlgorithms ${Object.values(kexes).join()}`, moduli];
  const server = await own(t, startSshd({ flavour: 'openssh', config }));
  let exchange, decipher;
  const service = replace(t, protocol, 'service', function (name) {
    [exchange, decipher] = [this._kex, this._decipher];
    service.call(this, name);
  });
  const missesEach = (real, parts) => {
    for (const path of Object.keys(parts)) {
      const copy = Object.fromEntries(
        Object.keys(parts)
          .filter((key) => key in real)
          .map((key) => [key, real[key]]),
      );
      t.doesNotThrow(() => checkParts('it', copy, parts));
      remove(copy, path);
      t.throws(() => checkParts('it', copy, parts), { reason: 'config', message: `lacks it.${path}.` });
    }
  };
  for (const [type, parts] of Object.entries(PARTS_BY_EXCHANGE_TYPE)) {
    await tunnelTo(t, server, { algorithms: { kex: [kexes[type]] } });
    t.equal(exchange.type, type);
    missesEach(exchange, { ...EXCHANGE_PARTS, ...parts });
  }
  missesEach(decipher, DECIPHER_PARTS);
});

t.test('an ssh2 that lacks a part is refused by name', async (t) => {
  replace(t, protocol, 'rekey', undefined);
  await t.rejects(connect(sshd.address, sshd.options), {
    reason: 'config',
    message: /lacks _protocol\.rekey/,
  });
});
