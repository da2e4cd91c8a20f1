import { checkArray, checkObject, checkString, optionError } from '../../core/check.js';
import { clip } from '../../core/text.js';
import { certificateType, isCertificateType, withoutCertificate } from '../../trust/keys/certificate.js';
import { keyTypeOf } from '../../trust/keys/public-key.js';
import { type Algorithms, DEFAULT_ALGORITHMS, SUPPORTED_ALGORITHMS } from '../ssh2/offer.js';

export { type Algorithms, DEFAULT_ALGORITHMS };
export { hasWebAssembly, SSH_KEYWORDS } from '../ssh2/offer.js';

export const KINDS = ['kex', 'hostKey', 'cipher', 'mac'] as const;

export function supportedAlgorithms(kind: keyof Algorithms): readonly string[] {
  return SUPPORTED_ALGORITHMS[kind];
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
