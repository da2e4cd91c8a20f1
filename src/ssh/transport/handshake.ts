import { codeOf } from '../../core/errors.js';
import { printable } from '../../core/text.js';
import type { HostKey } from '../../trust/host-keys/policy.js';
import { hostKeyOf, keyTypeOf } from '../../trust/keys/public-key.js';
import type { Failure } from '../connection.js';
import type { Session } from '../ssh2/kex/key-exchange.js';
import { UserauthService } from '../userauth/service.js';
import type { Algorithms } from './algorithms.js';
import { VersionLineReader } from './version-line.js';

/** What sshd says in place of its version, under MaxStartups or PerSourcePenalties. */
const TURNED_AWAY = /^(Exceeded MaxStartups|Not allowed at this time)/;

/** How much of other people's words a message may show. */
export interface Quoting {
  /** What it says of an error of the connection's stream. */
  streamError(thrown: unknown): string;
  /** False if a stranger chose the address, which may be that of a service that answers only this machine. */
  otherService: boolean;
}

/** The key that signed the first key exchange, and the way to log in once that key is trusted. */
interface Secured {
  key: HostKey;
  userauth: UserauthService;
}

/**
 * The way from a connection's first byte to its login, as promises. They never reject: a failure of the connection ends
 * the attempt that waits on them.
 */
export class Handshake {
  #reachVersion!: (line: string) => void;
  #reachSecured!: (secured: Secured) => void;
  readonly version = new Promise<string>((resolve) => (this.#reachVersion = resolve));
  readonly secured = new Promise<Secured>((resolve) => (this.#reachSecured = resolve));
  /** Empty until it has come. */
  serverVersion = '';
  readonly #algorithms: Algorithms;
  readonly #quoting: Quoting;
  readonly #greeting = new VersionLineReader();

  constructor(algorithms: Algorithms, quoting: Quoting) {
    this.#quoting = quoting;
    this.#algorithms = algorithms;
  }

  get pastVersion(): boolean {
    return this.serverVersion !== '';
  }

  /** Takes bytes up to the version line, and gives what follows that once it is whole. Throws if it is not SSH 2's. */
  readVersion(chunk: Buffer): Buffer | undefined {
    const greeting = this.#greeting.push(chunk);
    if (greeting.state === 'refused') throw new Error(greeting.problem);
    if (greeting.state !== 'whole') return undefined;
    this.#reachVersion((this.serverVersion = greeting.line));
    return greeting.rest;
  }

  /** Call it when the first key exchange has ended. */
  finish(
    { key: blob, certificate, proof, takesExtensions }: Session,
    send: (message: Buffer) => void,
  ): UserauthService {
    const bare = hostKeyOf(blob);
    const needsCertificate = !this.#algorithms.hostKey.some((name) => keyTypeOf(name) === bare.type);
    const userauth = new UserauthService({ serverVersion: this.serverVersion, proof, takesExtensions, send });
    this.#reachSecured({ key: certificate ? { ...bare, certificate, needsCertificate } : bare, userauth });
    return userauth;
  }

  explainHangUp(cause: Error | undefined): Failure {
    const said = this.pastVersion ? undefined : this.#greeting.otherText;
    if (said === undefined) {
      const message = cause ? this.#quoting.streamError(cause) : 'the host hung up';
      // A database closes or resets the connection without a word when it reads our version line.
      const mayBeOther = !this.pastVersion && (!cause || codeOf(cause) === 'ECONNRESET');
      return { kind: 'hangup', message: mayBeOther ? `${message}. Is this the SSH port?` : message, cause };
    }
    if (TURNED_AWAY.test(said)) {
      const message = `sshd said "${said}". See its MaxStartups and PerSourcePenalties`;
      return { kind: 'hangup', message, cause };
    }
    const message = `it said "${said}" and hung up. Is this another service?`;
    if (this.#quoting.otherService) return { kind: 'protocol', message, cause };
    return {
      kind: 'protocol',
      message: 'it sent no SSH version line and hung up. Is this another service?',
      cause: new Error(printable(message), { cause }),
    };
  }
}
