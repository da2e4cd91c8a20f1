// The connection protocol (RFC 4254): the channels and the global requests of one connection.
import type { Endpoint } from '../core/address.js';
import { encodeMessage, type Field, type Reader } from '../core/encoding.js';
import type { ChannelEvents, ChannelRequest, ConnectionEvents, RawChannel, Refusal } from './connection.js';
import { TrafficInFlight } from './flow/traffic-in-flight.js';
import {
  forwardMessage,
  type HostSide,
  MSG,
  openMessage,
  PACKET_BYTES,
  readForwardedEnds,
  readHostSide,
  readOptionalText,
  readSignal,
  type Receipt,
  REFUSED,
} from './messages.js';
import { isOpenSsh, maxCommandBytes } from './quirks.js';

/** A host may ask for packets of a single byte. The connection's `congested` is asked only between writes. */
const PACKETS_PER_WRITE = 64;
/** Past this many channels that the host has opened and not yet closed, we refuse its opens. */
export const MAX_INCOMING = 4096;
/** A host that leaves the close of this many more channels unconfirmed than were ever open at once is given up. */
export const MAX_UNCONFIRMED = 4096;
/** Past this many unanswered requests, a ping is not sent. It could only be answered after all of them. */
export const MAX_UNANSWERED = 16_384;
const MAX_ID = 2 ** 32 - 1;
const STDERR = 1;
/** sshd's DEBUG message before it refuses an address that PermitListen lacks. */
const FORBIDDEN_TO_LISTEN = 'port forwarding refused';
const PING = encodeMessage(MSG.GLOBAL_REQUEST, 'keepalive@openssh.com', true);

export interface MuxContext {
  send(message: Buffer, receipt?: Receipt): void;
  /** Sends one message in two parts, so that the data is copied only once. */
  sendData(head: Buffer, data: Buffer): void;
  /** The host can work on the last message while we prepare the next. */
  flushEarly(): void;
  /** Whether what we send now waits for the end of a rekey. */
  exchangingKeys(): boolean;
  serverVersion(): string;
  incoming: ConnectionEvents['incoming'];
  /** The host may hold back its next message until this one is acknowledged, so some packet of ours must follow. */
  acknowledge(): void;
  windowAdjusted(): void;
  /** The host has sent data that our window allowed, or granted window for data that we sent. */
  dataMoved(bytes: number): void;
}

interface PendingOpen extends Receipt {
  windowBytes: number;
  answered(result: RawChannel | Refusal): void;
}

interface PendingRequest extends Receipt {
  /** Whether nothing is likely to follow the reply. */
  idle: boolean;
  /** With the fields of a success, or with nothing for a failure. */
  answered(fields: Reader | undefined): void;
}

class MuxChannel implements RawChannel {
  readonly inbound = new TrafficInFlight();
  readonly outbound = new TrafficInFlight();
  readonly openedBy: 'us' | 'host';
  readonly #context: MuxContext;
  readonly #closing: Set<MuxChannel> | undefined;
  readonly #hostId: number;
  readonly #packetBytes: number;
  #events: ChannelEvents | undefined;
  #hostWindowBytes: number;
  #awaitsRoom = false;
  /** A packet after our CLOSE is fatal to the connection. */
  #sent: 'data' | 'eof' | 'close' = 'data';
  #gotEof = false;
  #onExit: ((code: number | null, signal: string | null) => void) | undefined;
  #onExecAnswer: ((refused: boolean) => void) | undefined;

  /** A channel that we opened is in `closing` from our close to the host's. */
  constructor(context: MuxContext, { id, windowBytes, packetBytes }: HostSide, closing?: Set<MuxChannel>) {
    if (packetBytes === 0) throw new Error('the host opened a channel whose packets may hold 0 bytes');
    this.openedBy = closing ? 'us' : 'host';
    this.#context = context;
    this.#closing = closing;
    this.#hostId = id;
    this.#hostWindowBytes = windowBytes;
    this.#packetBytes = Math.min(packetBytes, PACKET_BYTES);
  }

  listen(events: ChannelEvents): void {
    this.#events = events;
  }

