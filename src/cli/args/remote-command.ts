// ssh takes every word after the destination as a command. Here such a word may be another destination.
import { maskPassword } from '../../core/address.js';
import { sshSettings } from '../../ssh-config/index.js';
import { UsageError } from './usage-error.js';

/** What autossh's manual advises in place of -N. */
const SLEEP = /^((\/usr)?\/bin\/)?sleep +(\d+(\.\d+)?[smhd]?|inf(inity)?)$/;
const NO_HOST_NAME = /^[^@]*(\s|^[.~]*\/)/;
/** Valid host names that are far more likely to be a command or its argument. */
const COMMAND_WORD =
  /^(\d+|sleep|cat|tail|read|true|false|yes|exit|echo|date|uptime|hostname|whoami|ls|top|watch|ping|while|exec|sudo|nohup|sh|bash|zsh|screen|tmux)$/;

function refusal(word: string): string {
  return `"${maskPassword(word)}" is no destination, and tunnelpool runs no remote command. Leave the command out`;
}

/** Splits off a final `sleep N`, which does nothing but hold ssh's session open. */
export function splitSleep(words: string[]): { destinations: string[]; sleep?: string } {
  for (const start of [words.length - 1, words.length - 2]) {
    const sleep = words.slice(start).join(' ');
    if (start > 0 && SLEEP.test(sleep)) return { destinations: words.slice(0, start), sleep };
  }
  return { destinations: words };
}

/** Refuses a word after the first that no host could be named. */
export function checkDestinationWords(destinations: string[]): void {
  const command = destinations.slice(1).find((word) => NO_HOST_NAME.test(word));
  if (command !== undefined) throw new UsageError(refusal(command));
  const repeated = destinations.find((word, index) => destinations.indexOf(word) < index);
  if (repeated !== undefined) throw new UsageError(`${maskPassword(repeated)} is given twice`);
}

/** Refuses a word after the first that looks like a command, unless ssh's configuration gives it a HostName. */
export async function checkNoCommand(
  destinations: string[],
  configFile: string | undefined,
  signal: AbortSignal,
): Promise<void> {
  for (const word of destinations.slice(1).filter((each) => COMMAND_WORD.test(each))) {
    // ssh rewrites a number as an IP address, so the word itself is nothing to compare with.
    const [configured, plain] = await Promise.all(
      [configFile, 'none'].map((file) =>
        sshSettings(word, { configFile: file, signal }).then(
          (settings) => settings.get('hostname')?.[0],
          () => undefined,
        ),
      ),
    );
    if (configured === plain)
      throw new UsageError(`${refusal(word)}, or write ssh://${word} if it is a host`);
  }
}
