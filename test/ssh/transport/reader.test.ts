// On a real socket, the kernel decides how much a reset takes with it, so a plain stream stands in.
import { PassThrough } from 'node:stream';
import t from 'tap';
import { TransportReader } from '../../../dist/ssh/transport/reader.js';
import { MiB } from '../../fixtures/scene.js';

const nextTurn = () => new Promise(setImmediate);

/** A reader after its login that has no time beyond its first two packets in each turn. Each chunk is three. */
function slowReader() {
  const transport = new PassThrough();
  const seen = [];
  const packets = [];
  const closed = new Promise((resolve) => {
    const reader = new TransportReader(
      transport,
      { sliceEnd: () => 0 },
      {
        data: (chunk) => packets.push(chunk.subarray(0, 1), chunk.subarray(1, 2), chunk.subarray(2)),
        nextPacket: () => packets.shift(),
        packet: (payload) => seen.push(payload),
        keepRest() {},
        closed: () => resolve(Buffer.concat(seen).length),
      },
    );
    reader.stopPacing();
    reader.start();
  });
  return { transport, closed };
}

t.test('a reset loses none of what had arrived behind packets that wait', async (t) => {
  const { transport, closed } = slowReader();
  await nextTurn();
  for (let count = 0; count < 100; count++) transport.write(Buffer.alloc(10));
  await nextTurn();
  transport.destroy(new Error('reset'));
  t.equal(await closed, 1000);
});

t.test('it reads only so far ahead, and goes on when it has caught up', async (t) => {
  const { transport, closed } = slowReader();
  await nextTurn();
  for (let count = 0; count < 32; count++) transport.write(Buffer.alloc(MiB));
  await nextTurn();
  t.ok(transport.readableLength + transport.writableLength > 16 * MiB);
  transport.end();
  t.equal(await closed, 32 * MiB);
});
