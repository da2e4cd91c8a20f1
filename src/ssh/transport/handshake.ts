import { encode, encodeMessage, Reader } from '../../core/encoding.js';
import { messageOf } from '../../core/errors.js';
import type { SessionProof } from '../../trust/credentials/logins.js';
import type { HostKey } from '../../trust/host-keys/policy.js';
import { hostKeyOf, keyTypeOf } from '../../trust/keys/public-key.js';
import { type Algorithms, describeMismatch } from './algorithms.js';
import type { Failure } from '../connection.js';
import { isOpenSsh } from '../quirks.js';
import { LoginMessages } from './login-messages.js';
import { lineForSsh2, VersionLineReader } from './version-line.js';

/** SSH allows no larger packet before the handshake. */
const MAX_PACKET_BYTES = 35_000;
/** What sshd says in place of its version, under MaxStartups or PerSourcePenalties. */
const TURNED_AWAY = /^(Exceeded MaxStartups|Not allowed at this time)/;

const EXT_INFO = 7;
const KEXINIT = 20;
/** The last of these in an exchange has the host's key, its value and its signature. */
const KEX_REPLIES = new Set<unknown>([31, 33]);
const HOST_BOUND_EXTENSION = encode('publickey-hostbound@openssh.com', '0');

/** Lets OpenSSH 9.6 and later name its signature algorithms again, once a `Match` block knows the user. */
const OUR_EXTENSIONS = encodeMessage(EXT_INFO, 1, 'ext-info-in-auth@openssh.com', '0');

export interface HandshakeTransport {
  sessionId(): Buffer;
  send(methods: string[], message: Buffer): void;
  fail(failure: Failure): void;
}

type Stage =
  | { name: 'version'; reader: VersionLineReader }
  | { name: 'handshake'; firstBytes: Buffer }
  | { name: 'encrypted' };

function milestone<T>(): { reached: Promise<T>; reach: (value: T) => void } {
  let reach!: (value: T) => void;
  return { reached: new Promise<T>((resolve) => (reach = resolve)), reach };
}

/**
 * The way from a connection's first byte to its login, as promises. They never reject: a failure goes to the
 * transport, and ends the attempt that waits on them.
 */
