// Our use of ssh2's private parts, with key-exchange.ts and packet-parser.ts. ssh2 is pinned to one version, and
// ssh2-contract.ts lists each part.
import type { Client, ClientChannel } from 'ssh2';
import constants from 'ssh2/lib/protocol/constants.js';
import utils from 'ssh2/lib/protocol/utils.js';
import type { ChannelEvents, RawChannel, Refusal } from '../connection.js';
import { hookKeyExchange } from './key-exchange.js';
import { PacketParser, type ParsingProtocol } from './packet-parser.js';
import { type PacketMaker, PacketRecycler } from './packet-recycler.js';
import { INITIAL_WINDOW_BYTES } from '../flow/window-policy.js';
import { checkContract } from './ssh2-contract.js';

const PACKET_BYTES = 32 * 1024;
/** A host may ask for packets of a single byte. The connection's `congested` is asked only between writes. */
const PACKETS_PER_WRITE = 64;
const CHANNEL_DATA = 94;

export const SSH2_ALGORITHMS = {
  kex: { usual: constants.DEFAULT_KEX, supported: constants.SUPPORTED_KEX },
  cipher: { usual: constants.DEFAULT_CIPHER, supported: constants.SUPPORTED_CIPHER },
  hostKey: { usual: constants.DEFAULT_SERVER_HOST_KEY, supported: constants.SUPPORTED_SERVER_HOST_KEY },
  mac: { usual: constants.DEFAULT_MAC, supported: constants.SUPPORTED_MAC },
};

export type LoginReply =
  | { type: 'success' }
  | { type: 'failure'; methods: string[]; partial: boolean }
  | { type: 'key-ok' }
  | { type: 'password-expired' }
  | { type: 'prompts'; prompts: { prompt: string; echo: boolean }[] };

export interface Messages {
  /** Once at least, before the first reply to a login. Empty if the host named none. */
  signatureAlgorithms(names: string[]): void;
  loginReply(reply: LoginReply): void;
  disconnect(description: string): void;
  windowAdjusted(): void;
  /** Any other message that we leave unanswered. */
  notice(): void;
}

interface Protocol extends ParsingProtocol {
  _handlers: Record<string, (...args: never[]) => void>;
  _packetRW: { write: { allocStart: number; alloc(size: number): Buffer; finalize(packet: Buffer): Buffer } };
  _cipher: PacketMaker & { encrypt(packet: Buffer): void };
  _authsQueue: string[];
  _kex?: { sessionID: Buffer };
  _kexinit?: Buffer;
  ping(): void;
  requestFailure(): void;
  session(id: number, window: number, packetSize: number): void;
  exec(id: number, command: string, wantReply: boolean): void;
  signal(id: number, name: string): void;
  channelData(id: number, data: Buffer): void;
  channelWindowAdjust(id: number, bytes: number): void;
}

type Opened = (error: Error | undefined, channel: ClientChannel) => void;

interface PrivateClient {
  _protocol: Protocol;
  _callbacks: (() => void)[];
  _chanMgr: { add(opened: Opened & { type: string }): number };
}

interface PrivateChannel {
  incoming: { window: number };
  outgoing: { state: string; id: number; window: number; packetSize: number };
  _callbacks: ((refused: boolean) => void)[];
  _waitWindow: boolean;
  _chunkcb?: () => void;
}

/** ssh2 has the host's words only in its message. */
export function refusalOf(error: Error): Refusal {
  const description = error.message.replace('(SSH) Channel open failure: ', '');
  return { code: Number((error as { reason?: unknown }).reason), description };
}

/** The private side of a client on which `connect` has been called. */
export class Ssh2Internals {
  readonly parser: PacketParser;
  readonly #client: PrivateClient;
  readonly #protocol: Protocol;
  readonly #recycler = new PacketRecycler();
  readonly #flushed: () => boolean;

