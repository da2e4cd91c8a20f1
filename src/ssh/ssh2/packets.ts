import { Duplex } from 'node:stream';
import ssh2 from 'ssh2';
import { ignore } from '../../core/callback.js';
import { copyOf } from '../../core/encoding.js';
import { asError } from '../../core/errors.js';
import { PACKET_BYTES, type Receipt } from '../messages.js';
import { checkParts, type Decipher, DECIPHER_PARTS, type Protocol, protocolOf } from './contract.js';
import { KeyExchange } from './kex/key-exchange.js';
import { takingLargePackets } from './large-packets.js';
import type { Algorithms } from './offer.js';
import { HEADER_BYTES, PacketMaker } from './packet-maker.js';
import { hasWebAssembly } from './webassembly.js';

const NO_BYTES: Buffer = Buffer.alloc(0);
/** ssh2 takes fewer forms of the line than ssh does, and changes its ways for some names. So it always sees this one. */
const PLAIN_VERSION = Buffer.from('SSH-2.0-host\r\n');

export interface PacketEvents {
  /** ssh2 has loaded its ciphers, and has written our version line. */
  started(): void;
  write(bytes: Buffer): void;
  /** Whether nothing refers to the bytes that were written any more. */
  flushed(): boolean;
  /** New keys are in use, with these ciphers. After the first ones, ssh2 goes on to ask for the login service. */
  keysExchanged(ciphers: string[]): void;
  /** ssh2 reports some of a host's mistakes here. For others, `next` or `keys.handle` throws. */
  failed(error: Error): void;
}

/**
 * The seam to ssh2: bytes in and payloads out, payloads in and bytes out. ssh2 frames and encrypts packets, and runs key
 * exchanges. It sees no other message, and never the connection's own stream.
 */
export class Packets {
  readonly keys: KeyExchange;
  readonly #events: PacketEvents;
  readonly #client = new ssh2.Client();
  /** What ssh2 takes for its socket. It never connects, so ssh2 writes to it and leaves the start to us. */
  readonly #sock = Object.assign(new Duplex({ read: ignore }), { connecting: true });
  readonly #protocol: Protocol;
  #maker: PacketMaker | undefined;
  /** What was sent during the key exchange that is under way. */
  #held: [message: Buffer, receipt: Receipt | undefined][] = [];
  /** ssh2's own listener of its decipher, whose place `#keepPayload` has taken. */
  #toSsh2: Decipher['_onPayload'] = ignore;
  /** The current decipher, as it is called until the login ends. */
  #tolerant: Decipher | undefined;
  #loggedIn = false;
  #chunk = NO_BYTES;
  #offset = 0;
  #payload: Buffer | undefined;

  constructor(algorithms: Algorithms, events: PacketEvents) {
    this.#events = events;
    this.#sock.write = (bytes: Buffer): boolean => {
      events.write(bytes);
      return true;
    };
    this.#client
      .on('error', (error) => events.failed(error))
      .on('handshake', ({ cs, sc }) => {
        this.keys.finished();
        for (const [message, receipt] of this.#held.splice(0)) this.send(message, receipt);
        events.keysExchanged([cs.cipher, sc.cipher]);
      })
      .connect({
        sock: this.#sock,
        username: '',
        readyTimeout: 0,
        // The policy judges the key once it is proven, and before any credential is sent.
        hostVerifier: (key: Buffer) => this.keys.isFirstKey(key),
      });
    this.#protocol = protocolOf(this.#client);
    this.keys = new KeyExchange(this.#protocol, algorithms, (payload) => this.#toSsh2(payload));
    hasWebAssembly
      .then((has) => {
        if (this.#sock.destroyed) return;
        if (!has) this.keys.leaveOutChaCha();
        this.#protocol.start();
        events.started();
      })
      .catch((error: unknown) => events.failed(asError(error)));
  }

  /** How many messages wait for the end of a rekey. */
  get held(): number {
    return this.#held.length;
  }

  /** How many bytes of the chunk are not yet parsed. */
  get remaining(): number {
    return this.#chunk.length - this.#offset;
  }

  /** The sequence number of the payload that `next` gave last. */
  get lastSequence(): number {
    return (this.#protocol._decipher.inSeqno - 1) >>> 0;
  }

  /** Starts the first key exchange. Call it once the host's version line has come. */
  begin(serverVersion: string): void {
    this.#protocol.parse(PLAIN_VERSION, 0, PLAIN_VERSION.length);
    this.keys.noteVersion(serverVersion);
  }

  /** From now on the host has no cause to send more than 35,000 bytes in a packet. */
  loggedIn(): void {
    this.#loggedIn = true;
  }

  /** Call it only once `next` has given nothing. The chunk is borrowed until then, or until `keepRest`. */
  feed(chunk: Buffer): void {
    this.#chunk = chunk;
    this.#offset = 0;
  }

  keepRest(): void {
    this.feed(copyOf(this.#chunk.subarray(this.#offset)));
  }

  /**
   * The payload of the next whole packet, which may be a view of the chunk. Handle it before asking for another, since it
   * may change the keys.
   */
  next(): Buffer | undefined {
    const chunk = this.#chunk;
    const decipher = this.#protocol._decipher;
    if (decipher._onPayload !== this.#keepPayload) this.#takeOver(decipher);
    const called = this.#loggedIn ? decipher : (this.#tolerant ?? decipher);
    this.#offset = called.decrypt(chunk, this.#offset, chunk.length) ?? chunk.length;
    if (this.remaining === 0) {
      // A packet that lacks only its MAC is still a view of the chunk.
      if (decipher._packet?.buffer === chunk.buffer) decipher._packet = copyOf(decipher._packet);
      this.feed(NO_BYTES);
    }
    const payload = this.#payload;
    this.#payload = undefined;
    return payload;
  }

  send(message: Buffer, receipt?: Receipt, data = NO_BYTES): void {
    if (this.keys.exchanging) {
      this.#held.push([Buffer.concat([message, data]), receipt]);
      return;
    }
    const cipher = this.#protocol._cipher;
    if (this.#maker?.cipher !== cipher) this.#maker = new PacketMaker(cipher);
    const length = message.length + data.length;
    const packet =
      data.length === PACKET_BYTES
        ? this.#maker.recycle(length, this.#events.flushed())
        : this.#maker.make(length);
    packet.set(message, HEADER_BYTES);
    if (data.length > 0) packet.set(data, HEADER_BYTES + message.length);
    if (receipt) receipt.sequence = cipher.outSeqno;
    cipher.encrypt(packet);
  }

  /** Sends DISCONNECT, ahead of any message that is held. */
  sayGoodbye(): void {
    this.#client.end();
  }

  destroy(): void {
    this.#held = [];
    this.feed(NO_BYTES);
    this.#sock.destroy();
  }

  /** ssh2 sets its listener in each new decipher, and again when a rekey begins. */
  #takeOver(decipher: Decipher): void {
    checkParts('_protocol._decipher', decipher, DECIPHER_PARTS);
    this.#toSsh2 = decipher._onPayload;
    decipher._onPayload = this.#keepPayload;
    this.#tolerant = takingLargePackets(decipher);
  }

  /** Left alone, the decipher would handle all that a read holds in one go, which can be thousands of packets. */
  readonly #keepPayload = (payload: Buffer): false => {
    this.#payload = payload;
    return false;
  };
}
