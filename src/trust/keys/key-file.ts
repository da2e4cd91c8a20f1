import { readFile, stat } from 'node:fs/promises';
import { codeOf, messageOf } from '../../core/errors.js';
import { KeyProblem } from './key-problem.js';
import { MAX_KEY_BYTES } from './pasted-text.js';

export class MissingFile extends KeyProblem {}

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
