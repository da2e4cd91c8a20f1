import { Duplex } from 'node:stream';
import ssh2, { type ConnectConfig } from 'ssh2';
import type { Endpoint } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { asError } from '../../core/errors.js';
import type { Pacer } from '../../core/time/pacer.js';
import { clip } from '../../core/text.js';
import { encodeMessage } from '../../core/encoding.js';
import type { Algorithms } from './algorithms.js';
import type {
  ChannelRequest,
  Connection,
  ConnectionEvents,
  Failure,
  RawChannel,
  Refusal,
} from '../connection.js';
import { TransportReader } from './reader.js';
import { Handshake } from './handshake.js';
import { nameForSsh2 } from './kex/negotiation.js';
import { type RekeyLimits, RekeySchedule } from './kex/rekey-schedule.js';
import { TransportWriter } from './writer.js';
import { Ssh2Internals } from './ssh2-internals.js';

const IGNORE = encodeMessage(2, '');
/** How long our goodbye waits for a rekey that holds earlier messages. */
const LAST_REKEY_MS = 500;

export interface Ssh2ConnectionOptions {
  transport: Duplex;
  algorithms: Algorithms;
  rekey: RekeyLimits;
  pacer: Pacer;
  /** Hears of a failure that comes before `attach`. */
  failed: (failure: Failure, pastVersion: boolean) => void;
  /** The tunnel that carries the transport, if any. It is closed once that is gone. */
  jump: { close(): Promise<void> } | undefined;
}

/** Runs ssh2's client over a transport of our own, so that we decide when it ends and what that means. */
export class Ssh2Connection implements Connection {
  readonly handshake: Handshake;
  readonly #client = new ssh2.Client();
  readonly #reader: TransportReader;
  readonly #writer: TransportWriter;
  /** What ssh2 takes for its socket. It only writes there: the reader drives its parser. */
  readonly #sock: Duplex;
  readonly #internals: Ssh2Internals;
  readonly #rekeys: RekeySchedule;
  readonly #jump: Ssh2ConnectionOptions['jump'];
  /** Nothing, once the connection has failed or been ended. */
  #events: ConnectionEvents | undefined;
  /** Set while `end` waits for a rekey. The host is still read then, but nobody hears of it. */
  #stopWaiting: (() => void) | undefined;

