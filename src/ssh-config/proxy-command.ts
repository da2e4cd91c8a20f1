import { type Endpoint, parseAddress } from '../core/address.js';
import { checkString, configError } from '../core/check.js';
import { checkDialOptions, type Dialer } from '../core/dialer.js';
import { RUNS_COMMAND } from '../ssh/attempt/phases.js';
import { HOSTNAME } from '../ssh/settings.js';
import { type CommandOptions, CommandSocket } from './command-socket.js';
import { expandCommand } from './tokens.js';

/**
 * A dialer that runs a shell command for each dial, and speaks over its stdin and stdout. `%h` and `%p`
 * are the host and port, and `%%` is a percent sign. It refuses values that a shell could misread. Without /bin/sh, the
 * command must be plain words. When its socket or this process ends, it gets SIGTERM, and SIGKILL 3 s later.
 */
export function proxyCommand(command: string): Dialer {
  const template = checkString('the command', command);
  const expand = (host: string, port: number): string =>
    expandCommand('the proxy command', template, { h: host, p: String(port) });
  // Refuses a wrong token now, and not at every dial.
  expand('host', 22);
  return commandDialer(expand, {});
}

/** `name` is what `host` was resolved from, or else `host` itself. */
export function commandDialer(
  commandFor: (host: string, port: number, name: string) => string,
  how: CommandOptions,
): Dialer & { [RUNS_COMMAND]: true } {
  return {
    [RUNS_COMMAND]: true,
    async dial(to, options) {
      const checked = checkDialOptions(options);
      const name = (options as { [HOSTNAME]?: string } | undefined)?.[HOSTNAME];
      // An attempt has checked its host's name, which may hold more than a target's.
      const target = name === undefined ? parseAddress('the target', to) : (to as Endpoint);
      if ('path' in target) throw configError('a proxy command reaches a host and port, not a unix socket');
      return CommandSocket.start(commandFor(target.host, target.port, name ?? target.host), how, checked);
    },
  };
}
