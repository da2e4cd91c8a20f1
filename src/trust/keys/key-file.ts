import { readFile, stat } from 'node:fs/promises';
import { codeOf, messageOf } from '../../core/errors.js';
import { type Certificate, readCertificate } from './certificate.js';
import { KeyProblem, orProblem } from './key-problem.js';
import { MAX_KEY_BYTES } from './pasted-text.js';

export class MissingFile extends KeyProblem {}

/** `keyBlob` is the key that it must be for, if any. */
export function certificateIn(contents: Buffer | KeyProblem, keyBlob?: Buffer): Certificate | KeyProblem {
  return contents instanceof KeyProblem ? contents : orProblem(() => readCertificate(contents, keyBlob));
}

/** The contents of a key or certificate file, or why there are none. It opens no pipe, which might hang. */
export async function readKeyFile(path: string): Promise<Buffer | KeyProblem> {
  try {
    const stats = await stat(path);
    if (stats.isFile() && stats.size <= MAX_KEY_BYTES) return await readFile(path);
    // `-i /dev/null` is a common way to turn the default keys off.
    return new (stats.isCharacterDevice() ? MissingFile : KeyProblem)('is not a key file');
  } catch (error) {
    if (codeOf(error) === 'ENOENT' || codeOf(error) === 'ENOTDIR') return new MissingFile('does not exist');
    return new KeyProblem(`cannot be read (${codeOf(error) ?? messageOf(error)})`);
  }
}
