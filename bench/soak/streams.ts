// Both ends of the soak's streams. Their bytes follow from a seed, so the caller knows what it should get.
import { createHash } from 'node:crypto';
import type { Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import { seededDigest, seededStream } from '../../test/fixtures/targets.js';
import { sleep } from '../rig/time.js';

export interface Order {
  /** An echo uploads the bytes, half-closes, and reads them back. */
  kind: 'download' | 'echo';
  bytes: number;
  seed: number;
  /** How long the caller waits before it reads. */
  readAfterMs: number;
  /** Whether the caller destroys the socket half way. */
  abandons: boolean;
}

export type Ending = 'whole' | 'abandoned' | 'cut with an error' | 'silently short' | 'wrong' | 'hung';

const HEAD_BYTES = 9;

export function answer(socket: Socket): void {
  socket.once('readable', function onReadable() {
    const head = socket.read(HEAD_BYTES) as Buffer | null;
    if (!head && !socket.readableEnded) socket.once('readable', onReadable).once('end', () => socket.end());
    else if (head?.length !== HEAD_BYTES) socket.destroy();
    else if (head[0]) socket.pipe(socket);
    else seededStream(head.readUInt32BE(1), head.readUInt32BE(5)).pipe(socket.resume());
  });
}

/** Runs one stream to its end. It has hung if no byte comes for `patienceMs`. */
export function transfer(socket: Duplex, order: Order, patienceMs: number): Promise<Ending> {
  const head = Buffer.alloc(HEAD_BYTES, order.kind === 'echo' ? 1 : 0);
  head.writeUInt32BE(order.bytes, 1);
  head.writeUInt32BE(order.seed, 5);
  const hash = createHash('sha256');
  let bytes = 0;

  return new Promise((resolve) => {
    const finish = (ending: Ending): void => {
      clearTimeout(watchdog);
      resolve(ending);
      socket.destroy();
    };
    const watchdog = setTimeout(finish, patienceMs, 'hung');
    let isOver = false;
    // What came must be the start of what was sent, even when the rest never does.
    const over = (ifShort: Ending, ifWhole: Ending = ifShort): void => {
      if (isOver) return;
      isOver = true;
      if (bytes > order.bytes || hash.digest('hex') !== seededDigest(bytes, order.seed).sha256)
        finish('wrong');
      else finish(bytes < order.bytes ? ifShort : ifWhole);
    };
    socket.on('error', () => over('cut with an error'));
    socket.on('end', () => over('silently short', 'whole')).on('close', () => over('silently short'));
    void sleep(order.readAfterMs).then(() =>
      socket.on('data', (chunk: Buffer) => {
        if (isOver) return;
        watchdog.refresh();
        hash.update(chunk);
        bytes += chunk.length;
        if (order.abandons && bytes * 2 > order.bytes) over('abandoned');
      }),
    );
    socket.write(head);
    if (order.kind === 'echo') seededStream(order.bytes, order.seed).pipe(socket);
  });
}
