import { ignore } from '../../core/callback.js';
import { TunnelError } from '../../core/errors.js';
import { execOn } from '../commands/exec.js';
import { checkExec } from '../commands/options.js';
import { isOpenSshBefore10 } from '../quirks.js';
import type { SshTunnel } from '../tunnel.js';

/** A forced command runs in its place, and may print much or never end. */
const LIMITS = { timeoutMs: 10_000, maxBuffer: 64 * 1024 };

/** Runs the command that ends the host's delay of small packets. Nothing waits for it, not even a drain. */
export function turnOffHostDelay(tunnel: SshTunnel): void {
  if (!isOpenSshBefore10(tunnel.info.serverVersion)) return;
  tunnel.open('session', (channel) => {
    if (channel instanceof TunnelError) return;
    channel.setRef(false);
    execOn(channel, checkExec('true', LIMITS)).catch(ignore);
  });
}
