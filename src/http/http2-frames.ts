// On a socket of the system's, Node runs its queued ticks after each HTTP/2 frame. On any other, it first parses the whole
// chunk. undici then has no listener yet for a body that came with its headers, and passes that response on as empty.
import { once } from 'node:events';
import { Duplex } from 'node:stream';
import { ignore } from '../core/callback.js';
import type { HttpSocket } from './connection.js';

const HEADER_BYTES = 9;
/** The header starts with the length of the payload. */
const LENGTH_BYTES = 3;

/** Cuts each chunk at the ends of frames. */
async function* byFrame(chunks: AsyncIterable<Buffer>): AsyncGenerator<Buffer> {
  let [headerRead, payloadLeft] = [0, 0];
  for await (const chunk of chunks) {
    for (let at = 0; at < chunk.length;) {
      const from = at;
      for (; headerRead < HEADER_BYTES && at < chunk.length; at++)
        if (headerRead++ < LENGTH_BYTES) payloadLeft = payloadLeft * 256 + chunk.readUInt8(at);
      const taken = Math.min(payloadLeft, chunk.length - at);
      at += taken;
      payloadLeft -= taken;
      if (headerRead === HEADER_BYTES && payloadLeft === 0) headerRead = 0;
      yield chunk.subarray(from, at);
    }
  }
}

/** The socket to give undici: this one or, if it speaks HTTP/2, a stream over it that passes one frame at a time. */
export function forUndici(socket: HttpSocket): HttpSocket {
  if (socket.alpnProtocol !== 'h2') return socket;
  const outer = new Duplex({
    read: ignore,
    // What the target sent before it closed still has to pass, so a write that comes too late is dropped.
    write: (chunk: Buffer, _, done) => (socket.writable ? void socket.write(chunk, () => done()) : done()),
    writev(writes, done) {
      this._write(Buffer.concat(writes.map(({ chunk }) => chunk as Buffer)), 'binary', done);
    },
    final(done) {
      socket.end();
      done();
    },
    destroy(error, done) {
      socket.destroy();
      done(error);
    },
  });
  const ready = async (): Promise<void> => {
    // A promise goes on only once the queue of ticks is empty.
    await new Promise((resolve) => process.nextTick(resolve));
    while (!outer.readableFlowing) await once(outer, 'resume');
  };
  const pump = async (): Promise<void> => {
    for await (const frame of byFrame(socket)) {
      await ready();
      outer.push(frame);
    }
    await ready();
    outer.push(null);
  };
  outer.on('error', ignore);
  pump().catch(() => outer.destroy(socket.errored ?? undefined));
  socket.on('error', (error) => outer.destroy(error)).on('draining', () => outer.emit('draining'));
  // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- HTTP/2 runs on any Duplex.
  return Object.defineProperties(outer, {
    alpnProtocol: { value: 'h2' },
    via: { get: () => socket.via },
    draining: { get: () => socket.draining },
    ref: { value: () => (socket.ref(), outer), writable: true },
    unref: { value: () => (socket.unref(), outer), writable: true },
  }) as HttpSocket;
}
