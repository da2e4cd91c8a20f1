// Makes the keys that a service logs in with, and the lines that let them in.
import { createPrivateKey, generateKeyPair as generate, type JsonWebKey } from 'node:crypto';
import { ignore } from '../../core/callback.js';
import { checkObject, configError, optionError, wrongValue } from '../../core/check.js';
import { toBigInt, toMpint } from '../../core/encoding.js';
import { clip, printable } from '../../core/text.js';
import { type KeyPair, pairOf } from './key-pair.js';
import { KeyProblem, PassphraseProblem } from './key-problem.js';
import { writeOpenSshKey } from './openssh-key.js';
import { fingerprintOf } from './public-key.js';
import { KeyReading } from './work/key-reading.js';

export interface GenerateKeyPairOptions {
  /** Default: `ed25519`. An RSA key has 3,072 bits. */
  type?: 'ed25519' | 'rsa';
  /** Ends the public key's line, where it tells the host's owner whose key it is. */
  comment?: string;
}

export interface GeneratedKeyPair {
  /** Unencrypted, in OpenSSH's format. */
  privateKey: string;
  /** A line for authorized_keys, with no line feed. */
  publicKey: string;
  /** `SHA256:...`, as `ssh-keygen -l` prints it. */
  fingerprint: string;
}

/** As ssh-keygen's default. */
const RSA_BITS = 3072;
const MAX_COMMENT_LENGTH = 1024;
const ENCODINGS = {
  publicKeyEncoding: { type: 'spki', format: 'pem' },
  privateKeyEncoding: { type: 'pkcs8', format: 'pem' },
} as const;

/** An RSA key holds one of libuv's four threads for about a second, and lookups and file reads need the others. */
let rsaTurn: Promise<void> = Promise.resolve();

function generatePem(type: 'ed25519' | 'rsa'): Promise<string> {
  return new Promise((resolve, reject) => {
    const done = (error: Error | null, _: string, pem: string): void =>
      error ? reject(error) : resolve(pem);
    if (type === 'rsa') generate(type, { modulusLength: RSA_BITS, ...ENCODINGS }, done);
    else generate(type, ENCODINGS, done);
  });
}

function generateInTurn(type: 'ed25519' | 'rsa'): Promise<string> {
  if (type !== 'rsa') return generatePem(type);
  const pem = rsaTurn.then(() => generatePem(type));
  rsaTurn = pem.then(ignore, ignore);
  return pem;
}

/** What follows the type in the secret part of an OpenSSH key. */
function fieldsOf(jwk: JsonWebKey): Buffer[] {
  const part = (name: string): Buffer => Buffer.from(jwk[name] as string, 'base64url');
  if (jwk.kty !== 'RSA') return [part('x'), Buffer.concat([part('d'), part('x')])];
  return ['n', 'e', 'd', 'qi', 'p', 'q'].map((name) => toMpint(toBigInt(part(name))));
}

/** A comment with a line feed would add a line of its own to authorized_keys. */
function lineOf({ type, publicBlob }: KeyPair, comment = ''): string {
  return `${type} ${publicBlob.toString('base64')} ${printable(clip(comment, MAX_COMMENT_LENGTH))}`.trimEnd();
}

/** Makes a new key, off the main thread. */
export async function generateKeyPair(options?: GenerateKeyPairOptions): Promise<GeneratedKeyPair> {
  const given = checkObject('the options of generateKeyPair', options, ['type', 'comment']);
  const { type = 'ed25519', comment = '' } = given;
  if (type !== 'ed25519' && type !== 'rsa') throw optionError('type', 'must be "ed25519" or "rsa"');
  if (typeof comment !== 'string') throw wrongValue('comment', 'a string', comment);
  if (comment.length > MAX_COMMENT_LENGTH)
    throw optionError('comment', `is longer than ${MAX_COMMENT_LENGTH} characters`);
  if (printable(comment) !== comment)
    throw optionError('comment', 'holds a line break or a control character');

  const key = createPrivateKey(await generateInTurn(type));
  const pair = pairOf(key);
  return {
    privateKey: writeOpenSshKey(pair, fieldsOf(key.export({ format: 'jwk' })), comment),
    publicKey: lineOf(pair, comment),
    fingerprint: fingerprintOf(pair.publicBlob),
  };
}

/** The line for authorized_keys of any key that `auth.privateKey` takes, as `ssh-keygen -y` prints it. */
export async function publicKeyOf(
  privateKey: string | Buffer,
  options?: { passphrase?: string },
): Promise<string> {
  const { passphrase = '' } = checkObject('the options of publicKeyOf', options, ['passphrase']);
  if (typeof passphrase !== 'string') throw optionError('passphrase', 'must be a string');
  if (typeof privateKey !== 'string' && !ArrayBuffer.isView(privateKey))
    throw wrongValue('privateKey', "the file's contents, as a string or a Buffer", privateKey);
  const pair = await new KeyReading(privateKey, passphrase).finish(undefined);
  if (!(pair instanceof KeyProblem)) return lineOf(pair, pair.comment);
  const atFault = pair instanceof PassphraseProblem ? 'passphrase' : 'privateKey';
  throw configError(`privateKey ${pair.message}`, undefined, atFault);
}
