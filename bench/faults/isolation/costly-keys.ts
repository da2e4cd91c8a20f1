// Real keys that take long to decrypt. They are written without blocking this process, which runs other cells' relays.
import { execFile } from 'node:child_process';
import { chmod } from 'node:fs/promises';
import { promisify } from 'node:util';
import { makeKey } from '../../../test/fixtures/keys.js';
import { program } from '../../../test/fixtures/programs.js';
import type { Sshd } from '../../../test/fixtures/sshd.js';

const passphrase = 'a passphrase';

export interface CostlyKey {
  keyFile: string;
  passphrase: string;
}

async function run(name: string, debianPackage: string, args: string[]): Promise<void> {
  const { path, env } = await program(name, debianPackage);
  await promisify(execFile)(path, args, { env: { ...process.env, ...env } });
}

/** Older versions of ssh read ECDSA as PKCS#8, and not Ed25519. */
export async function pkcs8Key(sshd: Sshd, iterations: number): Promise<CostlyKey> {
  const { path, publicKey } = makeKey({ type: 'ecdsa', format: 'PKCS8' });
  const keyFile = `${path}.encrypted`;
  const encryption = ['-iter', String(iterations), '-passout', `pass:${passphrase}`];
  await run('openssl', 'openssl', ['pkcs8', '-topk8', '-in', path, '-out', keyFile, ...encryption]);
  await chmod(keyFile, 0o600);
  sshd.authorize(publicKey);
  return { keyFile, passphrase };
}

export async function opensshKey(sshd: Sshd, rounds: number): Promise<CostlyKey> {
  const { path, publicKey } = makeKey();
  await run('ssh-keygen', 'openssh-client', ['-p', '-a', String(rounds), '-N', passphrase, '-f', path]);
  sshd.authorize(publicKey);
  return { keyFile: path, passphrase };
}
