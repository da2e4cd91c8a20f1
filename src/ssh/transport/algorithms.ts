import { checkArray, checkObject, checkString, optionError } from '../../core/check.js';
import { clip } from '../../core/text.js';
import { Reader } from '../../core/encoding.js';
import { certificateType, isCertificateType, withoutCertificate } from '../../trust/keys/certificate.js';
import { keyTypeOf } from '../../trust/keys/public-key.js';
import { ML_KEM } from './kex/negotiation.js';
import { SSH2_ALGORITHMS } from './ssh2-internals.js';

const KINDS = ['kex', 'hostKey', 'cipher', 'mac'] as const;
const KEXINIT = 20;

export type Algorithms = Record<(typeof KINDS)[number], string[]>;

/**
 * These follow the curves and the larger fixed groups. Group exchange is last, since it costs a round trip more and
 * lets the host choose the prime. Group 14, the weakest at 2,048 bits, is the last of the fixed groups.
 */
const LAST_KEX = ['diffie-hellman-group14-sha256', 'diffie-hellman-group-exchange-sha256'];

/** The bare keys, and then a certificate for each. OpenSSH has dropped DSA, so that gets none. */
function withCertificates(names: string[]): string[] {
  return [...names, ...names.filter((name) => name !== 'ssh-dss').map(certificateType)];
}

const SUPPORTED: Algorithms = {
  kex: [ML_KEM, ...SSH2_ALGORITHMS.kex.supported],
  hostKey: withCertificates(SSH2_ALGORITHMS.hostKey.supported),
  cipher: SSH2_ALGORITHMS.cipher.supported,
  mac: SSH2_ALGORITHMS.mac.supported,
};

/** ssh2 puts AES-GCM first where the CPU has AES, and ChaCha20 where it has not: the fastest in each case. */
export const DEFAULT_ALGORITHMS: Algorithms = {
  kex: [ML_KEM, ...SSH2_ALGORITHMS.kex.usual.filter((name) => !LAST_KEX.includes(name)), ...LAST_KEX],
  // That one signs with SHA-1, which OpenSSH has refused since 8.8.
  hostKey: withCertificates(SSH2_ALGORITHMS.hostKey.usual.filter((name) => name !== 'ssh-rsa')),
  cipher: SSH2_ALGORITHMS.cipher.usual,
  mac: SSH2_ALGORITHMS.mac.usual,
};

export function supportedAlgorithms(kind: keyof Algorithms): readonly string[] {
  return SUPPORTED[kind];
}

export function checkAlgorithms(value: unknown, defaults: Algorithms): Algorithms {
  if (value === undefined) return defaults;
  const given = checkObject('algorithms', value, KINDS);
  const algorithms = { ...defaults };
  for (const kind of KINDS.filter((each) => given[each] !== undefined)) {
    const supported = supportedAlgorithms(kind);
    const names = checkArray(`algorithms.${kind}`, given[kind], checkString);
    const unknown = names.find((name) => !supported.includes(name));
    if (unknown !== undefined || names.length === 0) {
      const problem = unknown === undefined ? 'is empty' : `has "${clip(unknown, 60)}"`;
      throw optionError(`algorithms.${kind}`, `${problem}. Choose from ${supported.join(', ')}`);
    }
    algorithms[kind] = names;
  }
  return algorithms;
}

/**
 * Moves the host-key algorithms of these types to the front: the certificates among them, then the bare keys, and
 * then certificates for those keys, which is how a host that shows nothing else can still be recognised. Other
 * certificates come last. In a list that the caller gave, no certificate overtakes a bare key.
 */
export function preferKeyTypes(algorithms: Algorithms, keyTypes: readonly string[]): Algorithms {
  const names = algorithms.hostKey;
  const isGiven = names !== DEFAULT_ALGORITHMS.hostKey;
  const rankOf = (name: string): number => {
    const type = keyTypeOf(withoutCertificate(name));
    if (!isCertificateType(name)) return keyTypes.includes(type) ? 1 : 3;
    if (keyTypes.includes(certificateType(type))) return 0;
    return keyTypes.includes(type) ? 2 : 4;
  };
  let worstBareRank = 0;
  const ranked = names.map((name) => {
    const rank = rankOf(name);
    if (isCertificateType(name)) return { name, rank: isGiven ? Math.max(rank, worstBareRank) : rank };
    worstBareRank = Math.max(worstBareRank, rank);
    return { name, rank };
  });
  return { ...algorithms, hostKey: ranked.sort((a, b) => a.rank - b.rank).map(({ name }) => name) };
}

/** Says which lists have nothing in common, given the host's first packet. ssh2 names neither side's. */
export function describeMismatch(ours: Algorithms, firstPacket: Buffer): string | undefined {
  let lists: [kind: keyof Algorithms, theirs: string[]][];
  try {
    const reader = new Reader(firstPacket);
    if (reader.take(4 + 1 + 1 + 16)[5] !== KEXINIT) return undefined;
    const order = ['kex', 'hostKey', 'cipher', 'cipher', 'mac', 'mac'] as const;
    lists = order.map((kind) => [kind, reader.text().split(',')]);
  } catch {
    return undefined;
  }
  const chosen = lists.map(([kind, theirs]) => ours[kind].find((name) => theirs.includes(name)));
  // Each direction's MAC stands two lists after its cipher, and an authenticated cipher needs none.
  const needed = (index: number): boolean => index < 4 || !/gcm|poly1305/.test(chosen[index - 2] ?? '');
  const mismatch = lists.find((_, index) => chosen[index] === undefined && needed(index));
  if (!mismatch) return undefined;
  const [kind, theirs] = mismatch;
  const usable = theirs.find((name) => supportedAlgorithms(kind).includes(name));
  return (
    `no common ${kind} algorithm. We offer ${ours[kind].join(', ')}. ` +
    `The host offers ${clip(theirs.join(', '), 1000)}. ` +
    (usable ? `Add ${usable} to algorithms.${kind} if you trust it` : 'Enable one of ours on the host')
  );
}
