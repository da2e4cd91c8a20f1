// Our changes to ssh2's key exchange. ssh2 makes an object for each exchange, the first and every rekey, stores it
// in `_protocol._kex`, and then starts it. A setter there adapts each one, for this connection alone.
import { copyOf, encode, encodeMessage, Reader, toBigInt, toMpint } from '../../../core/encoding.js';
import type { SessionProof } from '../../../trust/credentials/logins.js';
import { isCertificateType, readHostCertificate } from '../../../trust/keys/certificate.js';
import { rsaBitsOf } from '../../../trust/keys/public-key.js';
import { fieldsOf, MSG } from '../../messages.js';
import { maxGroupBits } from '../../quirks.js';
import {
  checkParts,
  type Exchange,
  EXCHANGE_PARTS,
  type Offer,
  PARTS_BY_EXCHANGE_TYPE,
  type Protocol,
} from '../contract.js';
import { type Algorithms, MARKERS, ML_KEM } from '../offer.js';
import { CHACHA, needsWebAssembly } from '../webassembly.js';
import { DiffieHellman, fixedGroup, type Group, offeredGroup } from './diffie-hellman.js';
import { MlKemX25519 } from './ml-kem.js';
import { type Choice, nameForSsh2, negotiate } from './negotiation.js';

const FIRST_METHOD_MESSAGE = 30;
const REPLY = 31;
const GROUP_EXCHANGE_REPLY = 33;

/** What the first exchange has shown. */
export interface Session {
  /** The bare key that signed it, and the certificate in which that came. */
  key: Buffer;
  certificate: Buffer | undefined;
  proof: SessionProof;
  takesExtensions: boolean;
}

/** All key exchanges of one connection. Make it before ssh2 has read anything. */
export class KeyExchange {
  /** Set once the first exchange has ended. From then on, every packet is encrypted. */
  session: Session | undefined;
  /** From our KEXINIT to the host's NEWKEYS, no other message may be sent. */
  exchanging = true;
  readonly #protocol: Protocol;
  #algorithms: Algorithms;
  #lacksChaCha = false;
  readonly #toSsh2: (payload: Buffer) => unknown;
  #serverVersion = '';
  #exchange: Exchange | undefined;
  /** There is one from the host's KEXINIT to its NEWKEYS. */
  #choice: Choice | undefined;
  #firstReply: { key: Buffer; certificate: Buffer | undefined; signature: Buffer } | undefined;

