import { checkArray, checkString, checkTrimmed, optionError, wrongValue } from '../../core/check.js';
import type { HostKey, HostKeyPolicy } from './policy.js';
import { isCertificateType } from '../keys/certificate.js';
import { withoutEncodingMarks } from '../keys/pasted-text.js';
import { bestFirst, decodePublicKey, fingerprintOf, KEY_FIELDS } from '../keys/public-key.js';

const MAX_PIN_LENGTH = 16 * 1024;
const MAX_SHOWN = 3;

interface Pin {
  fingerprint: string;
  /** A fingerprint does not tell it. */
  type?: string;
}

/** The words of one pasted line. `wanted` says what to give in place of a private key. */
export function wordsOfKeyLine(name: string, value: unknown, wanted: string): string[] {
  const text = checkTrimmed(name, withoutEncodingMarks(checkString(name, value)));
  if (text.length > MAX_PIN_LENGTH) throw optionError(name, `is longer than ${MAX_PIN_LENGTH} characters`);
  if (/PRIVATE KEY|PuTTY-User-Key/.test(text)) throw optionError(name, `is a private key. Give ${wanted}`);
  const lines = text.split(/[\r\n]+/).filter((line) => !/^\s*(?:#|$)/.test(line));
  if (lines.length > 1) throw optionError(name, 'has several lines. Give each key as an item of its own');
  return (lines[0] ?? '').split(/[\s"']+/);
}

/** Keys of unknown types may stand among others, as in the output of ssh-keyscan. Alone they would refuse every host. */
export function checkSomeUsable(name: string, types: (string | undefined)[]): void {
  if (types.length === 0) throw wrongValue(name, 'at least one key', []);
  if (types.some((type) => type === undefined || KEY_FIELDS.has(type))) return;
  throw optionError(
    name,
    `has only keys whose signatures we cannot check (${types[0] ?? ''}). Add an Ed25519, ECDSA or RSA key`,
  );
}

export function firstFew(fingerprints: string[]): string {
  const more = fingerprints.length - MAX_SHOWN;
  return fingerprints.slice(0, MAX_SHOWN).join(', ') + (more > 0 ? ` and ${more} more` : '');
}

/** It reads no `blob`, so that a key that has been stored as JSON will do. */
function pinOfKey(name: string, key: Partial<HostKey>): Pin {
  const { type = '' } = key;
  if (!KEY_FIELDS.has(type))
    throw wrongValue(`${name}.type`, 'a type of key, such as "ssh-ed25519"', key.type);
  const field = `${name}.fingerprint`;
  return { ...readPin(field, checkString(field, key.fingerprint)), type };
}

function readPin(name: string, value: unknown): Pin {
  if (typeof value === 'object' && value !== null && 'fingerprint' in value)
    return pinOfKey(name, value as Partial<HostKey>);
  const words = wordsOfKeyLine(name, value, "the host's public key, or its fingerprint");
  if (words.includes('@revoked') || words.includes('@cert-authority')) {
    throw optionError(name, `is a @revoked or @cert-authority line, not a host's own key`);
  }
  if (words.some(isCertificateType)) {
    throw optionError(
      name,
      `is a certificate. Pin the host's own key, or give its authority to hostAuthorities`,
    );
  }
  for (const [index, word] of words.entries()) {
    const blob = decodePublicKey(word, words[index + 1] ?? '');
    if (blob) return { fingerprint: fingerprintOf(blob), type: word };
    if (/^SHA256:[A-Za-z\d+/]{43}=?$/.test(word)) return { fingerprint: word.replace('=', '') };
  }
  if (/(?:[\da-f]{2}:){15}/i.test(words.join(' '))) {
    throw optionError(name, 'is an MD5 fingerprint. Get the SHA256 one with: ssh-keygen -l -f FILE.pub');
  }
  throw optionError(
    name,
    `is neither a whole "SHA256:..." fingerprint nor a whole public key's line, such as "ssh-ed25519 AAAA..."`,
  );
}

/** Trusts a host that has one of these keys. Each is a `SHA256:...` fingerprint, a public key's line or an `error.hostKey`. */
export function pinnedHostKeys(keys: (string | Pick<HostKey, 'type' | 'fingerprint'>)[]): HostKeyPolicy {
  const name = 'pinnedHostKeys: keys';
  const pins = checkArray(name, keys, readPin);
  checkSomeUsable(
    name,
    pins.map((pin) => pin.type),
  );
  const fingerprints = new Set(pins.map((pin) => pin.fingerprint));
  const types = bestFirst(pins.flatMap((pin) => pin.type ?? []));

  const shown = firstFew([...fingerprints]);
  const hint = pins.every((pin) => pin.type)
    ? ''
    : ". A fingerprint can only match the key that was negotiated: to use the host's key of another type, " +
      "pin that key's whole line";
  return {
    keyTypes: () => [...types],
    verify: ({ fingerprint }) =>
      fingerprints.has(fingerprint) || { reason: 'host-key-changed', detail: `Pinned: ${shown}${hint}` },
  };
}
