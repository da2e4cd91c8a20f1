// What a node has beside `startTestHost`, on loopback.
import { once } from 'node:events';
import http from 'node:http';
import net, { type AddressInfo } from 'node:net';

export const KUBELET_PORT = 10250;

interface Server extends Disposable {
  address: { host: string; port: number };
}

async function listen(server: net.Server): Promise<Server> {
  await once(server.listen(0, '127.0.0.1'), 'listening');
  const { address: host, port } = server.address() as AddressInfo;
  return { address: { host, port }, [Symbol.dispose]: () => void server.close() };
}

/** It serves `/healthz`, and `log` at `/logs`. */
export function startKubelet(log?: Buffer): Promise<Server> {
  return listen(
    http.createServer((request, response) => {
      if (request.url === '/logs') response.end(log);
      else response.writeHead(request.url === '/healthz' ? 200 : 404).end();
    }),
  );
}

/** It accepts connections, and never sends its version line. */
export function startHungSshd(): Promise<Server> {
  return listen(net.createServer((socket) => socket.on('error', () => socket.destroy()).resume()));
}
