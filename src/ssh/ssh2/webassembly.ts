// ssh2 starts a WebAssembly module for ChaCha20's Poly1305 as it loads. That fails under --jitless and under a low limit on
// address space, and ssh2 then starts no connection, whatever its cipher. So `Packets` starts its own.
import { Duplex } from 'node:stream';
import ssh2 from 'ssh2';
import { ignore } from '../../core/callback.js';

export const CHACHA = 'chacha20-poly1305@openssh.com';

/**
 * Whether the module has started, which ssh2 shows only to a client. Asking must begin as ssh2 loads, since a failure that
 * nobody hears ends the process.
 */
export const hasWebAssembly: Promise<boolean> = new Promise((resolve) => {
  const sock = new Duplex({ read: ignore, write: ignore }).once('resume', () => resolve(true));
  new ssh2.Client().on('error', () => resolve(false)).connect({ sock, username: '', readyTimeout: 0 });
});

/** `where` is what has no other cipher. */
export function needsWebAssembly(where: string): Error {
  return new Error(
    `${CHACHA} needs WebAssembly, which could not start. Run Node without --jitless and without ` +
      `a limit on address space (ulimit -v), or add an AES cipher such as aes128-gcm@openssh.com to ${where}`,
  );
}
