// The credentials that ssh would try, in its order and under its rules.
import { onAbort } from '../core/abort.js';
import { messageOf, TunnelError } from '../core/errors.js';
import { type AuthFunction, type Credential, type LoginRules, RULES } from '../trust/credentials/logins.js';
import { Identities } from './identities.js';
import type { ResolveHostOptions } from './options.js';
import { isOn, minRsaBitsOf, type SshSettings, valueOf } from './ssh-settings.js';

/** Those of ssh's default methods that we have, in its order. */
const METHODS = 'publickey,keyboard-interactive,password';
const USUAL_PROMPTS = 3;
/** No host allows more tries. */
const MAX_PROMPTS = 100;

type Context = ResolveHostOptions & Required<Pick<ResolveHostOptions, 'onWarning'>>;

function rulesOf(settings: SshSettings): LoginRules {
  // The second is its name before OpenSSH 8.5.
  const algorithms =
    valueOf(settings, 'pubkeyacceptedalgorithms') ?? valueOf(settings, 'pubkeyacceptedkeytypes');
  return {
    minRsaBits: minRsaBitsOf(settings),
    keyAlgorithms: algorithms?.split(','),
    unbound: valueOf(settings, 'pubkeyauthentication') === 'unbound',
    devices: valueOf(settings, 'kbdinteractivedevices'),
    keepsToMethod: true,
  };
}

/** What one reading of the configuration says of logging in. */
class Credentials {
  readonly identities: Identities | undefined;
  readonly #settings: SshSettings;
  readonly #methods: Set<string>;
  readonly #askPrompt: ResolveHostOptions['askPrompt'];

  constructor(settings: SshSettings, context: Context) {
    const { askPassphrase, askPrompt } = isOn(settings, 'batchmode') ? ({} as ResolveHostOptions) : context;
    this.#settings = settings;
    this.#askPrompt = askPrompt;
    this.#methods = new Set((valueOf(settings, 'preferredauthentications') ?? METHODS).split(','));
    if (this.#methods.has('publickey') && isOn(settings, 'pubkeyauthentication', true)) {
      this.identities = new Identities(settings, askPassphrase, context.onWarning);
    }
  }

  async list(host: string, signal: AbortSignal): Promise<Credential[]> {
    const tries = Math.min(
      Number(valueOf(this.#settings, 'numberofpasswordprompts') ?? USUAL_PROMPTS),
      MAX_PROMPTS,
    );
    const credentials: Credential[] = [];
    for (const method of this.#methods) {
      if (method === 'publickey') credentials.push(...((await this.identities?.credentials(signal)) ?? []));
      const prompting = this.#prompting(method, host, signal);
      if (prompting) credentials.push(...Array.from({ length: tries }, () => prompting));
    }
    const rules = {
      ...rulesOf(this.#settings),
      askNewPassword: (notice: string) => this.#askNewPassword(notice, host, signal),
    };
    return credentials.map((credential, index) => ({
      ...credential,
      [RULES]: { ...rules, isRetry: credential === credentials[index - 1] },
    }));
  }

  async #askNewPassword(notice: string, host: string, signal: AbortSignal): Promise<string> {
    const ask = async (prompt: string, instructions?: string): Promise<string> =>
      (await this.#askPrompt?.({ host, prompt, echo: false, instructions, signal })) ?? '';
    for (let tries = 0; tries < USUAL_PROMPTS; tries++) {
      const answer = await ask('New password: ', tries === 0 ? notice : 'The two differ.');
      if (answer === '' || answer === (await ask('New password again: '))) return answer;
    }
    return '';
  }

  #prompting(method: string, host: string, signal: AbortSignal): Credential | undefined {
    const [settings, askPrompt] = [this.#settings, this.#askPrompt];
    if (!askPrompt) return undefined;
    if (method === 'password' && isOn(settings, 'passwordauthentication', true)) {
      const prompt = `Password for ${settings.get('user')?.[0] ?? 'the user'}: `;
      return { password: () => askPrompt({ host, prompt, echo: false, signal }) };
    }
    if (method !== 'keyboard-interactive' || !isOn(settings, 'kbdinteractiveauthentication', true))
      return undefined;
    return {
      async keyboardInteractive(prompts) {
        const replies: string[] = [];
        for (const prompt of prompts) replies.push(await askPrompt({ host, ...prompt, signal }));
        return replies;
      },
    };
  }
}

/** After a refused login it calls `readAgain`, as a restarted ssh would run a `Match exec` that renews a certificate. */
export async function authOf(
  settings: SshSettings,
  readAgain: (signal: AbortSignal) => Promise<SshSettings>,
  context: Context,
): Promise<AuthFunction> {
  let credentials = new Credentials(settings, context);
  let wasRefused = false;
  // Passphrases are asked for now, where no attempt's deadline runs.
  await credentials.identities?.credentials(context.signal);

  return async ({ host, signal }) => {
    if (wasRefused) {
      try {
        credentials = new Credentials(await readAgain(signal), context);
        wasRefused = false;
      } catch (error) {
        signal.throwIfAborted();
        // A file that is being edited must not end a host's attempts for good.
        context.onWarning(`the earlier configuration stays in use. ${messageOf(error)}`);
      }
    }
    // The signal aborts with the error of an attempt that fails.
    onAbort(signal, () => {
      wasRefused ||= signal.reason instanceof TunnelError && signal.reason.reason === 'auth';
    });
    return credentials.list(host, signal);
  };
}
