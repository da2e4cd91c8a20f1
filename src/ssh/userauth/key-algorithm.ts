// Which algorithm a key of ours logs in with, if any. The rules are those of OpenSSH's key_sig_algorithm.
import { bareKeyOf, isCertificateType } from '../../trust/keys/certificate.js';
import { rsaBitsOf } from '../../trust/keys/public-key.js';
import type { LoginRules, RsaAlgorithm, Signer } from '../../trust/credentials/logins.js';
import { hidesSha2, lacksSha2Certificates } from '../quirks.js';
import type { UserauthService } from './service.js';

const RSA_ALGORITHMS: readonly RsaAlgorithm[] = ['rsa-sha2-512', 'rsa-sha2-256', 'ssh-rsa'];

/** `name` goes in the request. `unfit` says why the key must not be offered. */
export type KeyAlgorithm = { name: string; rsa?: RsaAlgorithm } | { unfit: string };

async function rsaAlgorithmsOf(host: UserauthService, certified: boolean): Promise<readonly string[]> {
  if (certified && lacksSha2Certificates(host.serverVersion)) return ['ssh-rsa'];
  if (hidesSha2(host.serverVersion)) return RSA_ALGORITHMS;
  const announced = await host.signatureAlgorithms();
  return announced.length > 0 ? announced : ['ssh-rsa'];
}

export async function keyAlgorithmFor(
  { keyType, publicBlob }: Signer,
  host: UserauthService,
  { minRsaBits, keyAlgorithms }: LoginRules = {},
): Promise<KeyAlgorithm> {
  if (!keyType.startsWith('ssh-rsa')) {
    const allowed = keyAlgorithms?.includes(keyType) ?? true;
    return allowed ? { name: keyType } : { unfit: 'PubkeyAcceptedAlgorithms leaves it out' };
  }
  if (minRsaBits !== undefined) {
    const bits = rsaBitsOf(bareKeyOf(publicBlob)) ?? 0;
    if (bits < minRsaBits) return { unfit: `it has ${bits} bits, and RequiredRSASize is ${minRsaBits}` };
  }
  const taken = await rsaAlgorithmsOf(host, isCertificateType(keyType));
  const choiceOf = (rsa: RsaAlgorithm): { name: string; rsa: RsaAlgorithm } => ({
    name: keyType.replace('ssh-rsa', rsa),
    rsa,
  });
  const choices = RSA_ALGORITHMS.filter((rsa) => taken.includes(rsa)).map(choiceOf);
  if (!keyAlgorithms) return choices[0] ?? choiceOf('ssh-rsa');
  const [choice] = keyAlgorithms.flatMap((allowed) => choices.filter(({ name }) => name === allowed));
  const names = choices.map(({ name }) => name).join(', ') || 'no RSA key';
  return choice ?? { unfit: `the host takes ${names}, and PubkeyAcceptedAlgorithms has no match` };
}
