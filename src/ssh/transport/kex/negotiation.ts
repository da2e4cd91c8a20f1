// Chooses the key exchange and the host-key algorithm (RFC 4253, section 7.1). ssh2 refuses names that it does not
// know, so it is shown a KEXINIT that holds only our choice, under the name of the nearest thing that it has.
import { encode, Reader } from '../../../core/encoding.js';
import { withoutCertificate } from '../../../trust/keys/certificate.js';

export const ML_KEM = 'mlkem768x25519-sha256';
/** These stand among the key exchanges, and only announce a feature. */
export const OUR_MARKERS = ['ext-info-c', 'kex-strict-c-v00@openssh.com'];
const HOST_IS_STRICT = 'kex-strict-s-v00@openssh.com';
const HOST_MARKERS = ['ext-info-s', HOST_IS_STRICT];
/** The message's number and its cookie. */
const HEAD_BYTES = 17;
/** Ciphers, MACs, compression and languages, for each direction. */
const OTHER_LISTS = 8;

export interface Choice {
  kex: string;
  hostKey: string;
  /** The host sends the first packet of an exchange that it guessed, and guessed wrong. */
  wrongGuess: boolean;
  /** The host promises to send nothing in the first exchange that does not belong to it. */
  strict: boolean;
  /** The host's KEXINIT, as it is to be hashed. */
  kexinit: Buffer;
  kexinitForSsh2: Buffer;
}

/** The name by which ssh2 runs a key exchange or checks a signature. ML-KEM has Curve25519's messages and hash. */
export function nameForSsh2(name: string): string {
  return name === ML_KEM ? 'curve25519-sha256' : withoutCertificate(name);
}

interface Kexinit {
  kex: string[];
  hostKey: string[];
  otherLists: Buffer[];
  guesses: boolean;
}

function parse(payload: Buffer): Kexinit {
  try {
    const reader = new Reader(payload.subarray(HEAD_BYTES));
    return {
      kex: reader.text().split(','),
      hostKey: reader.text().split(','),
      otherLists: Array.from({ length: OTHER_LISTS }, () => reader.bytes()),
      guesses: reader.remaining > 0 && reader.take(1)[0] !== 0,
    };
  } catch (cause) {
    throw new Error("the host's list of algorithms is cut short", { cause });
  }
}

/** Throws if the two messages have no key exchange or no host-key algorithm in common. */
export function negotiate(ourKexinit: Buffer, hostKexinit: Buffer): Choice {
  const [ours, theirs] = [parse(ourKexinit), parse(hostKexinit)];
  const choose = (kind: 'kex' | 'hostKey'): string => {
    const name = ours[kind].find((each) => !OUR_MARKERS.includes(each) && theirs[kind].includes(each));
    if (name === undefined) throw new Error(`no common ${kind} algorithm`);
    return name;
  };
  const [kex, hostKey] = [choose('kex'), choose('hostKey')];
  const kexList = [nameForSsh2(kex), ...HOST_MARKERS.filter((marker) => theirs.kex.includes(marker))];
  return {
    kex,
    hostKey,
    wrongGuess: theirs.guesses && (theirs.kex[0] !== ours.kex[0] || theirs.hostKey[0] !== ours.hostKey[0]),
    strict: theirs.kex.includes(HOST_IS_STRICT),
    kexinit: Buffer.from(hostKexinit),
    kexinitForSsh2: Buffer.concat([
      hostKexinit.subarray(0, HEAD_BYTES),
      encode(kexList.join(), nameForSsh2(hostKey), ...theirs.otherLists, false, 0),
    ]),
  };
}
