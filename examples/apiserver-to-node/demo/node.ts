import { spawn } from 'node:child_process';
import { generateKeyPairSync } from 'node:crypto';
import { once } from 'node:events';
import http from 'node:http';
import net, { type AddressInfo } from 'node:net';
import ssh2, { type Connection, type ParsedKey, type ServerChannel } from 'ssh2';

export const KUBELET_PORT = 10250;

export interface Key {
  pem: string;
  parsed: ParsedKey;
  /** As in a .pub file. */
  line: string;
}

export function makeKey(): Key {
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  const pem = privateKey.export({ type: 'sec1', format: 'pem' }).toString();
  const parsed = ssh2.utils.parseKey(pem);
  if (parsed instanceof Error) throw parsed;
  return { pem, parsed, line: `${parsed.type} ${parsed.getPublicSSH().toString('base64')}` };
}

async function listen(server: net.Server, port: number): Promise<number> {
  await once(server.listen(port, '127.0.0.1'), 'listening');
  return (server.address() as AddressInfo).port;
}

/** A node on loopback: an SSH server and a kubelet. Through SSH it reaches each node of `cluster` by name. */
export class DemoNode {
  readonly hostKey = makeKey();
  sshPort = 0;
  /** A hung sshd accepts connections and never sends its version line. */
  hung = false;
  /** What its kubelet serves at /logs. */
  log = Buffer.alloc(0);
  #kubeletPort = 0;
  #localPort = 0;
  /** The connections that came to `sshPort`. */
  readonly #fromOutside = new Set<net.Socket>();
  readonly #sockets = new Set<net.Socket>();
  readonly #kubelet = http.createServer((request, response) => {
    if (request.url === '/logs') response.end(this.log);
    else response.writeHead(request.url === '/healthz' ? 200 : 404).end(this.name);
  });
  readonly #ssh = new ssh2.Server({ hostKeys: [this.hostKey.pem] }, (client) => this.#serve(client));
  readonly #sshd = net.createServer({ noDelay: true }, (socket) => {
    this.#fromOutside.add(this.#own(socket).on('close', () => this.#fromOutside.delete(socket)));
    if (this.hung) socket.resume();
    else this.#ssh.injectSocket(socket);
  });
  /** The same server, as the node's own programs reach it. No fault of the network touches those connections. */
  readonly #localSshd = net.createServer({ noDelay: true }, (socket) =>
    this.#ssh.injectSocket(this.#own(socket)),
  );

  constructor(
    readonly name: string,
    private readonly userKey: Key,
    private readonly cluster: readonly DemoNode[],
  ) {}

  async start(): Promise<void> {
    this.#kubeletPort = await listen(this.#kubelet, 0);
    this.#localPort = await listen(this.#localSshd, 0);
    await this.startSshd();
  }

  async startSshd(): Promise<void> {
    this.sshPort = await listen(this.#sshd, this.sshPort);
  }

  killSshd(): void {
    this.#sshd.close();
    for (const socket of this.#sockets) socket.destroy();
  }

  resetConnections(): void {
    for (const socket of this.#fromOutside) socket.resetAndDestroy();
  }

  stop(): void {
    this.#localSshd.close();
    this.killSshd();
    this.#kubelet.close().closeAllConnections();
  }

  #own(socket: net.Socket): net.Socket {
    this.#sockets.add(socket);
    return socket.on('error', () => socket.destroy()).on('close', () => this.#sockets.delete(socket));
  }

  /** Runs a command as sshd does. `resume` starts its keeper this way. */
  #run(command: string, channel: ServerChannel): void {
    const env = { ...process.env, SSH_CONNECTION: `127.0.0.1 0 127.0.0.1 ${this.#localPort}` };
    const child = spawn('sh', ['-c', command], { env });
    const hangUp = (): void => [child.stdin, child.stdout, child.stderr].forEach((pipe) => pipe.destroy());
    channel.on('error', hangUp).on('close', hangUp).pipe(child.stdin.on('error', hangUp));
    child.stdout.pipe(channel, { end: false });
    child.stderr.pipe(channel.stderr, { end: false });
    child.on('error', hangUp).on('close', (code) => {
      channel.exit(code ?? 1);
      channel.end();
    });
  }

  #serve(client: Connection): void {
    client.on('error', () => client.end());
    client.on('authentication', (login) => {
      const { parsed } = this.userKey;
      const isKnown = login.method === 'publickey' && login.key.data.equals(parsed.getPublicSSH());
      // Without a signature the client only asks whether the key would do. ssh2 gives an Error, not false,
      // for a signature that it cannot read.
      const verdict: unknown =
        isKnown && (!login.signature || (login.blob && parsed.verify(login.blob, login.signature)));
      if (verdict === true) login.accept();
      else login.reject(['publickey']);
    });
    client.on('session', (accept) => {
      accept().on('exec', (start, _refuse, { command }) => this.#run(command, start()));
    });
    client.on('tcpip', (accept, reject, { destIP, destPort }) => {
      const target = this.cluster.find(({ name }) => name === destIP);
      if (!target || destPort !== KUBELET_PORT) {
        reject();
        return;
      }
      const socket = this.#own(net.connect({ host: '127.0.0.1', port: target.#kubeletPort, noDelay: true }));
      const channel = accept();
      channel.on('error', () => socket.destroy()).on('close', () => socket.destroy());
      socket.pipe(channel).pipe(socket);
    });
  }
}
