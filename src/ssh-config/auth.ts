// The credentials that ssh would try, in its order and under its rules.
import { onAbort } from '../core/abort.js';
import { messageOf, TunnelError } from '../core/errors.js';
import { type AuthFunction, type Credential, type LoginRules, RULES } from '../trust/credentials/logins.js';
import { identitiesOf } from './identities.js';
import type { Context, ResolveHostOptions } from './options.js';
import { isOn, minRsaBitsOf, type SshSettings, valueOf } from './ssh-settings.js';

/** Those of ssh's default methods that we have, in its order. */
const METHODS = 'publickey,keyboard-interactive,password';
const USUAL_PROMPTS = 3;
/** No host allows more tries. */
const MAX_PROMPTS = 100;

type Ask = (
  prompt: Omit<Parameters<NonNullable<Context['askPrompt']>>[0], 'host' | 'signal'>,
) => Promise<string>;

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
    noKeyboardInteractive:
      isOn(settings, 'batchmode') ||
      !isOn(settings, 'kbdinteractiveauthentication', true) ||
      !(valueOf(settings, 'preferredauthentications') ?? METHODS).includes('keyboard-interactive'),
  };
}

async function askNewPassword(ask: Ask, notice: string): Promise<string> {
  for (let tries = 0; tries < USUAL_PROMPTS; tries++) {
    const instructions = tries === 0 ? notice : 'The two differ.';
    const answer = await ask({ prompt: 'New password: ', echo: false, instructions });
    if (!answer || answer === (await ask({ prompt: 'New password again: ', echo: false }))) return answer;
  }
  return '';
}

function prompting(method: string, settings: SshSettings, ask: Ask): Credential | undefined {
  if (method === 'password' && isOn(settings, 'passwordauthentication', true)) {
    const prompt = `Password for ${settings.get('user')?.[0] ?? 'the user'}: `;
    return { password: () => ask({ prompt, echo: false }) };
  }
  if (method !== 'keyboard-interactive' || !isOn(settings, 'kbdinteractiveauthentication', true))
    return undefined;
  return {
    async keyboardInteractive(prompts) {
      const replies: string[] = [];
      for (const prompt of prompts) replies.push(await ask(prompt));
      return replies;
    },
  };
}

/** What one reading of the configuration says of logging in. Listing them asks for nothing but passphrases. */
function credentialsOf(
  settings: SshSettings,
  context: Context,
): (host: string, signal: AbortSignal) => Promise<Credential[]> {
  const { askPassphrase, askPrompt } = isOn(settings, 'batchmode') ? ({} as ResolveHostOptions) : context;
  const methods = new Set((valueOf(settings, 'preferredauthentications') ?? METHODS).split(','));
  const tries = Math.min(Number(valueOf(settings, 'numberofpasswordprompts') ?? USUAL_PROMPTS), MAX_PROMPTS);
  if (!isOn(settings, 'pubkeyauthentication', true)) methods.delete('publickey');
  const keys = methods.has('publickey') && identitiesOf(settings, askPassphrase, context.onWarning);

  return async (host, signal) => {
    const ask: Ask | undefined = askPrompt && ((prompt) => askPrompt({ host, ...prompt, signal }));
    const credentials: Credential[] = [];
    for (const method of methods) {
      if (method === 'publickey' && keys) credentials.push(...(await keys(signal)));
      const prompted = ask && prompting(method, settings, ask);
      if (prompted) credentials.push(...Array.from({ length: tries }, () => prompted));
    }
    const rules = { ...rulesOf(settings), askNewPassword: ask && askNewPassword.bind(undefined, ask) };
    return credentials.map((credential, index) => ({
      ...credential,
      [RULES]: { ...rules, isRetry: credential === credentials[index - 1] },
    }));
  };
}

/** After a refused login it calls `readAgain`, as a restarted ssh would run a `Match exec` that renews a certificate. */
export async function authOf(
  settings: SshSettings,
  readAgain: (signal: AbortSignal) => Promise<SshSettings>,
  context: Context,
): Promise<AuthFunction> {
  let credentials = credentialsOf(settings, context);
  let wasRefused = false;
  // Passphrases are asked for now, where no attempt's deadline runs.
  await credentials('', context.signal ?? new AbortController().signal);

  return async ({ host, signal }) => {
    if (wasRefused) {
      try {
        credentials = credentialsOf(await readAgain(signal), context);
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
    return credentials(host, signal);
  };
}