export class Handshake {
  readonly login = new LoginMessages((methods, message) => this.#transport.send(methods, message));
  /** What a message says of an error of the connection's stream. */
  quoteStreamError: (cause: Error) => string = messageOf;
  readonly #algorithms: Algorithms;
  readonly #transport: HandshakeTransport;
  readonly #version = milestone<string>();
  readonly #provenKey = milestone<HostKey>();
  readonly #extensionsKnown = milestone<undefined>();
  #stage: Stage = { name: 'version', reader: new VersionLineReader() };
  #versionLine = '';
  #hostKey: HostKey | undefined;
  #hostKeyChanged = false;
  #kexReply: Buffer | undefined;
  #takesHostBound = false;
  #takesExtensions = false;
  #signatureAlgorithms: string[] = [];

  constructor(algorithms: Algorithms, transport: HandshakeTransport) {
    this.#algorithms = algorithms;
    this.#transport = transport;
  }

  get version(): Promise<string> {
    return this.#version.reached;
  }

  /** Empty until it has come. */
  get versionLine(): string {
    return this.#versionLine;
  }

  get pastVersion(): boolean {
    return this.#stage.name !== 'version';
  }

  /** The key that signed the key exchange. */
  get hostKey(): Promise<HostKey> {
    return this.#provenKey.reached;
  }

  get isOpenSsh(): boolean {
    return isOpenSsh(this.#versionLine);
  }

  /** Empty if the host names none. One that may name them again does so before its first reply to a login. */
  async signatureAlgorithms(): Promise<string[]> {
    await (this.#takesExtensions ? this.login.firstReply : this.#extensionsKnown.reached);
    return this.#signatureAlgorithms;
  }

  /** What must be our first message under the first keys, if anything. Ask before `keysExchanged`. */
  get extensions(): Buffer | undefined {
    return this.#stage.name === 'handshake' && this.#takesExtensions ? OUR_EXTENSIONS : undefined;
  }

  get sessionId(): Buffer {
    return this.#transport.sessionId();
  }

  /** Nothing before the first key exchange has ended. */
  get proof(): SessionProof | undefined {
    if (!this.#kexReply || this.#stage.name !== 'encrypted') return undefined;
    const reader = new Reader(this.#kexReply);
    const [hostKey, , signature] = [reader.bytes(), reader.bytes(), reader.bytes()];
    return { hostKey, sessionId: this.sessionId, signature };
  }

  /** Whether the host takes a signature that also covers its own key. */
  async takesHostBound(): Promise<boolean> {
    await this.#extensionsKnown.reached;
    return this.#takesHostBound;
  }

  /** Keeps what a login needs of the host's messages, and ssh2 does not hand on. */
  overhear(payload: Buffer): void {
    if (payload[0] === EXT_INFO) {
      this.#takesHostBound ||= payload.includes(HOST_BOUND_EXTENSION);
    } else if (this.#stage.name === 'handshake' && payload[0] === KEXINIT) {
      this.#takesExtensions = this.isOpenSsh && payload.includes('ext-info-s');
    } else if (this.#stage.name === 'handshake' && KEX_REPLIES.has(payload[0])) {
      this.#kexReply = Buffer.from(payload.subarray(1));
    }
  }

  /** Takes bytes from the host, and returns those that ssh2 may have now. */
  read(chunk: Buffer): Buffer | undefined {
    const stage = this.#stage;
    if (stage.name === 'handshake' && stage.firstBytes.length < MAX_PACKET_BYTES) {
      stage.firstBytes = Buffer.concat([stage.firstBytes, chunk]);
    }
    if (stage.name !== 'version') return chunk;

    const greeting = stage.reader.push(chunk);
    if (greeting.state === 'refused') this.#transport.fail({ kind: 'protocol', message: greeting.problem });
    if (greeting.state !== 'whole') return undefined;
    this.#stage = { name: 'handshake', firstBytes: greeting.rest };
    this.#versionLine = greeting.line;
    this.#version.reach(greeting.line);
    return Buffer.concat([lineForSsh2(greeting.line), greeting.rest]);
  }

  /**
   * Stands in as ssh2's verifier. The first key is only noted: the policy judges it once it is proven, and
   * before any credential is sent. A rekey must prove the same key. Its certificate is not judged again, since a
   * host could always show the first one, which ssh then takes unchecked.
   */
  noteHostKey(key: Buffer, certificate: Buffer | undefined): boolean {
    this.#hostKey ??= this.#describe(Buffer.from(key), certificate);
    this.#hostKeyChanged = !(this.#hostKey.sentBlob ?? this.#hostKey.blob).equals(key);
    return !this.#hostKeyChanged;
  }

  #describe(blob: Buffer, certificate: Buffer | undefined): HostKey {
    const key = hostKeyOf(blob);
    if (!certificate) return key;
    const needsCertificate = !this.#algorithms.hostKey.some((name) => keyTypeOf(name) === key.type);
    return { ...key, certificate, needsCertificate };
  }

  keysExchanged(): void {
    this.#stage = { name: 'encrypted' };
    if (this.#hostKey) this.#provenKey.reach(this.#hostKey);
  }

  noteSignatureAlgorithms(names: string[]): void {
    if (names.length > 0) this.#signatureAlgorithms = names;
    this.#extensionsKnown.reach(undefined);
  }

  explainHangUp(cause: Error | undefined): Failure {
    const said = this.#stage.name === 'version' ? this.#stage.reader.otherText : undefined;
    if (said === undefined) {
      return { kind: 'hangup', message: cause ? this.quoteStreamError(cause) : 'the host hung up', cause };
    }
    return TURNED_AWAY.test(said)
      ? { kind: 'hangup', message: `sshd said "${said}". See its MaxStartups and PerSourcePenalties`, cause }
      : { kind: 'protocol', message: `it said "${said}" and hung up. Is this another service?`, cause };
  }

  explainError(cause: Error): Failure {
    const stage = this.#stage;
    const mismatch =
      stage.name === 'handshake' ? describeMismatch(this.#algorithms, stage.firstBytes) : undefined;
    const swapped = this.#hostKeyChanged ? 'its host key changed in a rekey' : undefined;
    return { kind: 'protocol', message: mismatch ?? swapped ?? messageOf(cause), cause };
  }
}
