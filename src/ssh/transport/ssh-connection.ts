import type { Duplex } from 'node:stream';
import type { Endpoint } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import { encodeMessage } from '../../core/encoding.js';
import { asError, messageOf } from '../../core/errors.js';
import { clip } from '../../core/text.js';
import type { Pacer } from '../../core/time/pacer.js';
import type {
  ChannelRequest,
  Connection,
  ConnectionEvents,
  Failure,
  RawChannel,
  Refusal,
} from '../connection.js';
import {
  fieldsOf,
  isConnectionMessage,
  isLoginMessage,
  MSG,
  PACKET_BYTES,
  readOptionalText,
  type Receipt,
} from '../messages.js';
import { Mux } from '../mux.js';
import { Packets } from '../ssh2/packets.js';
import type { UserauthService } from '../userauth/service.js';
import type { Algorithms } from './algorithms.js';
import { Handshake, type Quoting } from './handshake.js';
import { TransportReader } from './reader.js';
import { type RekeyLimits, RekeySchedule } from './rekey-schedule.js';
import { TransportWriter } from './writer.js';

const IGNORE = encodeMessage(MSG.IGNORE, '');
/** How long our goodbye waits for a rekey that holds earlier messages. */
const LAST_REKEY_MS = 500;
/** Our answers wait in memory for the end of a rekey, and then all leave in one turn of the event loop. */
const MAX_HELD_MESSAGES = 10_000;
/** Room for what our callers may do meanwhile, such as to end every command at once. */
const HELD_MESSAGES_PER_CHANNEL = 4;

export interface SshConnectionOptions {
  transport: Duplex;
  algorithms: Algorithms;
  quoting: Quoting;
  rekey: RekeyLimits;
  pacer: Pacer;
  /** Hears of a failure that comes before `attach`. It holds the attempt's credentials, so nothing may keep it longer. */
  failed: (failure: Failure) => void;
  /** The tunnel that carries the transport, if any. It is closed once that is gone. */
  jump: { close(): Promise<void> } | undefined;
}

/**
 * One SSH connection over a byte stream. Bytes go from the reader to `Packets`, and each payload that comes out goes to
 * the key exchange, the login or the mux. What those send goes through `Packets` to the writer.
 */
export class SshConnection implements Connection {
  readonly handshake: Handshake;
  readonly #reader: TransportReader;
  readonly #writer: TransportWriter;
  readonly #packets: Packets;
  readonly #mux: Mux;
  readonly #rekeys: RekeySchedule;
  readonly #jump: SshConnectionOptions['jump'];
  /** Set when the first key exchange ends. */
  #userauth: UserauthService | undefined;
  /** Nothing, once the connection has failed or been ended. */
  #events: ConnectionEvents | undefined;
  /** Set while `end` waits for a rekey. The host is still read then, but nobody hears of it. */
  #stopWaiting: (() => void) | undefined;

