// One identity file: whose key it is, and its passphrase.
import { createHash } from 'node:crypto';
import { readFile, stat } from 'node:fs/promises';
import { codeOf, messageOf } from '../core/errors.js';
import { readCertificate, readIdentity, type Identity } from '../trust/certificate.js';
import { Reader } from '../trust/encoding.js';
import { KeyProblem, PassphraseProblem } from '../trust/key-problem.js';
import { MAX_KEY_BYTES } from '../trust/pasted-text.js';
import { readPrivateKey } from '../trust/private-key.js';

export type AskPassphrase = (file: string) => Promise<string>;

export interface OpenKey {
  keyBlob: Buffer;
  passphrase?: string;
}

/** As ssh's NumberOfPasswordPrompts. */
const PASSPHRASE_TRIES = 3;

/** By the function that asked and the file's contents, so that hosts which share a key share one question. */
const answers = new WeakMap<AskPassphrase, Map<string, Promise<OpenKey | KeyProblem>>>();

export class MissingFile extends KeyProblem {}

export async function readSmallFile(path: string): Promise<Buffer | KeyProblem> {
  try {
    const stats = await stat(path);
    if (stats.isFile() && stats.size <= MAX_KEY_BYTES) return await readFile(path);
    // `-i /dev/null` is a common way to turn the default keys off.
    return stats.isCharacterDevice() ? new MissingFile('is not a file') : new KeyProblem('is not a key file');
  } catch (error) {
    if (codeOf(error) === 'ENOENT' || codeOf(error) === 'ENOTDIR') return new MissingFile('does not exist');
    return new KeyProblem(`cannot be read (${codeOf(error) ?? messageOf(error)})`);
  }
}

function attempt<T>(read: () => T): T | KeyProblem {
  try {
    return read();
  } catch (thrown) {
    if (thrown instanceof KeyProblem) return thrown;
    throw thrown;
  }
}

export function identityIn(contents: Buffer | KeyProblem): Identity | KeyProblem {
  return contents instanceof KeyProblem ? contents : attempt(() => readIdentity(contents));
}

export function certificateIn(contents: Buffer | KeyProblem): Identity | KeyProblem {
  if (contents instanceof KeyProblem) return contents;
  return attempt(() => readCertificate(contents, readIdentity(contents).keyBlob));
}

export function openKey(contents: Buffer, passphrase?: string): OpenKey | KeyProblem {
  return attempt(() => ({ keyBlob: readPrivateKey(contents, passphrase).publicBlob, passphrase }));
}

/** OpenSSH's format keeps the public half in the clear, in front of what is encrypted. */
function embeddedPublicKey(contents: Buffer): Buffer | undefined {
  const body = /-BEGIN OPENSSH PRIVATE KEY-+([^-]*)/.exec(contents.toString())?.[1];
  if (body === undefined) return undefined;
  try {
    const reader = new Reader(Buffer.from(body, 'base64').subarray('openssh-key-v1\0'.length));
    const [, , , , blob] = [reader.bytes(), reader.bytes(), reader.bytes(), reader.uint32(), reader.bytes()];
    return blob;
  } catch {
    return undefined;
  }
}

/** For a file that we cannot sign with: it is encrypted, stands for a hardware key, or is only the public half. */
export async function publicKeyOf(path: string, contents: Buffer | KeyProblem): Promise<Buffer | undefined> {
  const embedded = contents instanceof KeyProblem ? undefined : embeddedPublicKey(contents);
  if (embedded) return embedded;
  const own = identityIn(contents);
  const identity = own instanceof KeyProblem ? identityIn(await readSmallFile(`${path}.pub`)) : own;
  return identity instanceof KeyProblem ? undefined : identity.keyBlob;
}

async function askUntilRight(
  path: string,
  contents: Buffer,
  ask: AskPassphrase,
): Promise<OpenKey | KeyProblem> {
  for (let tries = 1; ; tries++) {
    const passphrase: unknown = await ask(path);
    if (typeof passphrase !== 'string' || passphrase === '') return new KeyProblem('was given no passphrase');
    const outcome = openKey(contents, passphrase);
    if (!(outcome instanceof PassphraseProblem) || tries === PASSPHRASE_TRIES) return outcome;
  }
}

export function unlock(path: string, contents: Buffer, ask: AskPassphrase): Promise<OpenKey | KeyProblem> {
  const known = answers.get(ask) ?? new Map<string, Promise<OpenKey | KeyProblem>>();
  answers.set(ask, known);
  const id = createHash('sha256').update(contents).digest('base64');
  let answer = known.get(id);
  if (!answer) {
    known.set(id, (answer = askUntilRight(path, contents, ask)));
    // A question that was broken off has not been answered.
    answer.catch(() => known.delete(id));
  }
  return answer;
}
