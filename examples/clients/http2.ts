import { type ClientHttp2Session, connect } from 'node:http2';
import { isIP } from 'node:net';
import { type ConnectionOptions, connect as connectTls } from 'node:tls';
import { createSocket, type Dialer } from 'tunnelpool';

/** A node:http2 session with an origin such as `https://api.internal`. Listen for its `error`, and then connect again. */
export function connectHttp2(dialer: Dialer, origin: string, tls?: ConnectionOptions): ClientHttp2Session {
  const session: ClientHttp2Session = connect(origin, {
    createConnection: ({ protocol, hostname, port }) => {
      const isSecure = protocol === 'https:';
      const host = hostname.replace(/^\[|\]$/g, '');
      const servername = isIP(host) ? undefined : host;
      const socket = createSocket(dialer).connect(Number(port || (isSecure ? 443 : 80)), host);
      // After a server's GOAWAY, Node would take a reset for the end of every response.
      socket.on('error', (error) => session.destroy(error));
      return isSecure ? connectTls({ host, servername, ...tls, socket, ALPNProtocols: ['h2'] }) : socket;
    },
  });
  return session;
}