  constructor({ transport, algorithms, quoting, rekey, pacer, failed, jump }: SshConnectionOptions) {
    const handshake = (this.handshake = new Handshake(algorithms, quoting));
    this.#jump = jump;
    this.#events = { heard: ignore, windowAdjusted: ignore, drained: ignore, incoming: ignore, failed };
    const rekeys = (this.#rekeys = new RekeySchedule(rekey, {
      start: () => this.#guarded(() => packets.keys.rekey(), undefined),
      overdue: (message) => this.#fail({ kind: 'hangup', message }),
    }));
    this.#reader = new TransportReader(transport, pacer, {
      data: (chunk) => this.#guarded(this.#feed, chunk),
      nextPacket: () => this.#guarded(this.#nextPacket, undefined),
      packet: (payload) => this.#guarded(this.#handle, payload),
      keepRest: () => packets.keepRest(),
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
        if (!packets.keys.exchanging) this.#send(IGNORE);
      },
    }));
    const packets: Packets = (this.#packets = new Packets(algorithms, {
      started: () => this.#reader.start(),
      write: (bytes) => {
        writer.write(bytes);
        rekeys.sent(bytes.length);
      },
      flushed: () => writer.flushed,
      keysExchanged: (ciphers) => this.#keysExchanged(ciphers),
      failed: (error) => this.#failProtocol(error),
    }));
    this.#mux = new Mux({
      send: this.#send,
      sendData: (head, data) => {
        packets.send(head, undefined, data);
        // A short write may be a request, whose sender waits for the answer.
        if (data.length < PACKET_BYTES) writer.flushEarly();
      },
      flushEarly: () => writer.flushEarly(),
      exchangingKeys: () => packets.keys.exchanging,
      serverVersion: () => handshake.serverVersion,
      incoming: (at, from, accept) => this.#events?.incoming(at, from, accept),
      acknowledge: () => writer.acknowledge(),
      windowAdjusted: () => this.#events?.windowAdjusted(),
      dataMoved: (bytes) => rekeys.dataMoved(bytes),
    });
  }

  get congested(): boolean {
    return this.#writer.congested || this.#packets.keys.exchanging;
  }

  attach(events: ConnectionEvents): void {
    this.#events &&= events;
    this.#reader.stopPacing();
    this.#packets.loggedIn();
    this.#rekeys.loggedIn();
    if (this.#packets.keys.exchanging) this.#rekeys.begun();
  }

  ping(replied: () => void, idle: boolean): void {
    if (!this.#events) return;
    const noteReply = this.#rekeys.pingSent();
    this.#mux.ping(() => {
      noteReply();
      replied();
    }, idle);
  }

  open(request: ChannelRequest, windowBytes: number, answered: (result: RawChannel | Refusal) => void): void {
    if (!this.#events) return;
    this.#mux.open(request, windowBytes, answered);
    this.#writer.flushEarly();
  }

  listen(at: Endpoint | number, answered: (bound: Endpoint | undefined) => void): void {
    if (this.#events) this.#mux.listen(at, answered);
  }

  unlisten(at: Endpoint, answered: () => void): void {
    if (this.#events) this.#mux.unlisten(at, answered);
  }

  async end(): Promise<void> {
    if (this.#events) {
      this.#stop();
      if (this.#packets.held > 0) await this.#awaitRekey();
      this.#packets.sayGoodbye();
      await this.#writer.end();
    }
    this.destroy();
    await this.#jump?.close();
  }

  destroy(): void {
    this.#stop();
    this.#writer.destroy();
    this.#packets.destroy();
    this.#stopWaiting?.();
  }

  get #reading(): boolean {
    return this.#events !== undefined || this.#stopWaiting !== undefined;
  }

  readonly #send = (message: Buffer, receipt?: Receipt): void => {
    if (this.#events) this.#packets.send(message, receipt);
  };

  readonly #feed = (chunk: Buffer): void => {
    const { pastVersion } = this.handshake;
    const packets = pastVersion ? chunk : this.handshake.readVersion(chunk);
    if (!packets) return;
    if (!pastVersion) this.#packets.begin(this.handshake.serverVersion);
    this.#packets.feed(packets);
  };

  /** Bytes are heard as they are parsed, so that a host does not seem silent while we work through a large read. */
  readonly #nextPacket = (): Buffer | undefined => {
    const packets = this.#packets;
    const before = packets.remaining;
    if (before === 0) return undefined;
    const payload = packets.next();
    const bytes = before - packets.remaining;
    this.#rekeys.received(bytes);
    this.#events?.heard(bytes);
    return payload;
  };

  readonly #handle = (payload: Buffer): void => {
    const packets = this.#packets;
    const type = payload[0];
    if (packets.keys.takes(type)) {
      this.#rekeys.begun();
      packets.keys.handle(payload);
    } else if (type !== undefined) {
      this.#route(type, payload);
      if (packets.held > MAX_HELD_MESSAGES + HELD_MESSAGES_PER_CHANNEL * this.#mux.mostOpen) {
        throw new Error('the host keeps asking for replies, and does not finish its rekey');
      }
    }
  };

  #route(type: number, payload: Buffer): void {
    const fields = fieldsOf(payload);
    if (isConnectionMessage(type)) {
      this.#mux.handle(type, fields);
    } else if (isLoginMessage(type)) {
      this.#writer.acknowledge();
      this.#userauth?.handle(type, fields);
    } else if (type === MSG.UNIMPLEMENTED) {
      this.#mux.unimplemented(fields.uint32());
    } else if (type === MSG.DEBUG) {
      this.#writer.acknowledge();
      this.#mux.noteDebug(payload);
    } else if (type === MSG.DISCONNECT) {
      fields.uint32();
      const description = readOptionalText(fields);
      const said = description ? `, saying "${clip(description)}"` : '';
      this.#fail({ kind: 'hangup', message: `the host disconnected${said}`, description });
    } else if (type !== MSG.IGNORE) {
      // RFC 4253, section 11.4. Without it, a host that tries an extension would wait for ever.
      this.#send(encodeMessage(MSG.UNIMPLEMENTED, this.#packets.lastSequence));
    }
  }

  #keysExchanged(ciphers: string[]): void {
    const { session } = this.#packets.keys;
    if (session) this.#userauth ??= this.handshake.finish(session, this.#send);
    this.#rekeys.finished(ciphers);
    this.#mux.keysExchanged();
    this.#events?.drained();
    this.#stopWaiting?.();
  }

  /** The goodbye would overtake the messages that a rekey holds, such as the signal that ends a command. */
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

  /** Works only while the host is read, and fails the connection if the work throws. */
  #guarded<Input, Result>(work: (input: Input) => Result, input: Input): Result | undefined {
    try {
      return this.#reading ? work(input) : undefined;
    } catch (error) {
      this.#failProtocol(asError(error));
      return undefined;
    }
  }

  #failProtocol(cause: Error): void {
    this.#fail({ kind: 'protocol', message: messageOf(cause), cause });
  }

  #fail(failure: Failure): void {
    const events = this.#events;
    if (!this.#reading) return;
    this.destroy();
    events?.failed(failure);
  }

  #stop(): void {
    this.#events = undefined;
    this.#rekeys.stop();
    this.#mux.stop();
  }
}
