// What a client holds.
import type { Duplex } from 'node:stream';
import { ECHO, exchange, request } from '../../rig/requests.js';
import { sleep } from '../../rig/time.js';
import { heldBytes, MIB } from '../../rig/usage.js';
import { failureOf, times, WRITE_BYTES } from './sample.js';
import type { Workload } from './sample.js';

function keepWriting(socket: Duplex, next: () => Buffer): void {
  // A socket that never pushes back must still let the event loop turn.
  const fill = (): void => {
    for (let writes = 0; writes < 64; writes++) if (!socket.writable || !socket.write(next())) return;
    setImmediate(fill);
  };
  socket.on('drain', fill);
  fill();
}

export const socketMemory: Workload = async ({ open }) => {
  const { dial, pids } = await open();
  const hold = async (batches: number): Promise<number> => {
    for (let batch = 0; batch < batches; batch++) await times(50, async () => exchange(await dial(), ECHO));
    return heldBytes(pids);
  };
  const before = await hold(2);
  return { kib: ((await hold(10)) - before) / 500 / 1024 };
};

export const tunnelMemory: Workload = async ({ open }) => {
  const pids: number[] = [];
  const hold = async (count: number): Promise<number> => {
    for (let made = 0; made < count; made++) pids.push(...(await open()).pids);
    return heldBytes(pids);
  };
  const before = await hold(4);
  return { kib: ((await hold(16)) - before) / 16 / 1024 };
};

function backlog(count: number, begin: (socket: Duplex) => void): Workload {
  return async ({ open, ms }) => {
    const { dial, pids } = await open();
    const before = await heldBytes(pids);
    const sockets = await times(count, dial);
    const failure = failureOf(...sockets);
    sockets.forEach(begin);
    let most = 0;
    for (let look = 0; look < 2; look++) {
      await Promise.race([failure, sleep(ms / 2)]);
      most = Math.max(most, await heldBytes(pids));
    }
    return { mib: (most - before) / MIB };
  };
}

export const idleReaders: Workload = backlog(600, (socket) => socket.write(request('download')));

export const slowUploads: Workload = backlog(30, (socket) => {
  socket.write(request('upload', 0, 600_000));
  // Fresh buffers, since a queue of references to one buffer would weigh nothing.
  keepWriting(socket, () => Buffer.alloc(WRITE_BYTES, 1));
});
