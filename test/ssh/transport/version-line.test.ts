import fc from 'fast-check';
import t from 'tap';
import { MAX_GREETING_BYTES, VersionLineReader } from '../../../dist/ssh/transport/version-line.js';

const seeded = { seed: 1, numRuns: 2000 };
const sizes = fc.array(fc.integer({ min: 1, max: 40 }), { minLength: 1 });

/** Feeds the bytes in chunks of these sizes, over and over, until there is a verdict. */
function feed(bytes, chunkSizes) {
  const reader = new VersionLineReader();
  for (let at = 0, turn = 0; at < bytes.length; turn++) {
    const result = reader.push(bytes.subarray(at, (at += chunkSizes[turn % chunkSizes.length])));
    if (result.state === 'whole')
      return { ...result, rest: Buffer.concat([result.rest, bytes.subarray(at)]) };
    if (result.state === 'refused') return result;
  }
  return { state: 'partial' };
}

t.test('any bytes get the same verdict in any chunks', async (t) => {
  const piece = fc.oneof(
    fc.constantFrom('SSH-', '2.0-', 'SSH-2.0-x', '\r', '\n', '\r\n', ' '),
    fc.uint8Array(),
  );
  const states = new Set();
  fc.assert(
    fc.property(fc.array(piece), sizes, (pieces, chunkSizes) => {
      const bytes = Buffer.concat(pieces.map((each) => Buffer.from(each)));
      const atOnce = feed(bytes, [Infinity]);
      states.add(atOnce.state);
      return JSON.stringify(feed(bytes, chunkSizes)) === JSON.stringify(atOnce);
    }),
    seeded,
  );
  t.same([...states].sort(), ['partial', 'refused', 'whole']);
});

t.test('the version line is found behind other lines, and what follows it is kept', async (t) => {
  const other = fc.string().filter((line) => !line.startsWith('SSH-'));
  const line = fc.constantFrom('SSH-2.0-OpenSSH_9.2p1 Debian-2', 'SSH-1.99-x', 'SSH-2.0-dropbear');
  const ending = fc.constantFrom('\n', '\r\n');
  const holds = fc.property(
    fc.array(other),
    line,
    ending,
    fc.uint8Array(),
    sizes,
    (others, version, end, rest, chunks) => {
      const found = feed(Buffer.concat([Buffer.from([...others, version, ''].join(end)), rest]), chunks);
      return found.line === version && found.rest.equals(rest);
    },
  );
  t.doesNotThrow(() => fc.assert(holds, seeded));
});

t.test('it refuses at the limit, and looks at no byte beyond', async (t) => {
  const version = 'SSH-2.0-x\r\n';
  const padded = (bytes) => Buffer.from('\n'.repeat(bytes - version.length) + version);
  t.equal(feed(padded(MAX_GREETING_BYTES), [1]).state, 'whole');
  for (const chunk of [1, 1000, Infinity]) {
    t.match(feed(padded(MAX_GREETING_BYTES + 1), [chunk]), { state: 'refused', problem: /64 KiB/ });
    t.equal(feed(Buffer.alloc(MAX_GREETING_BYTES, 'a'), [chunk]).state, 'refused');
  }
  t.match(feed(Buffer.from('SSH-1.5-old\n'), [3]), { state: 'refused', problem: /SSH-1.5-old/ });
});
