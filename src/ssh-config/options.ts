import type { SshSettings, SshSettingsOptions } from './ssh-settings.js';

/** The key under which a question of `askPrompt` has its prompt in ssh's words, which an SSH_ASKPASS script may match. */
export const SSH_WORDING = Symbol('the prompt as ssh words it');

/** What the command knows of its process, and a library cannot. */
export interface Surroundings {
  /** A ProxyCommand may prompt on the terminal. */
  sharesTerminal?: boolean;
  /** Why there is no `askPrompt`. */
  whyNoPrompt?: string;
}

export interface ResolveHostOptions extends SshSettingsOptions {
  /** Asked once for an encrypted key that the agent does not hold. An empty answer skips the key. */
  askPassphrase?: (file: string) => Promise<string>;
  /** Answers a prompt for a password or a code. `signal` aborts with the attempt. */
  askPrompt?: (question: {
    host: string;
    prompt: string;
    echo: boolean;
    /** The host's title and text for a round of prompts, with the first of them. */
    name?: string;
    instructions?: string;
    signal: AbortSignal;
  }) => Promise<string>;
  /** Hears, once each, of a key that was skipped and of a setting that has no effect. */
  onWarning?: (message: string) => void;
  /** Called wherever `ssh -G` would be, first for the destination itself. Default: `sshSettings`. */
  readSettings?: (destination: string, options: SshSettingsOptions) => Promise<SshSettings>;
}

/** The options once they are checked, with their defaults. */
export type Context = ResolveHostOptions &
  Surroundings &
  Required<Pick<ResolveHostOptions, 'readSettings' | 'onWarning'>> & {
    /** What the installed ssh does with no configuration. It is asked once, however many hops there are. */
    readDefaults: () => Promise<SshSettings>;
  };
