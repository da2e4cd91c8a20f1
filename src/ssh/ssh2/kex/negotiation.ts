// Chooses the algorithms (RFC 4253, section 7.1). ssh2 refuses names that it does not know, so it is shown a KEXINIT
// that also has our choice under the name of the nearest thing that it has. No name is taken out, since ssh2 looks there
// for markers. The exchange hash covers the host's real messages, so a mistake here fails the signature.
import { encode, Reader } from '../../../core/encoding.js';
import { clip } from '../../../core/text.js';
import { withoutCertificate } from '../../../trust/keys/certificate.js';
import { type Algorithms, ML_KEM, SSH_KEYWORDS, SUPPORTED_ALGORITHMS } from '../offer.js';
import { CHACHA, needsWebAssembly } from '../webassembly.js';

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
  takesExtensions: boolean;
  /** The host's KEXINIT, as it is to be hashed. */
  kexinit: Buffer;
  kexinitForSsh2: Buffer;
}

/** The name by which ssh2 runs a key exchange or checks a signature. ML-KEM has Curve25519's messages and hash. */
export function nameForSsh2(name: string): string {
  return name === ML_KEM ? 'curve25519-sha256' : withoutCertificate(name);
}

/** Throws if the host has none of ours, and says what each side has. */
function choose(ours: Algorithms, kind: keyof Algorithms, list = ''): string {
  const theirs = list.split(',');
  const name = ours[kind].find((each) => theirs.includes(each));
  if (name !== undefined) return name;
  const usable = theirs.find((each) => SUPPORTED_ALGORITHMS[kind].includes(each));
  throw new Error(
    `no common ${kind} algorithm. We offer ${ours[kind].join(', ')}. ` +
      `The host offers ${clip(theirs.join(', '), 1000)}. ` +
      (usable
        ? `If you trust ${usable}, add it to algorithms.${kind}, or to ssh's ${SSH_KEYWORDS[kind]}`
        : 'Enable one of ours on the host'),
  );
}

export function negotiate(ours: Algorithms, kexinit: Buffer, lacksChaCha = false): Choice {
  const reader = new Reader(kexinit, "the host's list of algorithms");
  const [head, kexList, hostKeyList] = [reader.take(HEAD_BYTES), reader.text(), reader.text()];
  const others = Array.from({ length: OTHER_LISTS }, () => reader.text());
  const guesses = reader.remaining > 0 && reader.boolean();

  const [kex, hostKey] = [choose(ours, 'kex', kexList), choose(ours, 'hostKey', hostKeyList)];
  // ssh2 makes the same choice of these, and would name neither side's list if there is none.
  for (const direction of [0, 1]) {
    const ciphers = others[direction]?.split(',') ?? [];
    if (lacksChaCha && ciphers.includes(CHACHA) && !ours.cipher.some((name) => ciphers.includes(name)))
      throw needsWebAssembly('the ciphers of both sides');
    const authenticates = /gcm|poly1305/.test(choose(ours, 'cipher', others[direction]));
    if (!authenticates) choose(ours, 'mac', others[2 + direction]);
  }
  const [kexes, hostKeys] = [kexList.split(','), hostKeyList.split(',')];
  const lists = [`${nameForSsh2(kex)},${kexList}`, `${nameForSsh2(hostKey)},${hostKeyList}`, ...others];
  return {
    kex,
    hostKey,
    wrongGuess: guesses && (kexes[0] !== ours.kex[0] || hostKeys[0] !== ours.hostKey[0]),
    strict: kexes.includes('kex-strict-s-v00@openssh.com'),
    takesExtensions: kexes.includes('ext-info-s'),
    kexinit,
    kexinitForSsh2: Buffer.concat([head, encode(...lists, false, 0)]),
  };
}
