// The TCP connect. The deadline is the attempt's: this ends when its signal aborts.
import { connect, isIP, type Socket, type TcpNetConnectOpts } from 'node:net';
import { onAbort } from '../../core/abort.js';
import { ignore } from '../../core/callback.js';
import { boundedWait } from '../../core/time/deadline.js';

/** How long one address has before the next is tried beside it (RFC 8305). */
const NEXT_ADDRESS_MS = 250;
/** Every connection reads into this. Node would allocate as much for each read, however small, and then shrink it. */
const landing = Buffer.allocUnsafeSlow(256 * 1024);

/**
 * A paused socket that reads nothing until it is resumed, and then gives its bytes only as `data` events. Each chunk is
 * a view of `landing`, which the next read of any connection overwrites.
 */
function connectTo(options: TcpNetConnectOpts): Socket {
  // Bun ignores `landing`, and passes a buffer of its own.
  const callback = (bytes: number, buffer: Uint8Array): boolean => {
    socket.emit('data', buffer.subarray(0, bytes));
    return !socket.isPaused();
  };
  const socket = connect({ ...options, noDelay: true, onread: { buffer: landing, callback } });
  return socket.pause();
}

/**
 * Connects to the first address that answers. Node's own selection gives up on an address after 250 ms,
 * which on a long link can be the only one that works. The socket is paused, and destroyed when `signal` aborts.
 * It leaves from the first of `sources` that has the address's family, if there is one.
 */
export function connectTcp(
  addresses: readonly string[],
  port: number,
  sources: readonly string[],
  signal: AbortSignal,
): Promise<{ socket: Socket; address: string }> {
  const untried = [...addresses];
  const racing = new Set<Socket>();
  let timer: NodeJS.Timeout | undefined;
  let firstError: Error | undefined;

  return boundedWait({
    signal,
    start(resolve, reject) {
      const tryNext = (): void => {
        clearTimeout(timer);
        const host = untried.shift();
        if (host === undefined) return;
        const localAddress = sources.find((source) => isIP(source) === isIP(host));
        const socket = connectTo({ host, port, localAddress });
        racing.add(socket);
        if (untried.length > 0) timer = setTimeout(tryNext, NEXT_ADDRESS_MS);
        const failed = (error: Error): void => {
          racing.delete(socket);
          firstError ??= error;
          tryNext();
          if (racing.size === 0) reject(firstError);
        };
        socket.once('error', failed).once('connect', () => {
          racing.delete(socket);
          socket.off('error', failed).on('error', ignore);
          onAbort(signal, () => socket.destroy());
          resolve({ socket, address: host });
        });
      };
      tryNext();
      return () => {
        untried.length = 0;
        clearTimeout(timer);
        for (const socket of racing) socket.destroy();
      };
    },
  });
}