  /** `flushed` tells whether nothing refers to the packets that were written any more. */
  constructor(client: Client, messages: Messages, flushed: () => boolean) {
    this.#flushed = flushed;
    checkContract(client);
    this.#client = client as unknown as PrivateClient;
    this.#protocol = this.#client._protocol;
    this.parser = new PacketParser(this.#protocol);
    hookKeyExchange(this.#protocol);

    const { CHANNEL_WINDOW_ADJUST: adjustWindow } = this.#protocol._handlers;
    // ssh2's own login cannot present a certificate, loses an agent key's partial success, and spends a
    // round trip on asking whether it may sign.
    Object.assign(this.#protocol._handlers, {
      EXT_INFO: (_: unknown, extensions: { name: string; algs?: string[] }[]) =>
        messages.signatureAlgorithms(extensions.find(({ name }) => name === 'server-sig-algs')?.algs ?? []),
      SERVICE_ACCEPT: () => messages.signatureAlgorithms([]),
      USERAUTH_SUCCESS: () => messages.loginReply({ type: 'success' }),
      USERAUTH_FAILURE: (_: unknown, methods: string[], partial: boolean) =>
        messages.loginReply({ type: 'failure', methods, partial }),
      USERAUTH_PK_OK: () => messages.loginReply({ type: 'key-ok' }),
      USERAUTH_PASSWD_CHANGEREQ: () => messages.loginReply({ type: 'password-expired' }),
      USERAUTH_INFO_REQUEST: (_: unknown, _name: string, _text: string, prompts?: []) =>
        messages.loginReply({ type: 'prompts', prompts: prompts ?? [] }),
      DISCONNECT: (_: unknown, _reason: number, description: string) => messages.disconnect(description),
      CHANNEL_WINDOW_ADJUST: (...args: never[]) => {
        messages.windowAdjusted();
        adjustWindow?.(...args);
      },
      DEBUG: () => messages.notice(),
      // ssh2 would have sshd sign with each of its host keys, for a result that nobody reads.
      GLOBAL_REQUEST: (_: unknown, _name: string, wantReply: boolean) => {
        if (wantReply) this.#protocol.requestFailure();
        else messages.notice();
      },
    });
  }

  get sessionId(): Buffer {
    const id = this.#protocol._kex?.sessionID;
    if (!id) throw new Error('there is no session before the handshake');
    return id;
  }

  /** During a key exchange ssh2 queues whatever is sent, without limit. */
  get exchangingKeys(): boolean {
    return this.#protocol._kexinit !== undefined;
  }

  send(message: Buffer): void {
    const writer = this.#protocol._packetRW.write;
    const packet = writer.alloc(message.length);
    packet.set(message, writer.allocStart);
    utils.sendPacket(this.#protocol, writer.finalize(packet));
  }

  /** Message 60 means something else under each method, so ssh2's parser must know the current one. */
  sendLogin(method: string, message: Buffer): void {
    this.#protocol._authsQueue = [method];
    this.send(message);
  }

  ping(replied: () => void): void {
    this.#client._callbacks.push(replied);
    this.#protocol.ping();
  }

  readonly #sendData = (id: number, data: Buffer): void => {
    if (data.length < PACKET_BYTES || this.exchangingKeys) {
      this.#protocol.channelData(id, data);
      return;
    }
    const cipher = this.#protocol._cipher;
    if (this.#flushed()) this.#recycler.reclaim();
    const packet = this.#recycler.take(cipher, 9 + data.length);
    let at = packet.writeUInt8(CHANNEL_DATA, this.#protocol._packetRW.write.allocStart);
    at = packet.writeUInt32BE(id, at);
    packet.set(data, packet.writeUInt32BE(data.length, at));
    cipher.encrypt(packet);
  };

  /** ssh2's `exec` runs its command whenever the channel opens, even if the caller gave up long before. */
  openSession(opened: Opened): void {
    const id = this.#client._chanMgr.add(Object.assign(opened, { type: 'session' }));
    this.#protocol.session(id, INITIAL_WINDOW_BYTES, PACKET_BYTES);
  }

  /**
   * Takes a channel's traffic from ssh2's streams, which would buffer it once more and report its end a tick
   * late, by when a cut can no longer be told from an EOF.
   */
  adopt(channel: ClientChannel, onTraffic: () => void): RawChannel {
    const protocol = this.#protocol;
    const sendData = this.#sendData;
    const inside = channel as unknown as PrivateChannel;
    const { incoming, outgoing } = inside;
    const packetBytes = Math.min(outgoing.packetSize, PACKET_BYTES);
    if (packetBytes === 0) throw new Error('the host opened a channel whose packets may hold 0 bytes');

    // ssh2 refills a window only when it has run low.
    incoming.window = Infinity;

    // A packet after our CLOSE is fatal to the connection, and ssh2 sends that CLOSE before it tells us.
    const open = (): boolean => !outgoing.state.startsWith('clos');

    return {
      listen(events: ChannelEvents): void {
        channel.push = (chunk: Buffer | null): boolean => {
          onTraffic();
          if (chunk) {
            events.data(chunk);
          } else {
            channel.readable = false;
            events.eof();
          }
          return true;
        };
        channel.stderr.push = (chunk: Buffer | null): boolean => {
          if (chunk) events.extendedData(chunk);
          return true;
        };
        channel.on('close', () => events.close());
        inside._chunkcb = () => events.room();
      },
      write(chunk: Buffer): number {
        const allowed = open() ? Math.min(chunk.length, outgoing.window) : 0;
        const taken = Math.min(allowed, PACKETS_PER_WRITE * packetBytes);
        for (let at = 0; at < taken; at += packetBytes) {
          sendData(outgoing.id, chunk.subarray(at, Math.min(taken, at + packetBytes)));
        }
        outgoing.window -= taken;
        if (taken < allowed) queueMicrotask(() => inside._chunkcb?.());
        else if (taken < chunk.length) inside._waitWindow = true;
        return taken;
      },
      grant: (bytes) => open() && protocol.channelWindowAdjust(outgoing.id, bytes),
      onExit: (exited) =>
        channel.on('exit', (code: number | null, signal?: string) => exited(code, signal ?? null)),
      exec(command: string, answered: (refused: boolean) => void): void {
        inside._callbacks.push((refused) => open() && answered(refused));
        protocol.exec(outgoing.id, command, true);
      },
      terminate: () => open() && protocol.signal(outgoing.id, 'TERM'),
      eof: () => channel.eof(),
      close: () => channel.close(),
    };
  }
}
