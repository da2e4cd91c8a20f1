// What a host's certificate must satisfy, whoever its authority is. The rules are those of OpenSSH's
// sshkey_cert_check_host. Which authorities to trust is a policy's matter.
import { clip } from '../../core/text.js';
import {
  type Certificate,
  certificateType,
  formatTime,
  optionNames,
  readHostCertificate,
} from '../keys/certificate.js';
import {
  canonicalKey,
  decodePublicKey,
  fingerprintOf,
  KEY_FIELDS,
  MIN_RSA_BITS,
  rsaBitsOf,
} from '../keys/public-key.js';
import { nameIn, SIGNATURE_ALGORITHMS, verifies } from '../keys/signature.js';
import { TurnBudget } from '../keys/work/turn-budget.js';
import { matchesPattern, recordName } from './known-hosts-line.js';
import type { HostKey, HostKeyContext } from './policy.js';

/** What a policy gives as its key types, to be shown a certificate. */
export const CERTIFICATE_TYPES: readonly string[] = [...KEY_FIELDS.keys()].map(certificateType);
/** ssh's default CASignatureAlgorithms, which leaves out SHA-1. */
export const CA_ALGORITHMS: readonly string[] = SIGNATURE_ALGORITHMS.filter((name) => name !== 'ssh-rsa');

/** Hosts that waited for one read of known_hosts all come to their check in the same instant. */
const checks = new TurnBudget();

/** The signatures that ssh may be able to check and we cannot, each with the type of key that makes it. */
const UNCHECKED_SIGNATURES: ReadonlyMap<string, string> = new Map([
  ['ssh-dss', 'ssh-dss'],
  ['webauthn-sk-ecdsa-sha2-nistp256@openssh.com', 'sk-ecdsa-sha2-nistp256@openssh.com'],
]);

/** Its methods give a sentence that names the check which failed, or nothing. */
export class HostCertificate {
  static of({ blob, certificate }: HostKey): HostCertificate | undefined {
    if (!certificate) return undefined;
    const fields = readHostCertificate(certificate);
    const [keyBlob, authority] = [canonicalKey(fields.keyBlob), canonicalKey(fields.authority)];
    // A caller's policy may hand ours another key than the one that the host proved.
    return keyBlob.equals(blob) ? new HostCertificate({ ...fields, keyBlob, authority }) : undefined;
  }

  /** Its two keys are in canonical form. */
  readonly fields: Certificate;
  readonly #algorithm: string;
  #genuine: Promise<boolean> | undefined;

  private constructor(fields: Certificate) {
    this.fields = fields;
    this.#algorithm = nameIn(fields.signature);
  }

  /** Its authority, as errors name it. */
  get signer(): string {
    const { authority } = this.fields;
    return `${clip(nameIn(authority), 60)} ${fingerprintOf(authority)}`;
  }

  /** ssh gives up on a host whose certificate has a wrong signature, whatever else it knows of that host. */
  async forgery(signal: AbortSignal): Promise<string | undefined> {
    const { authority, signature, signed } = this.fields;
    const type = nameIn(authority);
    const isUnknown = !KEY_FIELDS.has(type) && decodePublicKey(type, authority.toString('base64'));
    // A signature that we cannot check does no harm here. It never passes `fault`.
    if (isUnknown || UNCHECKED_SIGNATURES.get(this.#algorithm) === type) return undefined;
    this.#genuine ??= checks.run(() => verifies(authority, signature, signed), signal);
    return (await this.#genuine) ? undefined : `Its certificate's signature is not that of ${this.signer}`;
  }

  /** Why it does not vouch for this host now, even if its authority is trusted. */
  async fault(
    { hostname, signal }: HostKeyContext,
    caAlgorithms: readonly string[] = CA_ALGORITHMS,
  ): Promise<string | undefined> {
    const allowed = caAlgorithms.filter((name) => SIGNATURE_ALGORITHMS.includes(name));
    if (!KEY_FIELDS.has(nameIn(this.fields.authority))) {
      return `Its certificate is signed by ${this.signer}, and we cannot check the signatures of that type of key`;
    }
    if (!allowed.includes(this.#algorithm)) {
      return `Its certificate is signed with the algorithm "${clip(this.#algorithm, 60)}", and we allow ${allowed.join(', ') || 'none'}`;
    }
    return (await this.forgery(signal)) ?? this.#faultOfContents(recordName(hostname, 22));
  }

  #faultOfContents(name: string): string | undefined {
    const { authority, holder, principals, validFromMs, validUntilMs, criticalOptions } = this.fields;
    const now = Date.now();
    const bits = rsaBitsOf(authority) ?? Infinity;
    if (bits < MIN_RSA_BITS) {
      return `Its certificate's authority has ${bits} bits, and no RSA key under ${MIN_RSA_BITS} is trusted`;
    }
    if (holder !== 'host')
      return 'Its certificate is not a host certificate. Sign the key with ssh-keygen -h';
    if (now < validFromMs) return `Its certificate is not valid until ${formatTime(validFromMs)}`;
    if (now >= validUntilMs) return `Its certificate expired at ${formatTime(validUntilMs)}`;
    // Older versions of ssh take such a certificate for any host.
    if (principals.length === 0) return `Its certificate has no principals. Sign the key with -n ${name}`;
    if (!principals.some((pattern) => matchesPattern(name, pattern))) {
      return `Its certificate's principals are ${clip(principals.join(', '))}, and ${name} is not among them`;
    }
    if (criticalOptions.length > 0) {
      const names = clip(optionNames(criticalOptions).join(', '));
      return `Its certificate has critical options (${names}), and none is defined for a host`;
    }
    return undefined;
  }
}
