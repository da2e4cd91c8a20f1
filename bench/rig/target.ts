// The process at the far end of every tunnel. Bulk data is never allocated or copied here.
import { randomBytes } from 'node:crypto';
import type { Socket } from 'node:net';
import { Command, MESSAGE_BYTES } from './requests.js';
import { serve } from './serve.js';
import { createBufferServer, ignore, listen } from './sockets.js';
import { now, sleep } from './time.js';

const payload = randomBytes(256 * 1024);
const scratch = Buffer.alloc(256 * 1024);

function download(socket: Socket, bytes: number): void {
  let left = bytes;
  const next = (error?: Error | null): void => {
    if (error || !socket.writable) return;
    if (left === 0) return void socket.end();
    const chunk = payload.subarray(0, Math.min(left, payload.length));
    left -= chunk.length;
    // A write that completes at once calls back before any I/O, which would starve the other sockets.
    socket.write(chunk, (failure) => setImmediate(next, failure));
  };
  next();
}

async function paced(socket: Socket, bytes: number, ms: number): Promise<void> {
  const steps = Math.ceil(ms / 20);
  const step = Math.ceil(bytes / steps);
  for (let left = bytes; left > 0 && socket.writable; left -= step) {
    socket.write(Buffer.alloc(Math.min(step, left)));
    await sleep(20);
  }
  socket.end();
}

async function upload(socket: Socket, warmUpMs: number, ms: number): Promise<void> {
  await sleep(warmUpMs);
  const [startedAt, before] = [now(), socket.bytesRead];
  await sleep(ms);
  const reply = Buffer.alloc(MESSAGE_BYTES);
  reply.writeDoubleBE(((socket.bytesRead - before) * 1000) / (now() - startedAt));
  socket.write(reply);
}

function begin(socket: Socket, head: Buffer): void {
  const [first, second] = [head.readDoubleBE(8), head.readDoubleBE(16)];
  if (head[0] === Command.echo) socket.write(head);
  else if (head[0] === Command.echoAndClose) socket.end(head);
  else if (head[0] === Command.download) download(socket, Infinity);
  else if (head[0] === Command.file) download(socket, first);
  else if (head[0] === Command.upload) void upload(socket, first, second);
  else if (head[0] === Command.paced) void paced(socket, first, second);
  else socket.destroy();
}

const sockets = new Set<Socket>();

const api = {
  /** Each call gives a new port, so that one sample's TIME_WAIT sockets do not slow the next one's connects. */
  listen: (host?: string): Promise<number> =>
    listen(
      createBufferServer((adopt) => {
        let head = Buffer.alloc(0);
        const socket = adopt({
          buffer: scratch,
          callback(length) {
            if (head.length < MESSAGE_BYTES) {
              head = Buffer.concat([head, scratch.subarray(0, length)]);
              if (head.length >= MESSAGE_BYTES) begin(socket, head);
            } else if (head[0] === Command.echo) socket.write(Buffer.from(scratch.subarray(0, length)));
            return true;
          },
        });
        sockets.add(socket);
        socket.on('error', ignore);
        socket.on('end', () => socket.end());
        socket.on('close', () => sockets.delete(socket));
        socket.resume();
      }),
      host,
    ),
  reset: (): void => sockets.forEach((socket) => socket.destroy()),
};

export type Target = typeof api;
serve(api);
