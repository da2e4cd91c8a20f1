import assert from 'node:assert/strict';
import { PassThrough } from 'node:stream';
import { setImmediate as turn } from 'node:timers/promises';
import fc from 'fast-check';
import t from 'tap';
import { Greeting, Refusal } from '../../dist/proxy/greeting.js';
import { connectRequest, MAX_HEAD_BYTES, refusalReply } from '../../dist/proxy/http-connect.js';
import { login, methods, request } from '../../dist/proxy/socks5.js';

const settings = { seed: 5, numRuns: 300 };
const bytes = (options = {}) => fc.uint8Array(options).map((array) => Buffer.from(array));
const port = fc.integer({ min: 1, max: 65535 });
const name = fc.domain().filter((domain) => domain.length < 256);
const counted = (part) => [part.length, ...part];

const socksHosts = fc.oneof(
  fc.ipV4().map((host) => ({ host, wire: [1, ...host.split('.').map(Number)] })),
  name.map((host) => ({ host, wire: [3, ...counted(Buffer.from(host))] })),
  // With no group of zeros, an IPv6 address has one spelling.
  fc.array(port, { minLength: 8, maxLength: 8 }).map((groups) => ({
    host: groups.map((group) => group.toString(16)).join(':'),
    wire: [4, ...groups.flatMap((group) => [group >> 8, group & 0xff])],
  })),
);

const kinds = {
  'SOCKS5 methods': {
    message: methods,
    limit: 257,
    valid: bytes({ maxLength: 255, size: 'max' }).map((offered) => ({
      wire: Buffer.of(5, ...counted(offered)),
      value: [...offered],
    })),
  },
  'SOCKS5 login': {
    message: login,
    limit: 513,
    valid: fc.tuple(bytes({ maxLength: 255, size: 'max' }), bytes()).map(([username, password]) => ({
      wire: Buffer.of(1, ...counted(username), ...counted(password)),
      value: { username, password },
    })),
  },
  'SOCKS5 request': {
    message: request,
    limit: 262,
    valid: fc.tuple(socksHosts, port).map(([{ host, wire }, port]) => ({
      wire: Buffer.of(5, 1, 0, ...wire, port >> 8, port & 0xff),
      value: { host, port },
    })),
  },
  'HTTP CONNECT': {
    message: connectRequest,
    limit: MAX_HEAD_BYTES,
    valid: fc
      .tuple(fc.oneof(name, fc.ipV4(), fc.ipV6()), port, bytes(), fc.string(), fc.constantFrom('\r\n', '\n'))
      .map(([host, port, password, agent, eol]) => {
        const token = Buffer.concat([Buffer.from('me:'), password]).toString('base64');
        const target = host.includes(':') ? `[${host}]:${port}` : `${host}:${port}`;
        const lines = [
          `CONNECT ${target} HTTP/1.1`,
          `User-Agent: ${agent}`,
          `proxy-AUTHORIZATION: Basic ${token}`,
        ];
        return {
          wire: Buffer.from([...lines, '', ''].join(eol)),
          value: { to: { host, port }, login: { username: Buffer.from('me'), password } },
        };
      }),
  },
};

for (const [kind, { message, limit, valid }] of Object.entries(kinds)) {
  t.test(`${kind}: however the bytes are split, the message is read and what follows is kept`, async (t) => {
    const property = fc.asyncProperty(valid, bytes(), fc.array(fc.nat(600)), async (sent, early, cuts) => {
      const socket = new PassThrough();
      const greeting = new Greeting(socket, new AbortController().signal);
      const read = greeting.read(message).finally(() => greeting.end());
      const all = Buffer.concat([sent.wire, early]);
      const edges = [0, ...cuts.map((cut) => cut % all.length).sort((a, b) => a - b), all.length];
      for (let index = 1; index < edges.length; index++) {
        socket.write(all.subarray(edges[index - 1], edges[index]));
        await turn();
      }
      socket.end();
      assert.deepEqual(await read, sent.value);
      assert.deepEqual(Buffer.concat(await socket.toArray()), early);
    });
    await t.resolves(fc.assert(property, settings));
  });

  t.test(`${kind}: a part of a message is neither accepted nor refused`, async (t) => {
    const property = fc.property(valid, fc.nat(), ({ wire }, cut) => {
      assert.equal(message.parse(wire.subarray(0, cut % wire.length)), undefined);
    });
    t.doesNotThrow(() => fc.assert(property, settings));
  });

  t.test(`${kind}: a damaged message is read or refused within ${limit} bytes`, async (t) => {
    const seen = new Set();
    const damage = fc.array(fc.tuple(fc.nat(40), fc.nat(255)), { maxLength: 4 });
    const property = fc.property(valid, damage, fc.nat(255), ({ wire }, changes, filler) => {
      const damaged = Buffer.concat([wire, Buffer.alloc(limit, filler)]).subarray(0, limit);
      for (const [at, byte] of changes) damaged[at] = byte;
      let parsed;
      try {
        parsed = message.parse(damaged);
      } catch (error) {
        assert.ok(error instanceof Refusal);
        if (message === connectRequest)
          assert.match(String(error.reply), /^HTTP\/1\.1 400 [ -~]+\r\nContent-Length/);
        seen.add('refused');
        return;
      }
      assert.ok(parsed.length <= limit);
      assert.doesNotMatch((parsed.value.to ?? parsed.value).host ?? '', /[\p{Cc}\s/]/u);
      seen.add('read');
    });
    fc.assert(property, { ...settings, numRuns: 1000 });
    t.same([...seen].sort(), ['read', 'refused']);
  });
}

t.test('no text breaks out of a reason phrase', async (t) => {
  const text = fc.array(
    fc.oneof(fc.string({ unit: 'binary' }), fc.constantFrom('\r\n', '\x1b[2J', '\u010d\u010a')),
  );
  const property = fc.property(text, (parts) => {
    const reply = refusalReply(502, parts.join('')).toString('latin1');
    assert.match(reply, /^HTTP\/1\.1 502 [ -~]*\r\nContent-Length: 0\r\nConnection: close\r\n\r\n$/);
  });
  t.doesNotThrow(() => fc.assert(property, settings));
});
