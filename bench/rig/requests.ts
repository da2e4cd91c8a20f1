// What the benchmarks and their target say to each other.
import type { Duplex } from 'node:stream';

/** The size of every request, and of every small reply. */
export const MESSAGE_BYTES = 64;

export const Command = {
  /** Sends back this request, and all that follows it. */
  echo: 1,
  /** Sends back this request, and closes. */
  echoAndClose: 2,
  /** Sends bytes without end. */
  download: 3,
  /** Discards bytes. After `first` ms it counts them for `second` ms, and replies with bytes a second. */
  upload: 4,
  /** Sends `first` bytes over `second` ms, and closes. */
  paced: 5,
  /** Sends `first` bytes, and closes. */
  file: 6,
} as const;

export function request(command: keyof typeof Command, first = 0, second = 0): Buffer {
  const message = Buffer.alloc(MESSAGE_BYTES);
  message[0] = Command[command];
  message.writeDoubleBE(first, 8);
  message.writeDoubleBE(second, 16);
  return message;
}

export const ECHO = request('echo');

/** Sends `message` and gives the small reply, once that is whole or once the stream has ended after it. */
export function exchange(socket: Duplex, message: Buffer, until: 'reply' | 'eof' = 'reply'): Promise<Buffer> {
  return new Promise((resolve, reject) => {
    let reply: Buffer = Buffer.alloc(0);
    const onData = (chunk: Buffer): void => {
      reply = reply.length ? Buffer.concat([reply, chunk]) : chunk;
      if (until === 'reply' && reply.length >= MESSAGE_BYTES) finish();
    };
    const finish = (): void => {
      socket.off('data', onData).off('end', finish).off('close', finish);
      if (reply.length === MESSAGE_BYTES) resolve(reply);
      else reject(Object.assign(new Error(`a reply of ${reply.length} bytes`), { code: 'EOF' }));
    };
    socket.on('data', onData).on('end', finish).on('close', finish).on('error', reject);
    socket.write(message);
  });
}

/** Opens a socket, makes one small request and closes it. */
export async function dialAndRequest(dial: () => Promise<Duplex>): Promise<void> {
  const socket = await dial();
  try {
    await exchange(socket, ECHO);
  } finally {
    socket.destroy();
  }
}
