// The channels of one connection (RFC 4254, section 5), on top of ssh2's packets. ssh2's own channels always open
// with 2 MiB of window, cost two streams each, and report their end a tick late, by when a cut looks like an EOF.
import type { Endpoint } from '../../core/address.js';
import type { ChannelEvents, ChannelRequest, ConnectionEvents, RawChannel, Refusal } from '../connection.js';
import { maxCommandBytes } from '../quirks.js';
import { TrafficInFlight } from './kex/traffic-in-flight.js';

export const PACKET_BYTES = 32 * 1024;
/** A host may ask for packets of a single byte. The connection's `congested` is asked only between writes. */
const PACKETS_PER_WRITE = 64;
/** A host that opens a channel this soon is next door. To any other, a close and the next open go best together. */
const LOCAL_MS = 1;
const MAX_ID = 2 ** 32 - 1;
const STDERR = 1;
const REFUSED = { connectFailed: 2, unknownType: 3 };

type Opening = [id: number, windowBytes: number, packetBytes: number];

/** The methods of ssh2's protocol that send a channel's messages. */
export interface ChannelProtocol {
  session(...opening: Opening): void;
  directTcpip(
    ...opening: [...Opening, { srcIP: string; srcPort: number; dstIP: string; dstPort: number }]
  ): void;
  openssh_directStreamLocal(...opening: [...Opening, { socketPath: string }]): void;
  channelOpenConfirm(hostId: number, ...opening: Opening): void;
  channelOpenFail(hostId: number, code: number, description: string): void;
  channelWindowAdjust(hostId: number, bytes: number): void;
  channelFailure(hostId: number): void;
  channelEOF(hostId: number): void;
  channelClose(hostId: number): void;
  exec(hostId: number, command: string, wantReply: boolean): void;
  signal(hostId: number, name: string): void;
}

export interface MultiplexerContext {
  protocol: ChannelProtocol;
  sendData(hostId: number, data: Buffer): void;
  /** The port at which the host listens for a request of port 0. OpenSSH 5 names that by 0 ever after. */
  grantedPort(host: string): number | undefined;
  incoming: ConnectionEvents['incoming'];
  hostVersion(): string;
  /** The host has sent something that gets no answer. Some packet of ours follows all the same. */
  received(): void;
  windowAdjusted(): void;
  /** The last packet is a close that the host will answer within a moment. */
  sentQuickClose(): void;
  /** Whether what we send now waits for the end of a rekey. */
  exchangingKeys(): boolean;
  /** The host has sent data that our window allowed, or granted window for data that we sent. */
  dataMoved(bytes: number): void;
}

/** The host's side of a channel, as ssh2 parses it. */
interface HostSide {
  sender: number;
  window: number;
  packetSize: number;
}

interface Offer extends HostSide {
  type: string;
  data: { destIP: string; destPort: number; srcIP: string; srcPort: number; socketPath: string };
}

type Answered = (result: RawChannel | Refusal) => void;

interface PendingOpen {
  confirmed(side: HostSide): void;
  refused(refusal: Refusal): void;
}

class Ssh2Channel implements RawChannel {
  /** Whether our close would be a lone packet that the host answers within a moment. */
  closesQuickly = false;
  events: ChannelEvents | undefined;
  readonly inbound = new TrafficInFlight();
  readonly outbound = new TrafficInFlight();
  readonly #context: MultiplexerContext;
  readonly #hostId: number;
  readonly #packetBytes: number;
  #hostWindowBytes: number;
  #awaitsRoom = false;
  /** A packet after our CLOSE is fatal to the connection. */
  #sent: 'data' | 'eof' | 'close' = 'data';
  #gotEof = false;
  #onExit: ((code: number | null, signal: string | null) => void) | undefined;
  #onExecAnswer: ((refused: boolean) => void) | undefined;

  constructor(context: MultiplexerContext, { sender, window, packetSize }: HostSide) {
    if (packetSize === 0) throw new Error('the host opened a channel whose packets may hold 0 bytes');
    this.#context = context;
    this.#hostId = sender;
    this.#hostWindowBytes = window;
    this.#packetBytes = Math.min(packetSize, PACKET_BYTES);
  }

  listen(events: ChannelEvents): void {
    this.events = events;
  }

