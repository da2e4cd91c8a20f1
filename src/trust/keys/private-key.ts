// Tells which form a private key has, or which mistake was made in its place.
import type { KeyPair } from './key-pair.js';
import { cutShort, damaged, KeyProblem, PassphraseProblem, unsupportedType } from './key-problem.js';
import type { LockedKey } from './work/derivation.js';
import { isOpenSshKey, readOpenSshKey } from './openssh-key.js';
import { decodeBase64, isTooLong, pastedText, refusePath, squeeze, TOO_LONG } from './pasted-text.js';
import { readDerKey, readPemKey } from './pem-key.js';
import { PUTTY_TITLE, readPuttyKey } from './putty-key.js';

const MISTAKES: readonly (readonly [RegExp, string])[] = [
  [/-cert-v01@openssh\.comAAAA/, 'is a certificate. Give it as certificate, beside its private key'],
  [
    /(?:ssh-(?:rsa|dss|ed25519)|nistp\d{3}|@openssh\.com)AAAA|BEGIN(?:RSA|SSH2)?PUBLICKEY|^AAAA[BCE][23]/,
    'is a public key. Give the private key, which is usually the file of the same name without .pub',
  ],
  [/BEGINCERTIFICATE/, 'is an X.509 certificate, not a private key'],
  [/BEGINPGP/, "is a PGP key. To log in with one, give gpg-agent's SSH socket as agent"],
  [/BEGINSSH2ENCRYPTED/, 'is an ssh.com (Tectia) key. Convert it with: ssh-keygen -i -f FILE'],
  [/^SSHPRIVATEKEYFILEFORMAT1/, 'is a key for SSH 1. Make a new one with: ssh-keygen -t ed25519'],
  [/-END[A-Z]{0,12}PRIVATEKEY/, 'is cut short: its BEGIN line is missing. Copy the whole file'],
  [/^-+BEGIN/, cutShort().message],
];

function readArmoured(text: string, passphrase: string): KeyPair | LockedKey | undefined {
  const putty = text.indexOf(PUTTY_TITLE);
  if (putty >= 0) return readPuttyKey(text.slice(putty), passphrase);

  const begin = /-BEGIN(OPENSSH|RSA|EC|DSA|ENCRYPTED|)PRIVATEKEY-+/.exec(text);
  if (!begin) return undefined;
  const kind = begin[1] ?? '';
  if (kind === 'DSA') throw unsupportedType('dsa');
  const rest = text.slice(begin.index + begin[0].length);
  const end = rest.search(/-{1,16}END/);
  if (end < 0) throw cutShort();
  const body = rest.slice(0, end);
  if (kind !== 'OPENSSH') return readPemKey(kind, body, passphrase);
  const bytes = decodeBase64(body);
  if (!bytes) throw damaged();
  return readOpenSshKey(bytes, passphrase);
}

function read(
  input: string | Buffer,
  passphrase: string,
  mayBeBase64: boolean,
): KeyPair | LockedKey | undefined {
  const text = squeeze(pastedText(input));
  if (typeof input !== 'string' && isOpenSshKey(input)) return readOpenSshKey(input, passphrase);
  const key =
    readArmoured(text, passphrase) ?? (typeof input === 'string' ? undefined : readDerKey(input, passphrase));
  if (key) return key;
  const mistake = MISTAKES.find(([pattern]) => pattern.test(text));
  if (mistake) throw new KeyProblem(mistake[1]);
  const decoded = mayBeBase64 ? decodeBase64(text) : undefined;
  return decoded && read(decoded, passphrase, false);
}

/** Does all but the costly part of decrypting. An empty passphrase is none. */
export function parsePrivateKey(input: string | Buffer, passphrase: string): KeyPair | LockedKey {
  if (isTooLong(passphrase)) throw new PassphraseProblem(`cannot be decrypted: the passphrase ${TOO_LONG}`);
  const key = read(input, passphrase, true);
  if (key) return key;
  if (squeeze(pastedText(input)) === '') throw new KeyProblem('is empty');
  refusePath(input);
  throw new KeyProblem(
    'is not a private key in OpenSSH, PEM, PKCS#8 or PuTTY form: it has no "BEGIN ... PRIVATE KEY" line',
  );
}
