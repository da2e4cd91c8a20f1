import { once } from 'node:events';
import { connect, createServer, Socket } from 'node:net';
import type { AddressInfo, OnReadOpts, Server, SocketConstructorOpts } from 'node:net';

export const LOOPBACK = '127.0.0.1';

/** For the errors of a socket whose owner has hung up, or will learn of them by its 'close'. */
export const ignore = (): void => undefined;

export async function listen(server: Server, host: string = LOOPBACK): Promise<number> {
  await once(server.listen({ host, port: 0, backlog: 4096 }), 'listening');
  return (server.address() as AddressInfo).port;
}

/** For programs that cannot report which port the system gave them. */
export async function freePort(host: string): Promise<number> {
  const server = createServer();
  const port = await listen(server, host);
  await once(server.close(), 'close');
  return port;
}

export async function connectTo(port: number, host: string = LOOPBACK): Promise<Socket> {
  const socket = connect({ host, port, noDelay: true });
  await once(socket, 'connect');
  return socket;
}

/**
 * A server whose sockets read into the caller's buffers. Node offers `onread` only for outgoing sockets, so each
 * accepted handle moves to a socket that has it. Otherwise every 64 KiB costs an allocation and a system call.
 */
export function createBufferServer(onConnection: (adopt: (onread: OnReadOpts) => Socket) => void): Server {
  return createServer({ pauseOnConnect: true, noDelay: true }, (accepted) => {
    const donor = accepted as unknown as { _handle: unknown };
    const handle = donor._handle;
    donor._handle = null;
    accepted.destroy();
    onConnection((onread) => new Socket({ handle, onread, allowHalfOpen: true } as SocketConstructorOpts));
  });
}
