// Both ends of the soak's streams. Their bytes follow from a seed, so the caller knows what it should get.
import { createHash } from 'node:crypto';
import type { Socket } from 'node:net';
import { Readable } from 'node:stream';
import type { Duplex } from 'node:stream';
import { TunnelError } from 'tunnelpool';
import { seededChunks, seededDigest, seededStream } from '../../test/fixtures/targets.js';
import { sleep } from '../rig/time.js';

/** Three times the longest that the pool's defaults let a caller wait. */
export const PATIENCE_MS = 90_000;

const KINDS = ['download', 'echo', 'trickle'] as const;

export interface Order {
  /** An echo uploads the bytes, half-closes, and reads them back. A trickle is a slow download. */
  kind: (typeof KINDS)[number];
  bytes: number;
  seed: number;
  /** How long the caller waits before it reads. */
  readAfterMs: number;
  /** Whether the caller destroys the socket half way. */
  abandons: boolean;
}

export type Ending = 'whole' | 'abandoned' | 'cut with an error' | 'silently short' | 'wrong' | 'hung';

const HEAD_BYTES = 9;

/** A trickle needs nothing from its reader, so it goes on over a link that is dead the other way. */
export const TRICKLE_BYTES_PER_MS = 1;
const DROP_MS = 50;

async function* trickle(bytes: number, seed: number): AsyncGenerator<Buffer> {
  const step = TRICKLE_BYTES_PER_MS * DROP_MS;
  for (const chunk of seededChunks(bytes, seed))
    for (let at = 0; at < chunk.length; at += step) yield await sleep(DROP_MS, chunk.subarray(at, at + step));
}

/** What the caller sends first. */
export function headOf({ kind, bytes, seed }: Pick<Order, 'kind' | 'bytes' | 'seed'>): Buffer {
  const head = Buffer.alloc(HEAD_BYTES, KINDS.indexOf(kind));
  head.writeUInt32BE(bytes, 1);
  head.writeUInt32BE(seed, 5);
  return head;
}

function serveOrder(socket: Socket, head: Buffer): void {
  const [kind, bytes, seed] = [KINDS[head.readUInt8()], head.readUInt32BE(1), head.readUInt32BE(5)];
  if (kind === 'echo') socket.pipe(socket);
  else
    (kind === 'trickle' ? Readable.from(trickle(bytes, seed)) : seededStream(bytes, seed)).pipe(
      socket.resume(),
    );
}

export function answer(socket: Socket): void {
  socket.once('readable', function onReadable() {
    const head = socket.read(HEAD_BYTES) as Buffer | null;
    if (!head && !socket.readableEnded) socket.once('readable', onReadable).once('end', () => socket.end());
    else if (head?.length !== HEAD_BYTES) socket.destroy();
    else serveOrder(socket, head);
  });
}

/** A cut that the pool did not report reaches an HTTP client as Node's own error, such as "socket hang up". */
export const endingOf = (error: unknown): Ending =>
  error instanceof TunnelError ? 'cut with an error' : 'silently short';

/** Reads and checks what was ordered, to its end. It has hung if no byte comes for `PATIENCE_MS`. */
export function receive(stream: Readable, order: Order): Promise<Ending> {
  const hash = createHash('sha256');
  let bytes = 0;

  return new Promise((resolve) => {
    const finish = (ending: Ending): void => {
      clearTimeout(watchdog);
      resolve(ending);
      stream.destroy();
    };
    const watchdog = setTimeout(finish, PATIENCE_MS, 'hung');
    let isOver = false;
    // What came must be the start of what was sent, even when the rest never does.
    const over = (ifShort: Ending, ifWhole: Ending = ifShort): void => {
      if (isOver) return;
      isOver = true;
      if (bytes > order.bytes || hash.digest('hex') !== seededDigest(bytes, order.seed).sha256)
        finish('wrong');
      else finish(bytes < order.bytes ? ifShort : ifWhole);
    };
    stream.on('error', (error) => over(endingOf(error)));
    stream.on('end', () => over('silently short', 'whole')).on('close', () => over('silently short'));
    void sleep(order.readAfterMs).then(() =>
      stream.on('data', (chunk: Buffer) => {
        if (isOver) return;
        watchdog.refresh();
        hash.update(chunk);
        bytes += chunk.length;
        if (order.abandons && bytes * 2 > order.bytes) over('abandoned');
      }),
    );
  });
}

/** Runs one stream to its end. */
export function transfer(socket: Duplex, order: Order): Promise<Ending> {
  const ending = receive(socket, order);
  socket.write(headOf(order));
  if (order.kind === 'echo') seededStream(order.bytes, order.seed).pipe(socket);
  return ending;
}
