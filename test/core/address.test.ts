import fc from 'fast-check';
import t from 'tap';
import { TunnelError } from 'tunnelpool';
import {
  canonicalHost,
  formatAddress,
  parseAddress,
  parseDestination,
  parseListenAddress,
} from '../../dist/core/address.js';

const runs = { seed: 22, numRuns: 2000 };
const hosts = fc.oneof(fc.domain(), fc.ipV4(), fc.ipV6());
const ports = fc.integer({ min: 1, max: 65535 });
const endpoints = fc.oneof(
  fc.record({ host: hosts, port: ports }, { noNullPrototype: true }),
  fc.string().map((rest) => ({ path: `/${rest}` })),
);
const nearMisses = fc
  .array(
    fc.constantFrom(
      '[',
      ']',
      ':',
      '::',
      '@',
      '/',
      '%',
      '.',
      '-',
      ' ',
      '\n',
      '\0',
      '1',
      '80',
      '65536',
      'ff',
      'db',
      'é',
    ),
  )
  .map((parts) => parts.join(''));
const holds = (t, property) => t.doesNotThrow(() => fc.assert(property, runs));
const same = (a, b) => JSON.stringify(a) === JSON.stringify(b);

t.test('an address survives being written and read', async (t) => {
  holds(
    t,
    fc.property(
      endpoints,
      (endpoint) =>
        same(parseAddress('to', formatAddress(endpoint)), endpoint) &&
        same(parseAddress('to', endpoint), endpoint),
    ),
  );
});

t.test('a destination splits into user, host and port', async (t) => {
  const users = fc.stringMatching(/^[a-zA-Z0-9._@\\-]{1,20}$/);
  holds(
    t,
    fc.property(
      users,
      hosts,
      ports,
      (username, host, port) =>
        same(parseDestination('host', `${username}@${formatAddress({ host, port })}`), {
          username,
          host,
          port,
        }) && same(parseDestination('host', host), { host }),
    ),
  );
});

t.test('any input is read as a clean address or refused by name', async (t) => {
  const inputs = fc.oneof(
    nearMisses,
    fc.string({ unit: 'binary' }),
    fc.anything(),
    fc.record({ host: nearMisses, port: fc.anything() }),
  );
  holds(
    t,
    fc.property(
      inputs,
      fc.constantFrom(parseAddress, parseListenAddress, parseDestination),
      (input, parse) => {
        let parsed;
        try {
          parsed = parse('the-option', input);
        } catch (error) {
          return (
            error instanceof TunnelError && error.reason === 'config' && error.message.includes('the-option')
          );
        }
        if ('path' in parsed) return !/\p{Cc}/u.test(parsed.path);
        const { host, port = 22 } = parsed;
        return (
          /^[^-\s\p{Cc}[\]/@][^\s\p{Cc}[\]@]*$/u.test(host) &&
          Number.isInteger(port) &&
          port >= 0 &&
          port <= 65535
        );
      },
    ),
  );
});

t.test('every spelling of a host has one canonical form', async (t) => {
  holds(
    t,
    fc.property(hosts, (host) => canonicalHost(host.toUpperCase()) === canonicalHost(canonicalHost(host))),
  );
  t.equal(canonicalHost('0:0:0:0:0:0:0:1'), '::1');
  t.equal(canonicalHost('DB.example.'), 'db.example');
});

t.test('an IPv6 address is never split at its own colon', async (t) => {
  t.strictSame(parseDestination('host', '2001:db8::22'), { host: '2001:db8::22' });
  t.strictSame(parseAddress('to', '[fe80::1%eth0]:80'), { host: 'fe80::1%eth0', port: 80 });
  t.throws(() => parseAddress('to', '::1:80'), /no port/);
});

t.test('port 0 and a bare port are for listening only', async (t) => {
  t.strictSame(parseListenAddress('listen', 0), { host: '127.0.0.1', port: 0 });
  t.strictSame(parseListenAddress('listen', '[::1]:0'), { host: '::1', port: 0 });
  for (const to of [80, 'db:0']) t.throws(() => parseAddress('to', to), { reason: 'config' });
});

t.test('past its size limit an address is refused, in a short message', async (t) => {
  t.ok(parseAddress('to', `${'a'.repeat(255)}:1`));
  t.ok(parseAddress('to', '/'.repeat(1024)));
  for (const to of [`${'a'.repeat(256)}:1`, '/'.repeat(1025), `${'a'.repeat(1e7)}:1`])
    t.throws(() => parseAddress('to', to), { message: /^.{0,200} longer than \d+ characters$/ });
});