  constructor(protocol: Protocol, algorithms: Algorithms, toSsh2: (payload: Buffer) => unknown) {
    this.#protocol = protocol;
    this.#algorithms = algorithms;
    this.#toSsh2 = toSsh2;
    this.#offer();
    Object.defineProperty(protocol, '_kex', {
      get: () => this.#exchange,
      set: (exchange: Exchange) => (this.#exchange = this.#adapt(exchange)),
    });
  }

  /** For a process with no WebAssembly. Call it before the host's version line. */
  leaveOutChaCha(): void {
    const cipher = this.#algorithms.cipher.filter((name) => name !== CHACHA);
    if (cipher.length === 0) throw needsWebAssembly('algorithms.cipher');
    this.#algorithms = { ...this.#algorithms, cipher };
    this.#lacksChaCha = true;
    this.#offer();
  }

  /** The exchange hash covers the host's own line, which ssh2 has not seen. */
  noteVersion(serverVersion: string): void {
    this.#serverVersion = serverVersion;
    this.#protocol._remoteIdentRaw = Buffer.from(serverVersion, 'latin1');
  }

  isFirstKey(key: Buffer): boolean {
    return this.#firstReply?.key.equals(key) ?? false;
  }

  /** Starts a rekey, unless one is under way. */
  rekey(): void {
    this.exchanging = true;
    this.#protocol.rekey();
  }

  /**
   * In the first exchange nothing is authenticated yet, so ssh2 gets every message and holds it to strict key
   * exchange. In a rekey sshd sends DEBUG and paramiko answers pings. Those come under the old keys, which are sound.
   */
  takes(type: number | undefined): boolean {
    if (!this.session) return type !== MSG.DISCONNECT;
    if (type === undefined || type < MSG.KEXINIT || type > MSG.LAST_KEX) return false;
    return type === MSG.KEXINIT || this.#choice !== undefined;
  }

  /** For a message that it `takes`. Throws if the host breaks the protocol. */
  handle(borrowed: Buffer): void {
    const payload = copyOf(borrowed);
    const type = payload[0] ?? 0;
    const [choice, exchange] = [this.#choice, this.#exchange];
    // ssh2 skips an empty packet before it applies the strict rules.
    if (payload.length === 0 && choice?.strict)
      throw new Error('an empty packet came in a strict key exchange');
    if (!choice || !exchange) {
      this.#toSsh2(type === MSG.KEXINIT ? this.#choose(payload) : payload);
    } else if (choice.wrongGuess && type >= FIRST_METHOD_MESSAGE && type <= MSG.LAST_KEX) {
      choice.wrongGuess = false;
    } else if (type === (exchange.type === 'groupex' ? GROUP_EXCHANGE_REPLY : REPLY)) {
      this.#passReply(exchange, choice, payload);
    } else {
      this.#toSsh2(payload);
    }
  }

  /** Call it when ssh2 has taken the new keys into use. */
  finished(): void {
    const [reply, choice, exchange] = [this.#firstReply, this.#choice, this.#exchange];
    if (!reply || !choice || !exchange) throw new Error('a key exchange ended before its reply');
    const { key, certificate, signature } = reply;
    const proof = { hostKey: certificate ?? key, sessionId: exchange.sessionID, signature };
    this.session ??= { key, certificate, proof, takesExtensions: choice.takesExtensions };
    this.#choice = undefined;
    this.exchanging = false;
  }

  #offer(): void {
    const { kex, hostKey, cipher, mac } = this.#algorithms;
    const direction = { cipher, mac, compress: ['none'], lang: [] };
    const KexInit = this.#protocol._offer.constructor as new (lists: object) => Offer;
    const lists = { kex: [...kex, ...MARKERS], serverHostKey: hostKey, cs: direction, sc: direction };
    this.#protocol._offer = new KexInit(lists);
  }

  /** Gives the KEXINIT to show ssh2, and leaves it only our choice to pick. */
  #choose(hostKexinit: Buffer): Buffer {
    this.rekey();
    const choice = (this.#choice = negotiate(this.#algorithms, hostKexinit, this.#lacksChaCha));
    const { kex, serverHostKey } = this.#protocol._offer.lists;
    kex.array = [nameForSsh2(choice.kex), ...MARKERS];
    serverHostKey.array = [nameForSsh2(choice.hostKey)];
    return choice.kexinitForSsh2;
  }

  #adapt(exchange: Exchange): Exchange {
    checkParts('_protocol._kex', exchange, { ...EXCHANGE_PARTS, ...PARTS_BY_EXCHANGE_TYPE[exchange.type] });
    if (!this.#choice) throw new Error('a key exchange began before its algorithms were chosen');
    exchange._remoteKexinit = this.#choice.kexinit;
    if (this.#choice.kex === ML_KEM) {
      replaceWithMlKem(exchange);
    } else if (exchange.type === 'group') {
      replaceDiffieHellman(exchange, () => fixedGroup(exchange.groupName));
    } else if (exchange.type === 'groupex') {
      exchange._prefBits = Math.min(exchange._prefBits, maxGroupBits(this.#serverVersion));
      replaceDiffieHellman(exchange, () => offeredGroup(exchange._prime, exchange._generator));
    }
    return exchange;
  }

  /**
   * A rekey must prove the first key. Its certificate is not judged again, since a host could always show the first one,
   * which ssh then takes unchecked.
   */
  #passReply(exchange: Exchange, choice: Choice, payload: Buffer): void {
    const fields = fieldsOf(payload);
    const [shown, value, signature] = [fields.bytes(), fields.bytes(), fields.bytes()];
    const certificate = isCertificateType(choice.hostKey) ? shown : undefined;
    const key = certificate ? readHostCertificate(certificate).keyBlob : shown;
    this.#firstReply ??= { key, certificate, signature };
    if (!this.isFirstKey(key)) throw new Error('its host key changed in a rekey');
    this.#toSsh2(encodeMessage(payload.readUInt8(), key, value, normalSignature(signature, key)));
    if (!certificate) return;

    // The host signs a hash that covers its certificate, with the bare key inside that. At NEWKEYS ssh2 hashes
    // `_hostKey`, then asks for our value, and then verifies with `_hostKey`.
    exchange._hostKey = certificate;
    const ourValue = exchange.getPublicKey();
    exchange.getPublicKey = (): Buffer => {
      exchange._hostKey = key;
      return ourValue;
    };
  }
}

/** Like ssh, and unlike OpenSSL, we take an RSA signature without its leading zeros, and an ECDSA one with needless ones. */
function normalSignature(signature: Buffer, key: Buffer): Buffer {
  const fields = new Reader(signature, "the host's signature");
  const [type, value] = [fields.text(), fields.bytes()];
  if (type.startsWith('ecdsa-')) {
    const numbers = new Reader(value, "the host's signature");
    return encode(type, encode(toMpint(toBigInt(numbers.bytes())), toMpint(toBigInt(numbers.bytes()))));
  }
  const lacking = Math.ceil((rsaBitsOf(key) ?? 0) / 8) - value.length;
  return lacking > 0 ? encode(type, Buffer.concat([Buffer.alloc(lacking), value])) : signature;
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
