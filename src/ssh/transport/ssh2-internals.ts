// Our use of ssh2's private parts, with kex/key-exchange.ts, message-router.ts, multiplexer.ts and packet-parser.ts.
// ssh2 is pinned to one version, and ssh2-contract.ts lists each part.
// Each is reached from a client. A bundler that is told to leave out `ssh2` would still take in `ssh2/lib/…`.
import { Duplex } from 'node:stream';
import ssh2, { type Client, type ConnectConfig } from 'ssh2';
import { ignore } from '../../core/callback.js';
import type { Algorithms } from './algorithms.js';
import { type ExchangingProtocol, KeyExchange } from './kex/key-exchange.js';
import { OUR_MARKERS } from './kex/negotiation.js';
import type { RekeySchedule } from './kex/rekey-schedule.js';
import { MessageRouter, type RoutingProtocol } from './message-router.js';
import { type ChannelProtocol, Multiplexer, type MultiplexerContext, PACKET_BYTES } from './multiplexer.js';
import { PacketParser, type ParsingProtocol } from './packet-parser.js';
import { type PacketMaker, PacketRecycler } from './packet-recycler.js';
import { drawPaddingInBulk } from './padding.js';
import { checkContract, checkOffer } from './ssh2-contract.js';

const CHANNEL_DATA = 94;

interface OfferList {
  array: string[];
}
interface OfferLists {
  kex: OfferList;
  serverHostKey: OfferList;
  cs: { cipher: OfferList; mac: OfferList };
}

/** What ssh2 would offer a host. It starts nothing while it waits for this socket, which never connects. */
function offerOf(algorithms?: ConnectConfig['algorithms']): Algorithms {
  const sock = Object.assign(new Duplex({ read: ignore }), { connecting: true });
  const client = new ssh2.Client().connect({ sock, username: '', readyTimeout: 0, algorithms });
  checkOffer(client);
  const { lists } = (client as unknown as { _protocol: { _offer: { lists: OfferLists } } })._protocol._offer;
  return {
    kex: lists.kex.array.filter((name) => !OUR_MARKERS.includes(name)),
    hostKey: lists.serverHostKey.array,
    cipher: lists.cs.cipher.array,
    mac: lists.cs.mac.array,
  };
}

/** ssh2 takes patterns here, which its types leave out. */
const ALL = { append: [/./] } as never;
const usual = offerOf();
const supported = offerOf({ kex: ALL, serverHostKey: ALL, cipher: ALL, hmac: ALL });

export const SSH2_ALGORITHMS = {
  kex: { usual: usual.kex, supported: supported.kex },
  cipher: { usual: usual.cipher, supported: supported.cipher },
  hostKey: { usual: usual.hostKey, supported: supported.hostKey },
  mac: { usual: usual.mac, supported: supported.mac },
};

export type LoginReply =
  | { type: 'success' }
  | { type: 'failure'; methods: string[]; partial: boolean }
  | { type: 'key-ok' }
  | { type: 'password-expired'; notice: string }
  | { type: 'prompts'; name: string; instructions: string; prompts: { prompt: string; echo: boolean }[] };

export interface Messages extends Pick<
  MultiplexerContext,
  'incoming' | 'received' | 'windowAdjusted' | 'sentQuickClose' | 'hostVersion'
> {
  /** Once at least, before the first reply to a login. Empty if the host named none. */
  signatureAlgorithms(names: string[]): void;
  loginReply(reply: LoginReply): void;
  banner(text: string): void;
  disconnect(description: string): void;
  /** Any other message that we leave unanswered. */
  notice(): void;
}

interface OwnProtocol {
  _handlers: Record<string, (...args: never[]) => void>;
  _packetRW: { write: { allocStart: number; alloc(size: number): Buffer; finalize(packet: Buffer): Buffer } };
  _cipher: PacketMaker & { encrypt(packet: Buffer): void };
  _authsQueue: string[];
  _kex?: { sessionID: Buffer };
  ping(): void;
  requestFailure(): void;
  channelData(id: number, data: Buffer): void;
}

type Protocol = OwnProtocol & ParsingProtocol & RoutingProtocol & ExchangingProtocol & ChannelProtocol;

export interface InternalsContext {
  algorithms: Algorithms;
  rekeys: RekeySchedule;
  /** Whether nothing refers to the packets that were written any more. */
  flushed: () => boolean;
  /** What was just written may be a request, whose sender waits for the answer. */
  hurry: () => void;
}

interface PrivateClient {
  _protocol: Protocol;
  _callbacks: (() => void)[];
  _forwarding: Record<string, number | undefined>;
}