  write(chunk: Buffer): number {
    const allowed = this.#sent === 'close' ? 0 : Math.min(chunk.length, this.#hostWindowBytes);
    const taken = Math.min(allowed, PACKETS_PER_WRITE * this.#packetBytes);
    for (let at = 0; at < taken; at += this.#packetBytes) {
      const data = chunk.subarray(at, Math.min(taken, at + this.#packetBytes));
      this.#context.sendData(encodeMessage(MSG.CHANNEL_DATA, this.#hostId, data.length), data);
    }
    this.#hostWindowBytes -= taken;
    this.outbound.add(taken, this.#context.exchangingKeys());
    if (taken < allowed) queueMicrotask(() => this.#events?.hostHasRoom());
    else if (taken < chunk.length) this.#awaitsRoom = true;
    return taken;
  }

  grant(bytes: number): void {
    if (this.#sent !== 'close') this.inbound.add(bytes, this.#context.exchangingKeys());
    this.#send(MSG.CHANNEL_WINDOW_ADJUST, bytes);
  }

  get maxCommandBytes(): number {
    return maxCommandBytes(this.#context.serverVersion());
  }

  exec(command: string, answered: (refused: boolean) => void): void {
    this.#onExecAnswer = answered;
    this.#send(MSG.CHANNEL_REQUEST, 'exec', true, command);
  }

  onExit(exited: (code: number | null, signal: string | null) => void): void {
    this.#onExit = exited;
  }

  signal(name: string): void {
    this.#send(MSG.CHANNEL_REQUEST, 'signal', false, name);
  }

  eof(): void {
    if (this.#sent !== 'data') return;
    this.#send(MSG.CHANNEL_EOF);
    this.#sent = 'eof';
  }

  close(): void {
    if (this.#sent === 'close') return;
    this.#send(MSG.CHANNEL_CLOSE);
    this.#sent = 'close';
    this.#closing?.add(this);
    if (!this.#gotEof) this.#context.flushEarly();
  }

  /** Takes a message of the host, after its field that names this channel. */
  handle(type: number, fields: Reader): void {
    switch (type) {
      case MSG.CHANNEL_DATA:
        this.#events?.hostSent(this.#readData(fields));
        break;
      case MSG.CHANNEL_EXTENDED_DATA:
        // Any other kind is dropped, but it has used up window too.
        if (fields.uint32() === STDERR) this.#events?.hostSentStderr(this.#readData(fields));
        else this.grant(this.#readData(fields).length);
        break;
      case MSG.CHANNEL_WINDOW_ADJUST:
        this.#hostGranted(fields.uint32());
        break;
      case MSG.CHANNEL_REQUEST:
        this.#hostAsked(fields);
        break;
      case MSG.CHANNEL_SUCCESS:
      case MSG.CHANNEL_FAILURE:
        this.#hostAnswered(type === MSG.CHANNEL_FAILURE);
        break;
      case MSG.CHANNEL_EOF:
        this.#hostEnded();
        break;
      case MSG.CHANNEL_CLOSE:
        this.#hostEnded();
        this.close();
        this.#closing?.delete(this);
        this.#events?.hostClosed();
    }
  }

  #send(type: number, ...fields: Field[]): void {
    if (this.#sent !== 'close') this.#context.send(encodeMessage(type, this.#hostId, ...fields));
  }

  #readData(fields: Reader): Buffer {
    const data = fields.bytes();
    this.#context.dataMoved(this.inbound.settle(data.length));
    return data;
  }

  #hostGranted(bytes: number): void {
    this.#context.dataMoved(this.outbound.settle(bytes));
    this.#hostWindowBytes += bytes;
    this.#events?.hostGranted(bytes);
    if (!this.#awaitsRoom) return;
    this.#awaitsRoom = false;
    this.#events?.hostHasRoom();
  }

  /**
   * sshd sends its ClientAlive check on any channel, and hangs up if nothing comes back. It even picks one that we have
   * closed, while its command runs on. No answer is allowed there, but the packet that acknowledges it serves.
   */
  #hostAsked(fields: Reader): void {
    const name = fields.text();
    if (fields.boolean()) this.#send(MSG.CHANNEL_FAILURE);
    if (name !== 'exit-status' && name !== 'exit-signal') return;
    const exited = this.#onExit;
    this.#onExit = undefined;
    if (name === 'exit-status') exited?.(fields.uint32(), null);
    else exited?.(null, readSignal(fields));
  }

  #hostAnswered(refused: boolean): void {
    const answered = this.#onExecAnswer;
    this.#onExecAnswer = undefined;
    if (this.#sent !== 'close') answered?.(refused);
  }

  #hostEnded(): void {
    if (this.#gotEof) return;
    this.#gotEof = true;
    this.#events?.hostEnded();
  }
}

/** Sends opens and requests, and passes each message of the host to whoever it is for. One for nobody is dropped. */
export class Mux {
  readonly #context: MuxContext;
  /** In the order in which they were sent, which is the order of their replies. */
  readonly #requests: PendingRequest[] = [];
  readonly #opening = new Map<number, PendingOpen>();
  /** Each stays until the host has closed it. */
  readonly #channels = new Map<number, MuxChannel>();
  /** Those of `#channels` that we have both opened and closed. */
  readonly #closing = new Set<MuxChannel>();
  /** The port that the host chose when it was asked for port 0, by address. OpenSSH 5 names it by 0 ever after. */
  readonly #chosenPorts = new Map<string, number>();
  /** The host has said this of the request that it answers next. */
  #saidForbidden = false;
  #incoming = 0;
  #lastId = -1;
  #mostOpen = 0;

  constructor(context: MuxContext) {
    this.#context = context;
  }

  /** The most channels that we have had open at once. The host cannot raise it. */
  get mostOpen(): number {
    return this.#mostOpen;
  }

  ping(replied: () => void, idle: boolean): void {
    if (this.#requests.length < MAX_UNANSWERED) this.#request(PING, replied, idle);
  }

  /**
   * A bare port is on 127.0.0.1, or on `localhost` for a host that permits only that name, which is the one that ssh asks
   * for. sshd is asked again only if it has said that its rules forbid the first: for a port in use it would bind ::1 alone.
   */
  listen(at: Endpoint | number, answered: (bound: Endpoint | undefined) => void): void {
    if (typeof at !== 'number') {
      this.#listen(at, answered);
      return;
    }
    this.#listen({ host: '127.0.0.1', port: at }, (bound) => {
      const mayBeForbidden = this.#saidForbidden || !isOpenSsh(this.#context.serverVersion());
      if (bound || !mayBeForbidden) answered(bound);
      else this.#listen({ host: 'localhost', port: at }, answered);
    });
  }

  noteDebug(payload: Buffer): void {
    this.#saidForbidden ||= payload.includes(FORBIDDEN_TO_LISTEN);
  }

  #listen(at: Endpoint, answered: (bound: Endpoint | undefined) => void): void {
    this.#request(forwardMessage('', at), (fields) => {
      if (fields && 'port' in at && at.port === 0) {
        at = { host: at.host, port: fields.uint32() };
        if (at.port < 1 || at.port > 65_535)
          throw new Error(`the host says that it listens at port ${at.port}`);
        this.#chosenPorts.set(at.host, at.port);
      }
      answered(fields && at);
    });
  }

  unlisten(at: Endpoint, answered: () => void): void {
    this.#request(forwardMessage('cancel-', at), () => answered());
  }

  open(request: ChannelRequest, windowBytes: number, answered: PendingOpen['answered']): void {
    const id = this.#freeId();
    const pending = { sequence: undefined, windowBytes, answered };
    this.#opening.set(id, pending);
    const open = this.#opening.size + this.#channels.size - this.#closing.size - this.#incoming;
    this.#mostOpen = Math.max(this.#mostOpen, open);
    this.#context.send(openMessage(request, id, windowBytes), pending);
  }

  /** Takes a message for which `isConnectionMessage` holds. Throws if the host breaks the protocol. */
  handle(type: number, fields: Reader): void {
    const context = this.#context;
    if (type === MSG.REQUEST_SUCCESS || type === MSG.REQUEST_FAILURE) {
      const request = this.#requests.shift();
      if (request && !request.idle) context.acknowledge();
      request?.answered(type === MSG.REQUEST_SUCCESS ? fields : undefined);
      this.#saidForbidden = false;
      return;
    }
    if (type === MSG.CHANNEL_WINDOW_ADJUST) context.windowAdjusted();
    else context.acknowledge();
    switch (type) {
      case MSG.GLOBAL_REQUEST:
        fields.bytes();
        if (fields.boolean()) context.send(encodeMessage(MSG.REQUEST_FAILURE));
        break;
      case MSG.CHANNEL_OPEN:
        this.#hostOpens(fields);
        break;
      case MSG.CHANNEL_OPEN_CONFIRMATION:
        this.#confirm(fields.uint32(), readHostSide(fields));
        break;
      case MSG.CHANNEL_OPEN_FAILURE:
        this.#takeOpening(fields.uint32())?.answered({
          code: fields.uint32(),
          description: readOptionalText(fields),
        });
        break;
      case MSG.CHANNEL_CLOSE:
        this.#hostCloses(fields.uint32(), fields);
        break;
      default:
        this.#channels.get(fields.uint32())?.handle(type, fields);
    }
  }

  /** The host does not know our message of this number. That is its answer, so later replies are for later requests. */
  unimplemented(sequence: number): void {
    const index = this.#requests.findLastIndex((request) => request.sequence === sequence);
    const [id] = [...this.#opening].findLast(([, open]) => open.sequence === sequence) ?? [];
    // A rekey may start the numbers again, so the newest is meant.
    if (index >= 0) this.#requests.splice(index, 1)[0]?.answered(undefined);
    else if (id !== undefined)
      this.#takeOpening(id)?.answered({ code: REFUSED.unknownType, description: '' });
  }

  keysExchanged(): void {
    for (const { inbound, outbound } of this.#channels.values()) {
      inbound.release();
      outbound.release();
    }
  }

  /** Call it once the context sends no more. No channel takes another byte, and nobody is called back. */
  stop(): void {
    for (const channel of this.#channels.values()) channel.close();
    this.#requests.length = 0;
    for (const kept of [this.#opening, this.#channels, this.#closing]) kept.clear();
  }

  #request(message: Buffer, answered: PendingRequest['answered'], idle = false): void {
    const pending = { sequence: undefined, idle, answered };
    this.#requests.push(pending);
    this.#context.send(message, pending);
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

  #confirm(id: number, side: HostSide): void {
    if (this.#closing.size > MAX_UNCONFIRMED + this.#mostOpen) {
      throw new Error(`the host has not confirmed the close of ${this.#closing.size} channels`);
    }
    const pending = this.#takeOpening(id);
    if (!pending) return;
    const channel = new MuxChannel(this.#context, side, this.#closing);
    channel.inbound.add(pending.windowBytes, false);
    this.#channels.set(id, channel);
    pending.answered(channel);
  }

  #hostCloses(id: number, fields: Reader): void {
    // Some hosts refuse an open this way.
    this.#takeOpening(id)?.answered({ code: REFUSED.connectFailed, description: '' });
    const channel = this.#channels.get(id);
    channel?.handle(MSG.CHANNEL_CLOSE, fields);
    if (this.#channels.delete(id) && channel?.openedBy === 'host') this.#incoming--;
  }

  #hostOpens(fields: Reader): void {
    const [kind, side] = [fields.text(), readHostSide(fields)];
    const ends = readForwardedEnds(kind, fields);
    const refusal = ends ? this.#offer(side, ...ends) : REFUSED.unknownType;
    if (refusal) this.#context.send(encodeMessage(MSG.CHANNEL_OPEN_FAILURE, side.id, refusal, '', ''));
  }

  /** Gives the reason to refuse it, unless a listener has accepted it, which that must do at once. */
  #offer(side: HostSide, at: Endpoint, from: Endpoint): number | undefined {
    if (this.#incoming >= MAX_INCOMING) return REFUSED.noRoom;
    if ('port' in at) at.port ||= this.#chosenPorts.get(at.host) ?? 0;
    const context = this.#context;
    let refusal: number | undefined = REFUSED.connectFailed;
    context.incoming(at, from, (windowBytes) => {
      const [id, channel] = [this.#freeId(), new MuxChannel(context, side)];
      channel.inbound.add(windowBytes, context.exchangingKeys());
      this.#channels.set(id, channel);
      this.#incoming++;
      refusal = undefined;
      context.send(encodeMessage(MSG.CHANNEL_OPEN_CONFIRMATION, side.id, id, windowBytes, PACKET_BYTES));
      return channel;
    });
    return refusal;
  }
}
