import { once } from 'node:events';
import t from 'tap';
import { ReceiveBuffer } from '../../../dist/ssh/flow/receive-buffer.js';
import { own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startTarget } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

t.test("small unread chunks do not keep other sockets' bytes alive", async (t) => {
  const sshd = await own(t, startSshd());
  const host = await own(
    t,
    startTarget((socket) => socket.end(Buffer.alloc(100))),
  );
  const tunnel = await tunnelTo(t, sshd);
  const sockets = await Promise.all(Array.from({ length: 200 }, () => tunnel.dial(host.address)));
  await until(() => sockets.every((socket) => socket.readableLength === 100));
  const pinned = Math.max(...sockets.map((socket) => socket.read().buffer.byteLength));
  t.ok(pinned <= Buffer.poolSize, `the largest is a view of ${pinned} bytes`);
});

t.test('a thin stream beside a download is copied, and the download is not', async (t) => {
  const [thin, bulk] = [new ReceiveBuffer(), new ReceiveBuffer()];
  const slab = Buffer.alloc(512 * 1024);
  let [tunnelBytes, last] = [0, {}];
  for (let round = 0; round < 10; round++) {
    for (let packet = 0; packet < 15; packet++) bulk.push(slab.subarray(0, 32_768), (tunnelBytes += 32_768));
    thin.push(slab.subarray(0, 20_000), (tunnelBytes += 20_000));
    t.not(thin.shift().buffer, slab.buffer);
    while (!bulk.empty) last = bulk.shift();
  }
  t.equal(last.buffer, slab.buffer);
});

t.test("no chunk's buffer shows the bytes of another socket, whatever their sizes", async (t) => {
  const sshd = await own(t, startSshd());
  const tunnel = await tunnelTo(t, sshd);
  const marks = ['A', 'B', 'C', 'D'].map((letter) => Buffer.alloc(16, letter));
  const sizes = [16, 3008, 32_768, 2 ** 20];
  const leaks = await Promise.all(
    marks.map(async (mark, index) => {
      const source = await own(
        t,
        startTarget(async (socket) => {
          for (let writes = 0; writes < 20; writes++) {
            await new Promise((resolve) =>
              socket.write(Buffer.alloc(sizes[index], mark), () => setImmediate(resolve)),
            );
          }
          socket.end();
        }),
      );
      const buffers = new Set();
      await once(
        (await tunnel.dial(source.address)).on('data', (chunk) => buffers.add(chunk.buffer)),
        'end',
      );
      const others = marks.filter((other) => other !== mark);
      return () =>
        [...buffers].filter((buffer) => others.some((other) => Buffer.from(buffer).includes(other))).length;
    }),
  );
  t.strictSame(
    leaks.map((count) => count()),
    [0, 0, 0, 0],
  );
});

t.test('of two downloads in one read, one gets views and the other leaves no trace in it', async (t) => {
  const [one, two] = [new ReceiveBuffer(), new ReceiveBuffer()];
  let [read, tunnelBytes, chunks] = [undefined, 0, []];
  for (let reads = 0; reads < 20; reads++) {
    read = Buffer.concat([Buffer.alloc(2 ** 17, 1), Buffer.alloc(2 ** 17, 2)]);
    one.push(read.subarray(0, 2 ** 17), (tunnelBytes += 2 ** 17));
    two.push(read.subarray(2 ** 17), (tunnelBytes += 2 ** 17));
    chunks = [one.shift(), two.shift()];
  }
  t.strictSame([chunks[0].buffer === read.buffer, read.includes(2)], [true, false]);
  t.ok(chunks[1].equals(Buffer.alloc(2 ** 17, 2)));
});
