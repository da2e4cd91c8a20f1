import { checkArray, optionError } from '../../core/check.js';
import { isCertificateType } from '../keys/certificate.js';
import { decodePublicKey, fingerprintOf, KEY_FIELDS, MIN_RSA_BITS, rsaBitsOf } from '../keys/public-key.js';
import { nameIn } from '../keys/signature.js';
import { CERTIFICATE_TYPES, HostCertificate } from './host-certificate.js';
import { checkSomeUsable, firstFew, wordsOfKeyLine } from './pinned-host-keys.js';
import type { HostKey, HostKeyContext, HostKeyPolicy } from './policy.js';

function readAuthority(name: string, value: unknown): Buffer {
  const words = wordsOfKeyLine(name, value, "the authority's public key").filter((word) => word !== '');
  const [type = '', base64 = '', ...comment] = words;
  if (isCertificateType(type)) throw optionError(name, 'is a certificate. Give the key that signed it');
  // To take the key out of such a line would be to trust it for more hosts than the line does.
  if (type.startsWith('@')) {
    throw optionError(name, 'is a line of known_hosts. Give the key alone, or the file to knownHosts');
  }
  const blob = decodePublicKey(type, base64);
  if (!blob) throw optionError(name, `is not a whole public key's line, such as "ssh-ed25519 AAAA..."`);
  if (comment.some((word) => KEY_FIELDS.has(nameIn(Buffer.from(word, 'base64'))))) {
    throw optionError(name, 'has several keys. Give each key as an item of its own');
  }
  if (type === 'ssh-dss' || (rsaBitsOf(blob) ?? Infinity) < MIN_RSA_BITS) {
    throw optionError(name, `is too weak: it is a DSA key, or an RSA key of under ${MIN_RSA_BITS} bits`);
  }
  return blob;
}

/**
 * Trusts a host that shows a valid certificate for its name from one of these. Each is a public key's line. A certificate
 * with no principals, or signed by DSA, WebAuthn or SHA-1, is refused.
 */
export function hostAuthorities(keys: string[]): HostKeyPolicy {
  const name = 'hostAuthorities: keys';
  const authorities = checkArray(name, keys, readAuthority);
  checkSomeUsable(name, authorities.map(nameIn));
  const trusted = firstFew(authorities.map(fingerprintOf));

  async function faultOf(key: HostKey, context: HostKeyContext): Promise<string | undefined> {
    const certificate = HostCertificate.of(key);
    if (!certificate) return 'It showed no certificate. Set HostCertificate on the host';
    if (authorities.some((blob) => blob.equals(certificate.fields.authority)))
      return certificate.fault(context);
    return `Its certificate is signed by ${certificate.signer}, another authority than ${trusted}`;
  }

  return {
    keyTypes: () => [...CERTIFICATE_TYPES],
    async verify(key, context) {
      const detail = await faultOf(key, context);
      return detail === undefined || { reason: 'host-key-unknown', detail };
    },
  };
}
