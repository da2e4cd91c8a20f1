// The algorithms that we can offer: those that ssh2 has on this machine, and those that kex/ adds.
import { Duplex } from 'node:stream';
import ssh2, { type ConnectConfig } from 'ssh2';
import { ignore } from '../../core/callback.js';
import { certificateType } from '../../trust/keys/certificate.js';
import { protocolOf } from './contract.js';

// Whoever loads ssh2 must load this too.
export { hasWebAssembly } from './webassembly.js';

export const ML_KEM = 'mlkem768x25519-sha256';

export type Algorithms = Record<'kex' | 'hostKey' | 'cipher' | 'mac', string[]>;

/**
 * These follow the curves and the larger fixed groups. Group exchange is last, since it costs a round trip more and
 * lets the host choose the prime. Group 14, the weakest at 2,048 bits, is the last of the fixed groups.
 */
const LAST_KEX = ['diffie-hellman-group14-sha256', 'diffie-hellman-group-exchange-sha256'];

/** What ssh2 would offer a host. It starts nothing while it waits for this socket, which never connects. */
function offerOf(algorithms?: ConnectConfig['algorithms']): Algorithms {
  const sock = Object.assign(new Duplex({ read: ignore }), { connecting: true });
  const client = new ssh2.Client().connect({ sock, username: '', readyTimeout: 0, algorithms });
  const { kex, serverHostKey, cs } = protocolOf(client)._offer.lists;
  return { kex: kex.array, hostKey: serverHostKey.array, cipher: cs.cipher.array, mac: cs.mac.array };
}

const ANY_KEX = 'ecdh-sha2-nistp256';
/**
 * The names that ssh2 adds to any list of key exchanges. Each announces a feature, such as the fix for Terrapin. They
 * are taken from ssh2, so that a later fix of that shape is announced too.
 */
export const MARKERS: readonly string[] = offerOf({ kex: [ANY_KEX] }).kex.filter((name) => name !== ANY_KEX);

/** OpenSSH has dropped DSA, so that gets no certificate. */
function withOurs({ kex, hostKey, cipher, mac }: Algorithms): Algorithms {
  return {
    kex: [ML_KEM, ...kex.filter((name) => !MARKERS.includes(name))],
    hostKey: [...hostKey, ...hostKey.filter((name) => name !== 'ssh-dss').map(certificateType)],
    cipher,
    mac,
  };
}

/** ssh2 takes patterns here, which its types leave out. */
const ALL = { append: [/./] } as never;
export const SUPPORTED_ALGORITHMS = withOurs(
  offerOf({ kex: ALL, serverHostKey: ALL, cipher: ALL, hmac: ALL }),
);

const usual = offerOf();
/** ssh2 puts AES-GCM first where the CPU has AES, and ChaCha20 where it has not: the fastest in each case. */
export const DEFAULT_ALGORITHMS = withOurs({
  ...usual,
  kex: [...usual.kex.filter((name) => !LAST_KEX.includes(name)), ...LAST_KEX],
  // That one signs with SHA-1, which OpenSSH has refused since 8.8.
  hostKey: usual.hostKey.filter((name) => name !== 'ssh-rsa'),
});

/** What ssh's configuration calls each list. */
export const SSH_KEYWORDS: Record<keyof Algorithms, string> = {
  kex: 'KexAlgorithms',
  hostKey: 'HostKeyAlgorithms',
  cipher: 'Ciphers',
  mac: 'MACs',
};
