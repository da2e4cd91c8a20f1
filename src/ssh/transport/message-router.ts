// Which part of the connection hears each message of the host, expected or not.
import { encode, encodeMessage } from '../../core/encoding.js';
import { KEXINIT, type KeyExchange, LAST_KEX_MESSAGE } from './kex/key-exchange.js';
import type { RekeySchedule } from './kex/rekey-schedule.js';

const DISCONNECT = 1;
const UNIMPLEMENTED = 3;
const SERVICE_ACCEPT = 6;
const GLOBAL_REQUEST = 80;
const HOST_KEYS_REQUEST = encodeMessage(GLOBAL_REQUEST, 'hostkeys-00@openssh.com');

/** What a host may say to a client, outside a key exchange (RFC 4250, section 4.1.2, and RFC 8308). */
const KNOWN = new Set([
  ...[1, 2, 3, 4, 6, 7],
  ...[51, 52, 53, 60],
  ...[80, 81, 82],
  ...[90, 91, 92, 93, 94, 95, 96, 97, 98, 99, 100],
]);
/** Our answers wait in memory for the end of a rekey, and then all leave in one turn of the event loop. */
const MAX_HELD_MESSAGES = 10_000;
/** Room for what our callers may do meanwhile, such as to end every command at once. */
const HELD_MESSAGES_PER_CHANNEL = 4;

export interface RoutingProtocol {
  /** ssh2's handler of the messages outside a key exchange. */
  _onPayload(payload: Buffer): unknown;
  /** What we have sent during a rekey, and ssh2 holds until its end. */
  _queue?: Buffer[];
  /** `inSeqno` is the number of the next packet. */
  _decipher?: { inSeqno: number };
}

export interface RouterContext {
  protocol: RoutingProtocol;
  keyExchange: KeyExchange;
  rekeys: RekeySchedule;
  send(message: Buffer): void;
  mostChannels(): number;
}

/**
 * In the first exchange nothing is authenticated yet, so ssh2 gets every message and holds it to strict key
 * exchange. It would do the same in a rekey, where sshd sends DEBUG and paramiko answers pings. Those come under the
 * old keys, which are sound, and so are handled as at any other time.
 */
export class MessageRouter {
  readonly #context: RouterContext;

  constructor(context: RouterContext) {
    this.#context = context;
  }

  /** Throws if the host breaks the protocol. */
  handle(payload: Buffer): void {
    const { protocol, keyExchange, rekeys } = this.#context;
    const type = payload[0];
    if (!keyExchange.pastFirst) {
      keyExchange.handle(mended(payload));
    } else if (type === undefined) {
      return;
    } else if (
      type === KEXINIT ||
      (keyExchange.hostExchanging && type > KEXINIT && type <= LAST_KEX_MESSAGE)
    ) {
      rekeys.begun();
      keyExchange.handle(payload);
    } else {
      if (KNOWN.has(type)) protocol._onPayload(mended(payload));
      else this.#sayUnimplemented();
      if (protocol._queue) this.#checkHeld(protocol._queue.length);
    }
  }

  #checkHeld(messages: number): void {
    if (messages > MAX_HELD_MESSAGES + HELD_MESSAGES_PER_CHANNEL * this.#context.mostChannels()) {
      throw new Error('the host keeps asking for replies, and does not finish its rekey');
    }
  }

  /** RFC 4253, section 11.4. ssh2 would say nothing, and a host that tries an extension would wait for ever. */
  #sayUnimplemented(): void {
    const sequenceNumber = ((this.#context.protocol._decipher?.inSeqno ?? 0) - 1) >>> 0;
    this.#context.send(encodeMessage(UNIMPLEMENTED, sequenceNumber));
  }
}

function mended(payload: Buffer): Buffer {
  // ssh takes a goodbye that lacks its language tag. ssh2 would call it corrupt, and lose the host's words.
  if (payload[0] === DISCONNECT) return Buffer.concat([payload, encode('')]);
  // It also takes an acceptance that does not name the service.
  if (payload[0] === SERVICE_ACCEPT) return Buffer.concat([payload, encode('')]);
  return payload[0] === GLOBAL_REQUEST ? withoutHostKeys(payload) : payload;
}

/** We never read the keys that a host announces. ssh2 would parse each, and one packet can hold thousands. */
function withoutHostKeys(request: Buffer): Buffer {
  const { length } = HOST_KEYS_REQUEST;
  // The byte after the name says whether the host wants a reply.
  return request.subarray(0, length).equals(HOST_KEYS_REQUEST) ? request.subarray(0, length + 1) : request;
}
