// One identity file: whose key it is, and its passphrase.
import { createHash } from 'node:crypto';
import { readCertificate, readIdentity, type Identity } from '../trust/keys/certificate.js';
import { readKeyFile } from '../trust/keys/key-file.js';
import type { KeyPair } from '../trust/keys/key-pair.js';
import { KeyProblem, orProblem, PassphraseProblem } from '../trust/keys/key-problem.js';
import { publicHalfOf } from '../trust/keys/openssh-key.js';
import { readPrivateKey } from '../trust/keys/private-key.js';

export type AskPassphrase = (file: string) => Promise<string>;

export interface OpenKey {
  pair: KeyPair;
  passphrase?: string;
}

/** As ssh's NumberOfPasswordPrompts. */
const PASSPHRASE_TRIES = 3;

/** By the function that asked and the file's contents, so that hosts which share a key share one question. */
const answers = new WeakMap<AskPassphrase, Map<string, Promise<OpenKey | KeyProblem>>>();

export function identityIn(contents: Buffer | KeyProblem): Identity | KeyProblem {
  return contents instanceof KeyProblem ? contents : orProblem(() => readIdentity(contents));
}

export function certificateIn(contents: Buffer | KeyProblem): Identity | KeyProblem {
  if (contents instanceof KeyProblem) return contents;
  return orProblem(() => readCertificate(contents, readIdentity(contents).keyBlob));
}

export function openKey(contents: Buffer, passphrase?: string): OpenKey | KeyProblem {
  return orProblem(() => ({ pair: readPrivateKey(contents, passphrase), passphrase }));
}

/** For a file that we cannot sign with: it is encrypted, stands for a hardware key, or is only the public half. */
export async function publicKeyOf(path: string, contents: Buffer | KeyProblem): Promise<Buffer | undefined> {
  const text = contents instanceof KeyProblem ? '' : contents.toString();
  const body = /-BEGIN OPENSSH PRIVATE KEY-+([^-]*)/.exec(text)?.[1] ?? '';
  const embedded = orProblem(() => publicHalfOf(Buffer.from(body, 'base64')));
  if (!(embedded instanceof KeyProblem)) return embedded;
  const own = identityIn(contents);
  const identity = own instanceof KeyProblem ? identityIn(await readKeyFile(`${path}.pub`)) : own;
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