  constructor({ transport, algorithms, rekey, pacer, failed, jump }: Ssh2ConnectionOptions) {
    this.#jump = jump;
    this.#events = {
      heard: ignore,
      acknowledged: ignore,
      drained: ignore,
      incoming: ignore,
      failed: (failure) => failed(failure, handshake.pastVersion),
    };
    const handshake = (this.handshake = new Handshake(algorithms, {
      sessionId: () => this.#internals.sessionId,
      send: (methods, message) => this.#events && this.#internals.sendLogin(methods, message),
      fail: (failure) => this.#fail(failure),
    }));
    const rekeys = (this.#rekeys = new RekeySchedule(rekey, {
      start: () => this.#parse(() => this.#internals.rekey()),
      overdue: (message) => this.#fail({ kind: 'hangup', message }),
    }));

    this.#reader = new TransportReader(transport, pacer, {
      data: (chunk) => {
        const packets = this.#reading && handshake.read(chunk);
        if (packets) this.#internals.parser.feed(packets);
      },
      nextPacket: () => this.#parse(this.#nextPacket),
      packet: (payload) =>
        this.#parse(() => {
          this.#internals.router.handle(payload);
          handshake.overhear(payload);
        }),
      closed: (error) => {
        const failure = handshake.explainHangUp(error);
        this.#fail(jump && error ? { ...failure, message: `jump host ${error.message}` } : failure);
      },
    });
    const writer = (this.#writer = new TransportWriter(transport, pacer, {
      drained: () => this.#events?.drained(),
      // sshd leaves Nagle's algorithm on, so what follows a small reply would wait 40 ms for our delayed ACK.
      unacknowledged: () => {
        // A rekey would hold the message until it is of no use.
        if (this.#events && !this.#internals.exchangingKeys) this.#internals.send(IGNORE);
      },
    }));
    this.#sock = new Duplex({ read: ignore });
    this.#sock.write = (chunk: Buffer): boolean => {
      writer.write(chunk);
      rekeys.sent(chunk.length);
      return true;
    };

    this.#client
      .on('error', (error) => this.#fail(handshake.explainError(error)))
      .on('handshake', ({ cs, sc }) => {
        rekeys.finished([cs.cipher, sc.cipher]);
        this.#internals.keysExchanged();
        if (handshake.extensions) this.#internals.send(handshake.extensions);
        handshake.keysExchanged();
        this.#events?.drained();
        this.#stopWaiting?.();
      })
      .connect({
        sock: this.#sock,
        username: '',
        readyTimeout: 0,
        strictVendor: false,
        hostVerifier: (key: Buffer) => handshake.noteHostKey(key, this.#internals.keyExchange.certificate),
        algorithms: {
          kex: algorithms.kex.map(nameForSsh2),
          serverHostKey: algorithms.hostKey.map(nameForSsh2),
          cipher: algorithms.cipher,
          hmac: algorithms.mac,
          compress: ['none'],
        } as ConnectConfig['algorithms'],
      });
    this.#internals = new Ssh2Internals(
      this.#client,
      {
        signatureAlgorithms: (names) => {
          // The answer to our login follows this message, and would wait for its ACK.
          this.#acknowledge();
          handshake.noteSignatureAlgorithms(names);
        },
        loginReply: (reply) => {
          handshake.login.noteReply(reply);
          if (handshake.login.awaitsReply) this.#acknowledge();
        },
        banner: (text) => {
          if (handshake.login.awaitsReply) this.#acknowledge();
          handshake.login.noteBanner(text);
        },
        incoming: (at, from, accept) => this.#events?.incoming(at, from, accept),
        received: this.#acknowledge,
        windowAdjusted: () => this.#events?.acknowledged(),
        sentQuickClose: () => writer.hurryClose(),
        hostVersion: () => handshake.versionLine,
        notice: this.#acknowledge,
        disconnect: (description) => {
          const said = description ? `, saying "${clip(description)}"` : '';
          this.#fail({ kind: 'hangup', message: `the host disconnected${said}`, description });
        },
      },
      { algorithms, rekeys, flushed: () => writer.flushed, hurry: () => writer.hurry() },
    );
    // ssh2 resumes its socket once its ciphers are loaded and its version line is written.
    this.#sock.once('resume', () => this.#reader.start());
  }

  get congested(): boolean {
    return this.#writer.congested || this.#internals.exchangingKeys;
  }

  attach(events: ConnectionEvents): void {
    this.#events &&= events;
    this.#reader.stopPacing();
    this.#rekeys.loggedIn();
    if (this.#internals.exchangingKeys) this.#rekeys.begun();
  }

  ping(replied: () => void, idle: boolean): void {
    const noteReply = this.#rekeys.pingSent();
    const answered = (): void => {
      noteReply();
      replied();
    };
    if (this.#events)
      this.#internals.ping(idle ? () => this.#events && answered() : this.#onAnswer(answered));
  }

  open(request: ChannelRequest, windowBytes: number, answered: (result: RawChannel | Refusal) => void): void {
    if (!this.#events) return;
    this.#internals.channels.open(request, windowBytes, this.#onAnswer(answered));
    this.#writer.hurry();
  }

  listen(at: Endpoint, answered: (bound: Endpoint | undefined) => void): void {
    if (!this.#events) return;
    if ('path' in at) {
      const done = this.#onAnswer((error?: Error | null) => answered(error ? undefined : at));
      this.#client.openssh_forwardInStreamLocal(at.path, done);
    } else {
      const done = this.#onAnswer((error: Error | undefined, port: number) =>
        answered(error ? undefined : { host: at.host, port }),
      );
      this.#client.forwardIn(at.host, at.port, done);
    }
  }

  unlisten(at: Endpoint, answered: () => void): void {
    if (!this.#events) return;
    if ('path' in at) this.#client.openssh_unforwardInStreamLocal(at.path, this.#onAnswer(answered));
    else this.#client.unforwardIn(at.host, at.port, this.#onAnswer(answered));
  }

  async end(): Promise<void> {
    if (this.#events) {
      this.#events = undefined;
      this.#rekeys.stop();
      this.#internals.channels.stop();
      if (this.#internals.holdsMessages) await this.#awaitRekey();
      if (!this.#sock.destroyed) {
        this.#client.end();
        await this.#writer.end();
      }
    }
    this.destroy();
    await this.#jump?.close();
  }

  destroy(): void {
    this.#events = undefined;
    this.#rekeys.stop();
    this.#internals.channels.stop();
    this.#writer.destroy();
    this.#sock.destroy();
    this.#stopWaiting?.();
  }

  get #reading(): boolean {
    return this.#events !== undefined || this.#stopWaiting !== undefined;
  }

  /** ssh2 sends a goodbye ahead of the messages that it holds, such as the signal that ends a command. */
  #awaitRekey(): Promise<void> {
    return new Promise((resolve) => {
      const timer = setTimeout(() => this.#stopWaiting?.(), LAST_REKEY_MS);
      this.#stopWaiting = (): void => {
        this.#stopWaiting = undefined;
        clearTimeout(timer);
        resolve();
      };
    });
  }

  #fail(failure: Failure): void {
    const events = this.#events;
    if (!this.#reading) return;
    this.destroy();
    events?.failed(failure);
  }

  /** Bytes are heard as they are parsed, so that a host does not seem silent while we work through a large read. */
  readonly #nextPacket = (): Buffer | undefined => {
    const { parser } = this.#internals;
    const before = parser.remaining;
    if (before === 0) return undefined;
    const payload = parser.next();
    this.#rekeys.received(before - parser.remaining);
    this.#events?.heard(before - parser.remaining);
    return payload;
  };

  /** ssh2 reports some of a host's mistakes as an `error` event, and throws for others. */
  #parse<T>(work: () => T): T | undefined {
    try {
      return this.#reading ? work() : undefined;
    } catch (error) {
      this.#fail(this.handshake.explainError(asError(error)));
      return undefined;
    }
  }

  readonly #acknowledge = (): void => this.#writer.acknowledge(this.#reader.bulk);

  /** When its connection ends, ssh2 answers every open request itself. Those answers are not the host's. */
  #onAnswer<Args extends unknown[]>(callback: (...args: Args) => void): (...args: Args) => void {
    return (...args) => {
      if (!this.#events) return;
      this.#acknowledge();
      callback(...args);
    };
  }
}
