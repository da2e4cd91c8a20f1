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
