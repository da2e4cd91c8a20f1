// PuTTY's .ppk files, versions 2 and 3. Their MAC covers the comment, which pasting may alter, so the
// check that the key's halves match takes its place.
import { createDecipheriv, createHash } from 'node:crypto';
import { encode, Reader } from '../../core/encoding.js';
import { checkKeyType, curveOf, ecdsaPair, ed25519Pair, rsaPair, type KeyPair } from './key-pair.js';
import {
  cutShort,
  damaged,
  KeyProblem,
  missingPassphrase,
  SizeProblem,
  wrongPassphrase,
} from './key-problem.js';
import { decodeBase64 } from './pasted-text.js';

export const PUTTY_TITLE = 'PuTTY-User-Key-File-';
const CONVERT = 'Convert it with: puttygen FILE.ppk -O private-openssh-new -o FILE';

function between(text: string, start: string, end: string): string {
  const from = text.lastIndexOf(start);
  const to = text.indexOf(end, from);
  if (from < 0 || to < 0) throw cutShort();
  return text.slice(from + start.length, to);
}

/** A count of lines, then their base64, which may itself start with a digit. Only one split leaves whole groups of 4. */
function readLines(text: string): Buffer {
  const digits = text.length % 4;
  const bytes = decodeBase64(text.slice(digits));
  if (!bytes || !/^\d+$/.test(text.slice(0, digits))) throw damaged();
  return bytes;
}

function decrypt(secret: Buffer, passphrase: string): Buffer {
  const halves = [0, 1].map((index) => createHash('sha1').update(encode(index)).update(passphrase).digest());
  const decipher = createDecipheriv('aes-256-cbc', Buffer.concat(halves, 32), Buffer.alloc(16));
  return Buffer.concat([decipher.setAutoPadding(false).update(secret), decipher.final()]);
}

function readPair(publicBlob: Buffer, secret: Buffer): KeyPair {
  const [open, hidden] = [new Reader(publicBlob), new Reader(secret)];
  const type = open.text();
  const curve = curveOf(type);
  if (curve) {
    if (open.text() !== curve.ssh) throw damaged();
    return ecdsaPair(curve, hidden.bytes(), open.bytes());
  }
  // Older versions of PuTTY drop the zeros at the seed's end.
  if (type === 'ssh-ed25519') return ed25519Pair(Buffer.concat([hidden.bytes()], 32), open.bytes());
  const next = (): Buffer => hidden.bytes();
  return rsaPair({ e: open.bytes(), n: open.bytes(), d: next(), p: next(), q: next(), qi: next() });
}

/** `text` has no white space, and starts at the title. */
export function readPuttyKey(text: string, passphrase: string): KeyPair {
  const version = text.charAt(PUTTY_TITLE.length);
  if (!text.includes('Private-MAC:') && version !== '1') throw cutShort();
  if (version !== '2' && version !== '3') {
    throw new KeyProblem(`is a PuTTY key of a version other than 2 or 3. ${CONVERT}`);
  }
  const encrypted = !text.startsWith('Encryption:none', text.indexOf('Encryption:'));
  if (encrypted && version === '3') {
    throw new KeyProblem(`is an encrypted PuTTY v3 key, whose Argon2 cannot be read here. ${CONVERT}`);
  }
  const publicBlob = readLines(between(text, 'Public-Lines:', 'Private-Lines:'));
  const secret = readLines(between(text, 'Private-Lines:', 'Private-MAC:'));
  const type = new Reader(publicBlob).text();
  if (type.includes('-cert-')) {
    throw new KeyProblem(`is a PuTTY key with a certificate inside. Give that as certificate. ${CONVERT}`);
  }
  checkKeyType(type);
  if (!encrypted) return readPair(publicBlob, secret);
  if (!passphrase) throw missingPassphrase();
  const decrypted = decrypt(secret, passphrase);
  try {
    return readPair(publicBlob, decrypted);
  } catch (thrown) {
    throw thrown instanceof SizeProblem ? thrown : wrongPassphrase(passphrase);
  }
}
