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

t.test('a packet in memory of its own is not copied, and a part of a read is', async (t) => {
  const unread = new ReceiveBuffer();
  const [packet, read] = [Buffer.alloc(32_768 + 16), Buffer.alloc(32_768 + 64)];
  for (const bytes of [packet, read]) unread.push(bytes.subarray(10, 10 + 32_768));
  t.equal(unread.shift().buffer, packet.buffer);
  t.equal(unread.shift().buffer.byteLength, 32_768);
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
