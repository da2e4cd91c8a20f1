// What is tried when `auth` is left out: the agent, then ~/.ssh/id_*.
import { readdir } from 'node:fs/promises';
import { join } from 'node:path';
import { codeOf, messageOf } from '../../core/errors.js';
import { agentSigners, usualAgent } from './agent.js';
import { certificateIn, readKeyFile } from '../keys/key-file.js';
import type { KeyPair } from '../keys/key-pair.js';
import { KeyProblem } from '../keys/key-problem.js';
import type { KeyReading } from '../keys/work/key-reading.js';
import { keySigners } from './key-signers.js';
import type { Login, SessionProof, Signer } from './logins.js';
import { sshFolder } from '../../core/ssh-folder.js';

/** The names that ssh tries, in its order. They go first, as a host allows few tries. */
const USUAL_NAMES = ['id_rsa', 'id_ecdsa', 'id_ecdsa_sk', 'id_ed25519', 'id_ed25519_sk'];

function orThrow<T>(file: string, outcome: T | KeyProblem): T {
  if (outcome instanceof KeyProblem) throw new Error(`${file} ${outcome.message}`);
  return outcome;
}

function login(signers: (signal: AbortSignal, session?: SessionProof) => Promise<Signer[]>): Login {
  return { method: 'publickey', signers };
}

export async function defaultLogins(readKey: (contents: Buffer) => KeyReading): Promise<Login[]> {
  const loadKey = async (file: string, signal: AbortSignal): Promise<KeyPair> =>
    orThrow(file, await readKey(orThrow(file, await readKeyFile(file))).finish(signal));
  const agent = usualAgent();
  const logins = agent ? [login((signal, session) => agentSigners(agent, signal, undefined, session))] : [];

  const folder = sshFolder() ?? '';
  let noKeys = `${folder || '~/.ssh'} holds no id_* key`;
  const names = await readdir(folder).catch((thrown: unknown): string[] => {
    if (codeOf(thrown) !== 'ENOENT')
      noKeys = `${folder} cannot be read (${codeOf(thrown) ?? messageOf(thrown)})`;
    return [];
  });
  const keyNames = new Set([
    ...USUAL_NAMES.filter((name) => names.includes(name)),
    ...names.filter((name) => name.startsWith('id_') && !name.endsWith('.pub')).sort(),
  ]);
  for (const name of keyNames) {
    const file = join(folder, name);
    logins.push(login(async (signal) => keySigners(await loadKey(file, signal), undefined, file)));
    if (!names.includes(`${name}-cert.pub`)) continue;
    // A login of its own, so that a bad certificate is reported and does not take its key with it.
    logins.push(
      login(async (signal) => {
        const pair = await loadKey(file, signal);
        const certificate = certificateIn(await readKeyFile(`${file}-cert.pub`), pair.publicBlob);
        return keySigners(pair, orThrow(`${file}-cert.pub`, certificate), file);
      }),
    );
  }
  if (keyNames.size > 0) return logins;
  const reason = agent ? noKeys : `no auth was given, $SSH_AUTH_SOCK is not set, and ${noKeys}`;
  return [...logins, login(() => Promise.reject(new Error(reason)))];
}
