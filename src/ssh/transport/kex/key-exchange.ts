// Our changes to ssh2's key exchange. ssh2 makes an object for each exchange, the first and every rekey, stores it
// in `_protocol._kex`, and then starts it. A setter there adapts each one, for this connection alone.
import { encodeMessage, Reader } from '../../../core/encoding.js';
import { isCertificateType, readHostCertificate } from '../../../trust/keys/certificate.js';
import type { Algorithms } from '../algorithms.js';
import { checkExchange } from '../ssh2-contract.js';
import { DiffieHellman, fixedGroup, type Group, offeredGroup } from './diffie-hellman.js';
import { MlKemX25519 } from './ml-kem.js';
import { type Choice, ML_KEM, negotiate, OUR_MARKERS } from './negotiation.js';

export const KEXINIT = 20;
const FIRST_METHOD_MESSAGE = 30;
export const LAST_KEX_MESSAGE = 49;
const REPLY = 31;
const GROUP_EXCHANGE_REPLY = 33;

interface Exchange {
  /** Called before each use of `_dh` and `_public`, which it fills the first time. */
  generateKeys(): void;
  /** Our value, for the first message and again for the hash. */
  getPublicKey(): Buffer;
  /** The host's value, for the hash. */
  convertPublicKey(value: Buffer): Buffer;
  computeSecret(value: Buffer): Buffer;
  _dh: DiffieHellman | null;
  _public: Buffer | null;
  _remoteKexinit: Buffer;
  _hostKey: Buffer | undefined;
}

type Ssh2Exchange = Exchange &
  (
    | { type: '25519' | 'ecdh' }
    | { type: 'group'; groupName: string }
    /** The host has sent its prime and generator by the time that keys are wanted. */
    | { type: 'groupex'; _prime: Buffer; _generator: Buffer }
  );

export interface ExchangingProtocol {
  /** What ssh2 writes in a KEXINIT, and what it holds the host's against. */
  _offer: object;
  /** Our KEXINIT, from when it is sent to the end of the exchange. */
  _kexinit?: Buffer;
  _decipher?: { _onPayload: (payload: Buffer) => unknown };
  /** Sends our KEXINIT, unless it has been sent. */
  rekey(): void;
}

/** All key exchanges of one connection. Make it before ssh2 has read anything. */
export class KeyExchange {
  readonly #protocol: ExchangingProtocol;
  readonly #offer: object;
  readonly #offerForSsh2: object;
  #exchange: Ssh2Exchange | undefined;
  /** There is one from the host's KEXINIT to its NEWKEYS. */
  #choice: Choice | undefined;
  #certificate: Buffer | undefined;
  #pastFirst = false;

