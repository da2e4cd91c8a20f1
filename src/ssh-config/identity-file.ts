// One identity file: whose key it is, and its passphrase.
import { createHash } from 'node:crypto';
import { detached } from '../core/context.js';
import { readIdentity, type Identity } from '../trust/keys/certificate.js';
import { readKeyFile } from '../trust/keys/key-file.js';
import type { KeyPair } from '../trust/keys/key-pair.js';
import { KeyProblem, orProblem, PassphraseProblem } from '../trust/keys/key-problem.js';
import { publicHalfOf } from '../trust/keys/openssh-key.js';
import { KeyReading } from '../trust/keys/work/key-reading.js';

export type AskPassphrase = (file: string) => Promise<string>;

interface Try {
  reading: KeyReading;
  passphrase?: string;
}

type OpenKey = Try & { pair: KeyPair };

/** As ssh's NumberOfPasswordPrompts. */
const PASSPHRASE_TRIES = 3;

/** By the function that asked and the file's contents, so that hosts which share a key share one question. */
const answers = new WeakMap<AskPassphrase, Map<string, Promise<Try | KeyProblem>[]>>();

export function identityIn(contents: Buffer | KeyProblem): Identity | KeyProblem {
  return contents instanceof KeyProblem ? contents : orProblem(() => readIdentity(contents));
}

async function finish(attempt: Try, signal: AbortSignal): Promise<OpenKey | KeyProblem> {
  const outcome = await attempt.reading.finish(signal);
  return outcome instanceof KeyProblem ? outcome : { ...attempt, pair: outcome };
}

export function openKey(contents: Buffer, signal: AbortSignal): Promise<OpenKey | KeyProblem> {
  return finish({ reading: new KeyReading(contents) }, signal);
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

function askOnce(path: string, contents: Buffer, ask: AskPassphrase): Promise<Try | KeyProblem> {
  const asked: unknown = ask(path);
  // This promise is kept for later callers.
  return detached(async () => {
    const passphrase = await asked;
    if (typeof passphrase !== 'string' || passphrase === '') return new KeyProblem('was given no passphrase');
    return { reading: new KeyReading(contents, passphrase), passphrase };
  });
}

/** Callers share each question and each decryption, and one caller's abort fails no other. */
export async function unlock(
  path: string,
  contents: Buffer,
  ask: AskPassphrase,
  signal: AbortSignal,
): Promise<OpenKey | KeyProblem> {
  const known = answers.get(ask) ?? new Map<string, Promise<Try | KeyProblem>[]>();
  answers.set(ask, known);
  const id = createHash('sha256').update(contents).digest('base64');
  const tries = known.get(id) ?? [];
  known.set(id, tries);
  for (let index = 0; ; index++) {
    const answer = await (tries[index] ??= askOnce(path, contents, ask)).catch((error: unknown) => {
      // A question that was broken off has not been answered.
      known.delete(id);
      throw error;
    });
    const outcome = answer instanceof KeyProblem ? answer : await finish(answer, signal);
    if (!(outcome instanceof PassphraseProblem) || index + 1 === PASSPHRASE_TRIES) return outcome;
  }
}
