// The credentials that ssh would try, in its order and under its rules.
import { onAbort } from '../core/abort.js';
import { ignore } from '../core/callback.js';
import { messageOf, TunnelError } from '../core/errors.js';
import {
  type AuthFunction,
  type Credential,
  type LoginRules,
  RULES,
  WITHHELD,
} from '../trust/credentials/logins.js';
import { identitiesOf } from './identities.js';
import { type Context, type ResolveHostOptions, SSH_WORDING } from './options.js';
import { isOn, minRsaBitsOf, type SshSettings, valueOf } from './ssh-settings.js';

/** Those of ssh's default methods that we have, in its order. */
const METHODS = 'publickey,keyboard-interactive,password';
const USUAL_PROMPTS = 3;
/** No host allows more tries. */
const MAX_PROMPTS = 100;

type Ask = (
  prompt: Omit<Parameters<NonNullable<Context['askPrompt']>>[0], 'host' | 'signal'>,
  wording: string,
) => Promise<string>;

export interface KeyFiles {
  /** Those that the installed ssh tries where none is named. */
  defaults: readonly string[];
  /** A ProxyCommand runs first, and may write them. */
  mayComeLater: boolean;
}

const SWITCHES = {
  password: 'PasswordAuthentication',
  'keyboard-interactive': 'KbdInteractiveAuthentication',
};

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

async function askNewPassword(ask: Ask, account: string, notice: string): Promise<string> {
  const [first, again] = [`Enter ${account}'s new password: `, `Retype ${account}'s new password: `];
  for (let tries = 0; tries < USUAL_PROMPTS; tries++) {
    const instructions = tries === 0 ? notice : 'The two differ.';
    const answer = await ask({ prompt: 'New password: ', echo: false, instructions }, first);
    if (!answer || answer === (await ask({ prompt: 'New password again: ', echo: false }, again)))
      return answer;
  }
  return '';
}

function prompting(method: string, user: string, account: string, ask: Ask): Credential {
  if (method === 'password')
    return {
      password: () => ask({ prompt: `Password for ${user}: `, echo: false }, `${account}'s password: `),
    };
  return {
    async keyboardInteractive(prompts) {
      const replies: string[] = [];
      for (const prompt of prompts) replies.push(await ask(prompt, `(${account}) ${prompt.prompt}`));
      return replies;
    },
  };
}

/** What one reading of the configuration says of logging in. Listing them asks for nothing but passphrases. */
function credentialsOf(
  settings: SshSettings,
  keyFiles: KeyFiles,
  context: Context,
): (host: string, signal: AbortSignal, warn: Context['onWarning']) => Promise<Credential[]> {
  const isBatch = isOn(settings, 'batchmode');
  const { askPassphrase, askPrompt } = isBatch ? ({} as ResolveHostOptions) : context;
  const methods = new Set((valueOf(settings, 'preferredauthentications') ?? METHODS).split(','));
  const tries = Math.min(Number(valueOf(settings, 'numberofpasswordprompts') ?? USUAL_PROMPTS), MAX_PROMPTS);
  if (!isOn(settings, 'pubkeyauthentication', true)) methods.delete('publickey');
  const keys = methods.has('publickey') && identitiesOf(settings, keyFiles.defaults, askPassphrase);
  const user = settings.get('user')?.[0] ?? 'the user';
  const account = `${user}@${valueOf(settings, 'hostkeyalias') ?? valueOf(settings, 'hostname')}`;

  const withheld = new Map<string, string>();
  for (const [method, keyword] of Object.entries(SWITCHES)) {
    if (!isOn(settings, keyword.toLowerCase(), true)) withheld.set(method, `${keyword} is off`);
    else if (!methods.has(method)) withheld.set(method, `PreferredAuthentications lacks ${method}`);
    else if (tries === 0) withheld.set(method, 'NumberOfPasswordPrompts is 0');
    else if (isBatch) withheld.set(method, 'BatchMode is on');
    else if (!askPrompt) withheld.set(method, context.whyNoPrompt ?? 'resolveHost was given no askPrompt');
  }

  return async (host, signal, warn) => {
    const ask: Ask | undefined =
      askPrompt &&
      ((prompt, wording) => askPrompt({ host, ...prompt, signal, ...{ [SSH_WORDING]: wording } }));
    const credentials: Credential[] = [];
    for (const method of methods) {
      if (method === 'publickey' && keys) credentials.push(...(await keys(signal, warn)));
      if (!ask || !Object.hasOwn(SWITCHES, method) || withheld.has(method)) continue;
      credentials.push(...Array<Credential>(tries).fill(prompting(method, user, account, ask)));
    }
    const rules = {
      ...rulesOf(settings),
      askNewPassword: ask && askNewPassword.bind(undefined, ask, account),
    };
    const ruled = credentials.map((credential, index) => ({
      ...credential,
      [RULES]: { ...rules, isRetry: credential === credentials[index - 1] },
    }));
    return Object.assign(ruled, { [WITHHELD]: withheld });
  };
}

/** After a refused login it calls `readAgain`, as a restarted ssh would run a `Match exec` that renews a certificate. */
export async function authOf(
  settings: SshSettings,
  readAgain: (signal: AbortSignal) => Promise<SshSettings>,
  keyFiles: KeyFiles,
  context: Context,
): Promise<AuthFunction> {
  let credentials = credentialsOf(settings, keyFiles, context);
  let wasRefused = false;
  // Passphrases are asked for now, where no attempt's deadline runs.
  const warn = keyFiles.mayComeLater ? ignore : context.onWarning;
  await credentials('', context.signal ?? new AbortController().signal, warn);

  return async ({ host, signal }) => {
    if (wasRefused) {
      try {
        credentials = credentialsOf(await readAgain(signal), keyFiles, context);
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
    return credentials(host, signal, context.onWarning);
  };
}