/** The private side of a client on which `connect` has been called. */
export class Ssh2Internals {
  readonly parser: PacketParser;
  readonly router: MessageRouter;
  readonly keyExchange: KeyExchange;
  readonly channels: Multiplexer;
  readonly #client: PrivateClient;
  readonly #protocol: Protocol;
  readonly #recycler = new PacketRecycler();
  readonly #flushed: () => boolean;
  readonly #hurry: () => void;

  constructor(client: Client, messages: Messages, { algorithms, rekeys, flushed, hurry }: InternalsContext) {
    this.#hurry = hurry;
    this.#flushed = flushed;
    checkContract(client);
    this.#client = client as unknown as PrivateClient;
    this.#protocol = this.#client._protocol;
    // The key exchange signs the host's own line. ssh2 is shown a simpler one, and would corrupt any but ASCII.
    Object.defineProperty(this.#protocol, '_remoteIdentRaw', {
      get: () => Buffer.from(messages.hostVersion(), 'latin1'),
      set: ignore,
    });
    this.parser = new PacketParser(this.#protocol);
    this.keyExchange = new KeyExchange(this.#protocol, algorithms);
    this.router = new MessageRouter({
      protocol: this.#protocol,
      keyExchange: this.keyExchange,
      rekeys,
      send: (message) => this.send(message),
      mostChannels: () => this.channels.mostOpened,
    });

    this.channels = new Multiplexer({
      ...messages,
      protocol: this.#protocol,
      sendData: this.#sendData,
      exchangingKeys: () => this.exchangingKeys,
      dataMoved: (bytes) => rekeys.dataMoved(bytes),
      grantedPort: (host) => this.#client._forwarding[`${host}:0`],
    });
    // ssh2's own login cannot present a certificate, loses an agent key's partial success, and spends a
    // round trip on asking whether it may sign.
    Object.assign(this.#protocol._handlers, this.channels.handlers(), {
      EXT_INFO: (_: unknown, extensions: { name: string; algs?: string[] }[]) =>
        messages.signatureAlgorithms(extensions.find(({ name }) => name === 'server-sig-algs')?.algs ?? []),
      SERVICE_ACCEPT: () => messages.signatureAlgorithms([]),
      USERAUTH_SUCCESS: () => messages.loginReply({ type: 'success' }),
      USERAUTH_FAILURE: (_: unknown, methods: string[], partial: boolean) =>
        messages.loginReply({ type: 'failure', methods, partial }),
      USERAUTH_PK_OK: () => messages.loginReply({ type: 'key-ok' }),
      USERAUTH_PASSWD_CHANGEREQ: (_: unknown, notice: string) =>
        messages.loginReply({ type: 'password-expired', notice }),
      USERAUTH_INFO_REQUEST: (_: unknown, name: string, instructions: string, prompts?: []) =>
        messages.loginReply({ type: 'prompts', name, instructions, prompts: prompts ?? [] }),
      USERAUTH_BANNER: (_: unknown, text: string) => messages.banner(text),
      DISCONNECT: (_: unknown, _reason: number, description: string) => messages.disconnect(description),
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

  /** Whether anything that we have sent waits for the end of a rekey. */
  get holdsMessages(): boolean {
    return this.#protocol._queue !== undefined;
  }

  /** Call it after each key exchange, which makes a new cipher. */
  keysExchanged(): void {
    this.keyExchange.finished();
    this.channels.keysExchanged();
    drawPaddingInBulk(this.#protocol._cipher);
  }

  rekey(): void {
    this.#protocol.rekey();
  }

  send(message: Buffer): void {
    const writer = this.#protocol._packetRW.write;
    const packet = writer.alloc(message.length);
    packet.set(message, writer.allocStart);
    const finished = writer.finalize(packet);
    // ssh2 sends what is in its queue when the exchange ends.
    if (this.exchangingKeys) (this.#protocol._queue ??= []).push(finished);
    else this.#protocol._cipher.encrypt(finished);
  }

  /** Message 60 means something else under each method, so ssh2's parser must know those that await a reply. */
  sendLogin(methods: string[], message: Buffer): void {
    this.#protocol._authsQueue = methods;
    this.send(message);
  }

  ping(replied: () => void): void {
    this.#client._callbacks.push(replied);
    this.#protocol.ping();
  }

  readonly #sendData = (id: number, data: Buffer): void => {
    if (data.length < PACKET_BYTES || this.exchangingKeys) {
      this.#protocol.channelData(id, data);
      this.#hurry();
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
}
