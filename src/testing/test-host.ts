import { generateKeyPairSync } from 'node:crypto';
import { once } from 'node:events';
import { type AddressInfo, createServer, type Socket } from 'node:net';
import type { Duplex } from 'node:stream';
import ssh2, { type AuthContext, type Connection, type ParsedKey } from 'ssh2';
import type { Address } from '../core/address.js';
import { ignore } from '../core/callback.js';
import { checkObject, MAX_TIMER_MS } from '../core/check.js';
import { TunnelError } from '../core/errors.js';
import { KEEPER_COMMAND } from '../resume/keeper-command.js';
import { hasWebAssembly } from '../ssh/transport/algorithms.js';
import type { HostOptions } from '../ssh/types.js';
import { pinnedHostKeys } from '../trust/host-keys/pinned-host-keys.js';
import { Forwards } from './forwards.js';
import { Keepers } from './keepers.js';
import { Link } from './link.js';
import { parseTargets, type Targets } from './targets.js';

export interface TestHostOptions {
  /**
   * All that the host can reach, as `{ 'db.internal:5432': '127.0.0.1:49152' }`: what a dial asks for, and where that
   * leads. Without it, the host reaches any port on loopback.
   */
  targets?: Record<string, Address>;
}

export interface TestHost extends AsyncDisposable {
  /** For `hosts` or `connect`. It has its own `username`, `auth` and `hostKeys`. */
  host: HostOptions;
  /** Resets the connections that it has. New ones work. */
  cut(): void;
  /** Silences the connections that it has, for good. New ones work. */
  freeze(): void;
  /** Resets its connections, and refuses new ones until `start`. */
  stop(): Promise<void>;
  /** Listens again, on the same port and with the same keys. */
  start(): Promise<void>;
  /** Stops for good, and frees all that it holds. */
  close(): Promise<void>;
}

const LOOPBACK = '127.0.0.1';
const USERNAME = 'test';

interface Key {
  pem: string;
  parsed: ParsedKey;
}

/** ECDSA, since ssh2 reads that as node:crypto writes it. ssh2's own generator makes a bad key now and then. */
function makeKey(): Key {
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-256' });
  const pem = privateKey.export({ type: 'sec1', format: 'pem' }).toString();
  const parsed = ssh2.utils.parseKey(pem);
  if (parsed instanceof Error) throw parsed;
  return { pem, parsed };
}

function mayLogIn(login: AuthContext, key: ParsedKey): boolean {
  if (login.method !== 'publickey' || login.username !== USERNAME) return false;
  if (!login.key.data.equals(key.getPublicSSH())) return false;
  // Without a signature the client only asks whether the key would do.
  if (!login.signature) return true;
  // ssh2 gives an Error, not false, for a signature that it cannot read.
  const verdict: unknown = login.blob && key.verify(login.blob, login.signature);
  return verdict === true;
}

class Server {
  readonly hostKey = makeKey();
  readonly userKey = makeKey();
  port = 0;
  readonly links = new Set<Link>();
  readonly #forwards: Forwards;
  readonly #keepers = new Keepers((stream) => this.#serve(stream));
  readonly #listener = createServer({ noDelay: true }, (socket) => this.#accept(socket));
  #closed = false;
  /** The latest start or stop. Each waits for the one before. */
  #change: Promise<unknown> = Promise.resolve();

  constructor(targets: Targets) {
    this.#forwards = new Forwards(targets);
  }

  start(): Promise<void> {
    return this.#inTurn(async () => {
      if (this.#closed) throw new TunnelError('closed', 'the test host is closed, and cannot start again');
      if (this.#listener.listening) return;
      await once(this.#listener.listen({ host: LOOPBACK, port: this.port, exclusive: true }), 'listening');
      this.port = (this.#listener.address() as AddressInfo).port;
    });
  }

  stop(): Promise<void> {
    return this.#inTurn(async () => {
      if (!this.#listener.listening) return;
      const closed = once(this.#listener.close(), 'close');
      for (const link of this.links) link.cut();
      await closed;
    });
  }

  async close(): Promise<void> {
    this.#closed = true;
    await this.stop();
    this.#keepers.close();
    await this.#forwards.close();
  }

  #inTurn(change: () => Promise<void>): Promise<void> {
    const done = this.#change.then(change);
    this.#change = done.catch(ignore);
    return done;
  }

  #accept(socket: Socket): void {
    const link = new Link(socket);
    this.links.add(link.on('close', () => this.links.delete(link)));
    this.#serve(link);
  }

  /** Speaks SSH on a stream, until that closes. */
  #serve(stream: Duplex): void {
    const forward = this.#forwards.of(stream);
    const serveClient = (client: Connection): void => {
      client.on('error', () => stream.destroy());
      client.on('authentication', (login) => {
        if (mayLogIn(login, this.userKey.parsed)) login.accept();
        else login.reject(['publickey']);
      });
      client.on('tcpip', (accept, reject, { destIP, destPort }) => {
        forward({ host: destIP, port: destPort }, accept, reject);
      });
      client.on('openssh.streamlocal', (accept, reject, { socketPath }) => {
        forward({ path: socketPath }, accept, reject);
      });
      client.on('session', (accept) => {
        accept().on('exec', (start, refuse: (() => void) | undefined, { command }) => {
          if (command === KEEPER_COMMAND) this.#keepers.serve(start(), stream);
          else refuse?.();
        });
      });
    };
    // Like sshd by default, it never gives up on a client. ssh2 would after a minute, as at a debugger's breakpoint.
    const config = { hostKeys: [this.hostKey.pem], keepaliveInterval: MAX_TIMER_MS };
    // eslint-disable-next-line @typescript-eslint/no-unsafe-class-instance-assignment -- ssh2 needs only a stream
    new ssh2.Server(config, serveClient).injectSocket(stream as Socket);
  }
}

/** Starts an SSH server in this process, on loopback, for tests of how a program handles a failing host. It runs no commands. */
export async function startTestHost(options?: TestHostOptions): Promise<TestHost> {
  if (!(await hasWebAssembly))
    throw new TunnelError(
      'config',
      'startTestHost needs WebAssembly. Run Node without --jitless and ulimit -v',
    );
  const { targets } = checkObject('the options of startTestHost', options, ['targets']);
  const server = new Server(parseTargets(targets));
  await server.start();
  const { parsed } = server.hostKey;
  return {
    host: {
      host: LOOPBACK,
      port: server.port,
      username: USERNAME,
      auth: { privateKey: server.userKey.pem },
      hostKeys: pinnedHostKeys([`${parsed.type} ${parsed.getPublicSSH().toString('base64')}`]),
    },
    cut: () => server.links.forEach((link) => link.cut()),
    freeze: () => server.links.forEach((link) => link.freeze()),
    stop: () => server.stop(),
    start: () => server.start(),
    close: () => server.close(),
    [Symbol.asyncDispose]: () => server.close(),
  };
}
