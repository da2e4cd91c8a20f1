import { describeKey, type Certificate } from '../keys/certificate.js';
import type { KeyPair } from '../keys/key-pair.js';
import type { Signer } from './logins.js';

/** As in ssh, the bare key follows its certificate: a host may know either. */
export function keySigners(pair: KeyPair, certificate?: Certificate, file?: string): Signer[] {
  const signer = (keyType: string, publicBlob: Buffer): Signer => ({
    // A certificate expires while the pool runs.
    get label() {
      return file ? `${describeKey(publicBlob)} from ${file}` : describeKey(publicBlob);
    },
    keyType,
    publicBlob,
    askFirst: false,
    sign: (data, rsaAlgorithm, signal) => pair.sign(data, rsaAlgorithm, signal),
  });
  const bare = signer(pair.type, pair.publicBlob);
  return certificate ? [signer(certificate.type, certificate.blob), bare] : [bare];
}
