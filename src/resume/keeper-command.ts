// Runs the command that starts a keeper or finds it again, and says why if that fails.
import { ignore } from '../core/callback.js';
import { hostError, TunnelError } from '../core/errors.js';
import { clip, formatMs } from '../core/text.js';
import { boundedWait } from '../core/time/deadline.js';
import type { Channel } from '../ssh/channels/channel.js';
import type { SshTunnel } from '../ssh/tunnel.js';
import { KEEPER_SOURCE } from './keeper-source.js';

const SOURCE = Buffer.from(KEEPER_SOURCE);
const NO_PYTHON = 93;
/** RHEL 8 has its own Python only under the second name. It has nothing that a login shell of any family would expand. */
export const KEEPER_COMMAND =
  `exec sh -c 'for python in python3 /usr/libexec/platform-python; do command -v $python >/dev/null && ` +
  `exec $python -ISc "import sys; exec(sys.stdin.buffer.read(${SOURCE.length}))" tunnelpool-keeper; done; exit ${NO_PYTHON}'`;

/** The keeper's answer is shorter. Whatever a shell's start-up files print before it is skipped. */
const TAIL_CHARACTERS = 2048;

export interface Orders {
  /** Random. It names the keeper's folder, and marks its answer. */
  name: string;
  /** Of this carrier. The first starts the keeper. */
  number: number;
  received: number;
  forMs: number;
  heartbeatMs: number;
  /** The answer to the first carrier. */
  first: Answer | undefined;
}

/** Both are in hex, and mean nothing to us. */
export interface Answer {
  found: boolean;
  folder: string;
  machine: string;
}

function cannotResume({ settings }: SshTunnel, why: string, cure: string, cause?: unknown): TunnelError {
  const message = `resume cannot work here: ${why}. ${cure}, or turn resume off`;
  return hostError(settings, 'config', message, { phase: 'channel', option: 'resume', cause });
}

const ALLOW_COMMANDS = 'Give the account a shell, with no ForceCommand and no command= on its key';

export function openSession(carrier: SshTunnel, signal: AbortSignal | undefined): Promise<Channel> {
  const { settings } = carrier;
  return boundedWait({
    signal,
    defaultMs: settings.deadlines.dialMs,
    late: (ms) =>
      hostError(settings, 'timeout', `no session for the keeper within ${formatMs(ms)}`, {
        phase: 'channel',
      }),
    start: (resolve, reject) =>
      carrier.open('session', (result) => {
        if (!(result instanceof TunnelError)) resolve(result);
        else if (result.retryable || carrier.stopped) reject(result);
        else
          reject(cannotResume(carrier, 'the host refuses a session', 'Set its MaxSessions above 0', result));
      }),
  });
}

/** If the keeper is there, `attached` is called before its first byte, and returns what takes its bytes. */
export function runKeeper(
  carrier: SshTunnel,
  channel: Channel,
  orders: Orders,
  signal: AbortSignal | undefined,
  attached: () => (chunk: Buffer) => void,
): Promise<Answer> {
  const { name, number, received, forMs, heartbeatMs, first } = orders;
  const answerPattern = new RegExp(`${name}:(ready|gone|failed):([0-9a-f]*):([0-9a-f]*)\n`);
  const output = { stdout: '', stderr: '' };
  let take: ((chunk: Buffer) => void) | undefined;
  let exitCode: number | null | undefined;
  const notRun = (what: string): TunnelError => {
    const lastLine = (output.stderr.trim() || output.stdout.trim()).split('\n').at(-1) ?? '';
    const said = lastLine && `, saying "${clip(Buffer.from(lastLine, 'latin1').toString(), 200)}"`;
    return cannotResume(
      carrier,
      `the keeper's command ${what}${said}`,
      `${ALLOW_COMMANDS}, and Python 3.6 or later`,
    );
  };

  return boundedWait({
    signal,
    defaultMs: carrier.settings.deadlines.handshakeMs,
    late: (ms) =>
      carrier.silent
        ? hostError(carrier.settings, 'timeout', 'it fell silent while its keeper started', {
            phase: 'channel',
          })
        : notRun(`gave no answer within ${formatMs(ms)}`),
    start(resolve, reject) {
      let waiting = true;
      channel.onOutput((stream, chunk) => {
        if (take && stream === 'stdout') {
          take(chunk);
          return;
        }
        const text = output[stream] + chunk.toString('latin1');
        output[stream] = text.slice(-TAIL_CHARACTERS);
        const match = waiting && stream === 'stdout' ? answerPattern.exec(text) : null;
        const restBytes = match ? text.length - match.index - match[0].length : 0;
        channel.consumed(chunk.length - restBytes);
        if (!match) return;
        const [, verdict, detail = '', machine = ''] = match;
        if (verdict === 'failed') {
          const cure = "Let the host connect to its own sshd's address and write to /tmp";
          const said = clip(Buffer.from(detail, 'hex').toString());
          reject(cannotResume(carrier, `the keeper failed with ${said}`, cure));
          return;
        }
        if (verdict === 'ready') take = attached();
        resolve({ found: verdict === 'ready', folder: detail, machine });
        take?.(chunk.subarray(chunk.length - restBytes));
      });
      channel.requests.onExit((code) => (exitCode = code));
      channel.onEnd((cause) => {
        if (cause) reject(cause);
        else if (exitCode === NO_PYTHON)
          reject(cannotResume(carrier, 'the host has no python3', 'Install Python 3.6 or later there'));
        else reject(notRun(typeof exitCode === 'number' ? `ended with code ${exitCode}` : 'ended'));
      });
      channel.requests.exec(KEEPER_COMMAND, (refused) => {
        if (refused) reject(cannotResume(carrier, 'the host refuses to run a command', ALLOW_COMMANDS));
      });
      const times = [forMs, heartbeatMs].map(Math.ceil);
      const line = [name, number, received, ...times, first?.folder, first?.machine].join(' ');
      channel.write(Buffer.concat([SOURCE, Buffer.from(`${line}\n`)]), ignore);
      return () => (waiting = false);
    },
  });
}