  write(chunk: Buffer): number {
    const allowed = this.#sent === 'close' ? 0 : Math.min(chunk.length, this.#hostWindowBytes);
    const taken = Math.min(allowed, PACKETS_PER_WRITE * this.#packetBytes);
    for (let at = 0; at < taken; at += this.#packetBytes) {
      this.#context.sendData(this.#hostId, chunk.subarray(at, Math.min(taken, at + this.#packetBytes)));
    }
    this.#hostWindowBytes -= taken;
    this.outbound.add(taken, this.#context.exchangingKeys());
    if (taken < allowed) queueMicrotask(() => this.events?.room());
    else if (taken < chunk.length) this.#awaitsRoom = true;
    return taken;
  }

  grant(bytes: number): void {
    if (this.#protocol) this.inbound.add(bytes, this.#context.exchangingKeys());
    this.#protocol?.channelWindowAdjust(this.#hostId, bytes);
  }

  get maxCommandBytes(): number {
    return maxCommandBytes(this.#context.hostVersion());
  }

  exec(command: string, answered: (refused: boolean) => void): void {
    this.#onExecAnswer = answered;
    this.#protocol?.exec(this.#hostId, command, true);
  }

  onExit(exited: (code: number | null, signal: string | null) => void): void {
    this.#onExit = exited;
  }

  signal(name: string): void {
    this.#protocol?.signal(this.#hostId, name);
  }

  eof(): void {
    if (this.#sent !== 'data') return;
    this.#protocol?.channelEOF(this.#hostId);
    this.#sent = 'eof';
    this.closesQuickly = false;
  }

  close(): void {
    if (this.#sent === 'close') return;
    this.#context.protocol.channelClose(this.#hostId);
    this.stopSending();
    if (this.closesQuickly) this.#context.sentQuickClose();
  }

  stopSending(): void {
    this.#sent = 'close';
  }

  hostSent(data: Buffer, extendedType?: number): void {
    this.#context.dataMoved(this.inbound.settle(data.length));
    if (extendedType === undefined) this.events?.data(data);
    else if (extendedType === STDERR) this.events?.extendedData(data);
    // Any other kind is dropped, but it has used up window too.
    else this.grant(data.length);
  }

  hostGranted(bytes: number): void {
    this.#context.dataMoved(this.outbound.settle(bytes));
    this.#hostWindowBytes += bytes;
    this.events?.granted(bytes);
    if (!this.#awaitsRoom) return;
    this.#awaitsRoom = false;
    this.events?.room();
  }

  hostAnswered(refused: boolean): void {
    const answered = this.#onExecAnswer;
    this.#onExecAnswer = undefined;
    if (this.#sent !== 'close') answered?.(refused);
  }

  /**
   * sshd sends its ClientAlive check on any channel, and hangs up if nothing comes back. It even picks one that we have
   * closed, while its command runs on. No answer is allowed there, but any other packet serves.
   */
  hostAsked(name: string, wantReply: boolean, data: unknown): void {
    if (wantReply && this.#sent === 'close') this.#context.received();
    else if (wantReply) this.#protocol?.channelFailure(this.#hostId);
    if (name !== 'exit-status' && name !== 'exit-signal') return;
    const exited = this.#onExit;
    this.#onExit = undefined;
    if (name === 'exit-status') exited?.(data as number, null);
    else exited?.(null, `SIG${(data as { signal: string }).signal}`);
  }

  hostEnded(): void {
    if (this.#gotEof) return;
    this.#gotEof = true;
    this.#context.received();
    this.events?.eof();
  }

  hostClosed(): void {
    this.closesQuickly = false;
    if (this.#gotEof) this.#context.received();
    else this.hostEnded();
    this.close();
    this.events?.close();
  }

  get #protocol(): ChannelProtocol | undefined {
    return this.#sent === 'close' ? undefined : this.#context.protocol;
  }
}

/** Opens channels, and passes each message of the host to its own. One for an unknown channel is dropped. */
export class Multiplexer {
  readonly #context: MultiplexerContext;
  readonly #opening = new Map<number, PendingOpen>();
  readonly #channels = new Map<number, Ssh2Channel>();
  #lastId = -1;
  #mostOpened = 0;

  constructor(context: MultiplexerContext) {
    this.#context = context;
  }

  /** The most channels that there have been at once. Those that the host opens cannot raise it. */
  get mostOpened(): number {
    return this.#mostOpened;
  }

  /** They take the place of ssh2's handlers, whose first argument is its protocol. */
  handlers(): Record<string, (...args: never[]) => void> {
    const channels = this.#channels;
    return {
      CHANNEL_OPEN: (_: unknown, offer: Offer) => this.#offer(offer),
      CHANNEL_OPEN_CONFIRMATION: (_: unknown, side: HostSide & { recipient: number }) =>
        this.#takeOpening(side.recipient)?.confirmed(side),
      CHANNEL_OPEN_FAILURE: (_: unknown, id: number, code: number, description: string) =>
        this.#takeOpening(id)?.refused({ code, description }),
      CHANNEL_DATA: (_: unknown, id: number, data: Buffer) => {
        this.#context.received();
        channels.get(id)?.hostSent(data);
      },
      CHANNEL_EXTENDED_DATA: (_: unknown, id: number, data: Buffer, type: number) =>
        channels.get(id)?.hostSent(data, type),
      CHANNEL_WINDOW_ADJUST: (_: unknown, id: number, bytes: number) => {
        this.#context.windowAdjusted();
        channels.get(id)?.hostGranted(bytes);
      },
      CHANNEL_SUCCESS: (_: unknown, id: number) => channels.get(id)?.hostAnswered(false),
      CHANNEL_FAILURE: (_: unknown, id: number) => channels.get(id)?.hostAnswered(true),
      CHANNEL_REQUEST: (_: unknown, id: number, name: string, wantReply: boolean, data: unknown) =>
        channels.get(id)?.hostAsked(name, wantReply, data),
      CHANNEL_EOF: (_: unknown, id: number) => channels.get(id)?.hostEnded(),
      CHANNEL_CLOSE: (_: unknown, id: number) => {
        // Some hosts refuse an open this way.
        this.#takeOpening(id)?.refused({ code: REFUSED.connectFailed, description: '' });
        channels.get(id)?.hostClosed();
        channels.delete(id);
      },
    };
  }

  open(request: ChannelRequest, windowBytes: number, answered: Answered): void {
    const { protocol } = this.#context;
    const id = this.#freeId();
    const sentAt = performance.now();
    this.#opening.set(id, {
      confirmed: (side) => {
        const channel = this.#add(id, side, windowBytes, false);
        // A session's close is answered only when its command has ended.
        channel.closesQuickly = request !== 'session' && performance.now() - sentAt < LOCAL_MS;
        answered(channel);
      },
      refused: answered,
    });
    if (this.#opening.size + this.#channels.size > this.#mostOpened) this.#mostOpened++;
    if (request === 'session') protocol.session(id, windowBytes, PACKET_BYTES);
    else if ('path' in request) {
      protocol.openssh_directStreamLocal(id, windowBytes, PACKET_BYTES, { socketPath: request.path });
    } else {
      const ends = { srcIP: '127.0.0.1', srcPort: 0, dstIP: request.host, dstPort: request.port };
      protocol.directTcpip(id, windowBytes, PACKET_BYTES, ends);
    }
  }

  keysExchanged(): void {
    for (const { inbound, outbound } of this.#channels.values()) {
      inbound.release();
      outbound.release();
    }
  }

  /** The connection is over, and ssh2 throws if it is asked to send. */
  stop(): void {
    for (const channel of this.#channels.values()) channel.stopSending();
    this.#channels.clear();
    this.#opening.clear();
  }

  #freeId(): number {
    do this.#lastId = this.#lastId === MAX_ID ? 0 : this.#lastId + 1;
    while (this.#channels.has(this.#lastId) || this.#opening.has(this.#lastId));
    return this.#lastId;
  }

  #takeOpening(id: number): PendingOpen | undefined {
    const pending = this.#opening.get(id);
    this.#opening.delete(id);
    return pending;
  }

  #add(id: number, side: HostSide, windowBytes: number, held: boolean): Ssh2Channel {
    const channel = new Ssh2Channel(this.#context, side);
    channel.inbound.add(windowBytes, held);
    this.#channels.set(id, channel);
    return channel;
  }

  #offer(offer: Offer): void {
    const context = this.#context;
    const ends = this.#endsOf(offer);
    let refuse = (): void =>
      context.protocol.channelOpenFail(offer.sender, ends ? REFUSED.connectFailed : REFUSED.unknownType, '');
    if (ends) {
      context.incoming(...ends, (windowBytes) => {
        const id = this.#freeId();
        const channel = this.#add(id, offer, windowBytes, context.exchangingKeys());
        refuse = () => undefined;
        context.protocol.channelOpenConfirm(offer.sender, id, windowBytes, PACKET_BYTES);
        return channel;
      });
    }
    refuse();
  }

  #endsOf({ type, data }: Offer): [at: Endpoint, from: Endpoint] | undefined {
    if (type === 'forwarded-streamlocal@openssh.com')
      return [{ path: data.socketPath }, { path: data.socketPath }];
    if (type !== 'forwarded-tcpip') return undefined;
    const port = data.destPort || (this.#context.grantedPort(data.destIP) ?? 0);
    return [
      { host: data.destIP, port },
      { host: data.srcIP, port: data.srcPort },
    ];
  }
}
