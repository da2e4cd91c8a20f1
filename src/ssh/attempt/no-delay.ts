import { ignore } from '../../core/callback.js';
import { TunnelError } from '../../core/errors.js';
import { execOn } from '../commands/exec.js';
import { checkExec } from '../commands/options.js';
import type { SshTunnel } from '../tunnel.js';

/** A forced command runs in its place, and may print much or never end. */
const LIMITS = { timeoutMs: 10_000, maxBuffer: 64 * 1024 };

/**
 * OpenSSH before 10 leaves Nagle's algorithm on until a connection's first command starts. On a long link that holds
 * window adjustments and small replies for a round trip. Nothing waits for the command, not even a drain.
 */
export function turnOffHostDelay(tunnel: SshTunnel): void {
  if (!/^SSH-[\d.]+-OpenSSH_(for_Windows_)?\d\./.test(tunnel.info.serverVersion)) return;
  tunnel.open('session', (channel) => {
    if (channel instanceof TunnelError) return;
    channel.setRef(false);
    execOn(channel, checkExec('true', LIMITS)).catch(ignore);
  });
}
