// What every kind of listener does with a stream, through a real sshd.
import { once } from 'node:events';
import { connect } from 'node:net';
import { connect as connectTls } from 'node:tls';
import t from 'tap';
import { forwardLocal, forwardRemote, serveHttpConnect, serveSocks5 } from 'tunnelpool/proxy';
import { standstill } from '../fixtures/barriers.js';
import { startBastion } from '../fixtures/bastion.js';
import { makeCertificates } from '../fixtures/certificates.js';
import { clientOf, connectRequest, socksRequest } from '../fixtures/proxy-clients.js';
import {
  digestOf,
  readText,
  roundTrip,
  seededChunks,
  seededDigest,
  seededStream,
  startEcho,
  startSink,
  startTarget,
} from '../fixtures/targets.js';
import { nextEvent, rejection, until } from '../fixtures/waits.js';

const MIB = 2 ** 20;
const bastion = await startBastion({ limits: { windowBytes: 2 * MIB } });
const { pool } = bastion;
t.teardown(() => bastion.close());
const { ca, issue } = makeCertificates();
const { key, cert } = issue('127.0.0.1');
const established = 'HTTP/1.1 200 Connection established\r\n\r\n'.length;

const kinds = {
  forwardLocal: { start: (to) => forwardLocal(pool, { listen: 0, to: to.address }) },
  forwardRemote: { start: (to) => forwardRemote(pool.host('bastion'), { listen: 0, to: to.address }) },
  serveSocks5: {
    start: () => serveSocks5(pool, { listen: 0 }),
    greeting: (to) => socksRequest(to.host, to.port),
    replyBytes: 12,
  },
  serveHttpConnect: {
    start: () => serveHttpConnect(pool, { listen: 0 }),
    greeting: (to) => connectRequest(to.address),
    replyBytes: established,
  },
  'serveHttpConnect with TLS': {
    start: () => serveHttpConnect(pool, { listen: 0, tls: { key, cert } }),
    client: ({ address }) => connectTls({ ...address, ca, allowHalfOpen: true }),
    greeting: (to) => connectRequest(to.address),
    replyBytes: established,
  },
};

for (const [name, kind] of Object.entries(kinds)) {
  async function setUp(t, starting) {
    const target = await starting;
    const listener = await kind.start(target);
    t.teardown(() => Promise.all([listener.close({ drainMs: 0 }), target.close()]));
    /** Sends the greeting and `early` in one write, and gives the socket with the proxy's answer taken out. */
    const open = async (early, { end = false } = {}) => {
      const client = (kind.client ?? clientOf)(listener).on('error', () => {});
      client[end ? 'end' : 'write'](
        Buffer.concat([kind.greeting?.(target) ?? '', early ?? ''].map((part) => Buffer.from(part))),
      );
      if (kind.replyBytes) await until(() => client.read(kind.replyBytes));
      return client;
    };
    /** Both ends of one stream. Here is the one that we reset: for forwardRemote, the client's is sshd's. */
    const openPair = async () => {
      const [client, [server]] = await Promise.all([open(), once(target.server, 'connection')]);
      client.write('?');
      await once(server, 'data');
      const [here, there] = name === 'forwardRemote' ? [server, client] : [client, server];
      return { client, server, here, there };
    };
    return { listener, open, openPair };
  }

  t.test(name, async (t) => {
    t.afterEach(() => bastion.noOpenSockets());

    t.test('keeps bytes and an EOF that are sent early', async (t) => {
      const { open } = await setUp(t, startEcho());
      t.equal(await readText(await open('early', { end: true })), 'early');
    });

    t.test("passes on the client's half-close after a large upload", async (t) => {
      const { open } = await setUp(t, startSink());
      const client = seededStream(5 * MIB).pipe(await open());
      t.same(JSON.parse(await readText(client)), seededDigest(5 * MIB));
    });

    t.test("passes on the target's half-close", async (t) => {
      const { client, server } = await (
        await setUp(
          t,
          startTarget(() => {}),
        )
      ).openPair();
      server.end('done');
      t.equal(await readText(client), 'done');
      client.end('afterwards');
      t.equal(await readText(server), 'afterwards');
    });

    t.test('holds the sender back while nobody reads, and then delivers everything', async (t) => {
      const { here, there } = await (
        await setUp(
          t,
          startTarget(() => {}),
        )
      ).openPair();
      here.pause();
      const chunks = seededChunks(Infinity);
      let sent = 0;
      const send = () => {
        const { value } = chunks.next();
        sent += value.length;
        there.write(value, () => there.writable && send());
      };
      send();
      t.ok(
        (await standstill(bastion, () => Math.min(sent, 100 * MIB))) < 100 * MIB,
        `it stopped at ${sent} bytes`,
      );
      there.end();
      t.same(await digestOf(here), seededDigest(sent));
      here.end();
    });

    t.test('turns a lost tunnel into a reset', async (t) => {
      const { here } = await (
        await setUp(
          t,
          startTarget(() => {}),
        )
      ).openPair();
      const failure = rejection(readText(here));
      await bastion.reconnect();
      t.match(await failure, { code: 'ECONNRESET' });
    });

    t.test('a Node reader sees that reset in the middle of a fast download too', async (t) => {
      const { here, there } = await (
        await setUp(
          t,
          startTarget(() => {}),
        )
      ).openPair();
      seededStream(Infinity).pipe(there);
      const failure = rejection(digestOf(here));
      await until(() => here.bytesRead > 4 * MIB);
      await bastion.reconnect();
      t.match(await failure, { code: 'ECONNRESET' });
      there.destroy();
    });

    t.test('closes the far side when the near side is destroyed', async (t) => {
      const { here, there } = await (
        await setUp(
          t,
          startTarget(() => {}),
        )
      ).openPair();
      here.destroy();
      t.equal(await readText(there), '');
      there.end();
    });

    t.test('close lets an open stream finish, and takes no new one', async (t) => {
      const { listener, openPair } = await setUp(t, startEcho());
      const { client } = await openPair();
      const closed = listener.close({ drainMs: 60_000 });
      const refuses = () =>
        new Promise((resolve) => {
          const probe = connect(listener.address, () => (probe.destroy(), resolve(false)));
          probe.on('error', (error) => resolve(error.code === 'ECONNREFUSED'));
        });
      await until(refuses);
      t.equal(await roundTrip(client, 'in time'), '?in time');
      await closed;
    });

    t.test('close resets what outlasts the drain', async (t) => {
      const { listener, openPair } = await setUp(
        t,
        startTarget(() => {}),
      );
      const { here } = await openPair();
      const failure = nextEvent(here.resume(), 'error');
      await listener.close({ drainMs: 20 });
      t.match(await failure, { code: 'ECONNRESET' });
    });
  });
}