  constructor(protocol: ExchangingProtocol, { kex, hostKey, cipher, mac }: Algorithms) {
    this.#protocol = protocol;
    this.#offerForSsh2 = protocol._offer;
    const direction = { cipher, mac, compress: ['none'], lang: [] };
    const lists = { kex: [...kex, ...OUR_MARKERS], serverHostKey: hostKey, cs: direction, sc: direction };
    const KexInit = protocol._offer.constructor as new (lists: object) => object;
    protocol._offer = this.#offer = new KexInit(lists);
    Object.defineProperty(protocol, '_kex', {
      get: () => this.#exchange,
      set: (exchange: Ssh2Exchange) => {
        checkExchange(exchange);
        if (!this.#choice) throw new Error('a key exchange began before its algorithms were chosen');
        adapt(exchange, this.#choice);
        this.#exchange = exchange;
      },
    });
  }

  /** The certificate in which the host's key came, in the exchange that is under way. */
  get certificate(): Buffer | undefined {
    return this.#certificate;
  }

  /** From then on, every packet is encrypted. */
  get pastFirst(): boolean {
    return this.#pastFirst;
  }

  /** Whether the host has sent its KEXINIT, and not yet its NEWKEYS. */
  get hostExchanging(): boolean {
    return this.#choice !== undefined;
  }

  /** Takes every message of the first exchange, and those of a rekey that belong to it. */
  handle(payload: Buffer): void {
    const type = payload[0] ?? 0;
    const [choice, exchange] = [this.#choice, this.#exchange];
    // ssh2 skips an empty packet before it applies the strict rules.
    if (payload.length === 0 && choice?.strict)
      throw new Error('an empty packet came in a strict key exchange');
    const replyType = exchange?.type === 'groupex' ? GROUP_EXCHANGE_REPLY : REPLY;
    if (!choice || !exchange) {
      if (type === KEXINIT) this.#begin(payload);
      else this.#pass(payload);
    } else if (choice.wrongGuess && type >= FIRST_METHOD_MESSAGE && type <= LAST_KEX_MESSAGE) {
      choice.wrongGuess = false;
    } else if (type === replyType && isCertificateType(choice.hostKey)) {
      this.#passCertifiedReply(exchange, type, payload);
    } else {
      this.#pass(payload);
    }
  }

  /** Call it when ssh2 has taken the new keys into use. */
  finished(): void {
    this.#choice = this.#certificate = undefined;
    this.#pastFirst = true;
  }

  #pass(payload: Buffer): void {
    this.#protocol._decipher?._onPayload(payload);
  }

  #begin(hostKexinit: Buffer): void {
    const protocol = this.#protocol;
    protocol.rekey();
    this.#choice = negotiate(protocol._kexinit ?? Buffer.alloc(0), hostKexinit);
    protocol._offer = this.#offerForSsh2;
    try {
      this.#pass(this.#choice.kexinitForSsh2);
    } finally {
      protocol._offer = this.#offer;
    }
  }

  /** The host signs a hash that covers its certificate, with the bare key inside that. */
  #passCertifiedReply(exchange: Exchange, type: number, payload: Buffer): void {
    const reader = new Reader(payload.subarray(1));
    const { blob, keyBlob } = readHostCertificate(Buffer.from(reader.bytes()));
    this.#certificate = blob;
    this.#pass(Buffer.concat([encodeMessage(type, keyBlob), reader.take(reader.remaining)]));

    // At NEWKEYS ssh2 hashes `_hostKey`, then asks for our value, and then verifies with `_hostKey`.
    exchange._hostKey = blob;
    const ourValue = exchange.getPublicKey();
    exchange.getPublicKey = (): Buffer => {
      exchange._hostKey = keyBlob;
      return ourValue;
    };
  }
}

function adapt(exchange: Ssh2Exchange, choice: Choice): void {
  exchange._remoteKexinit = choice.kexinit;
  if (choice.kex === ML_KEM) {
    replaceWithMlKem(exchange);
  } else if (exchange.type === 'group') {
    replaceDiffieHellman(exchange, () => fixedGroup(exchange.groupName));
  } else if (exchange.type === 'groupex') {
    replaceDiffieHellman(exchange, () => offeredGroup(exchange._prime, exchange._generator));
  }
}

function replaceWithMlKem(exchange: Exchange): void {
  let keys: MlKemX25519 | undefined = new MlKemX25519();
  const { publicValue } = keys;
  exchange.getPublicKey = (): Buffer => publicValue;
  exchange.convertPublicKey = (value): Buffer => value;
  exchange.computeSecret = (value): Buffer => {
    if (!keys) throw new Error('the keys of an exchange serve only once');
    const secret = keys.computeSecret(value);
    // ssh2 keeps the exchange until the next one, and the private keys must not last as long.
    keys = undefined;
    return secret;
  };
}

/** ssh2's own Diffie-Hellman blocks the event loop: see diffie-hellman.ts. */
function replaceDiffieHellman(exchange: Exchange, group: () => Group): void {
  exchange.generateKeys = (): void => {
    exchange._dh ??= new DiffieHellman(group());
    exchange._public = exchange._dh.publicValue;
  };
}
