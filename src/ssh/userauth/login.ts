// Which credential a login tries next, by what the host has answered so far.
import { runCallback } from '../../core/callback.js';
import { isError, messageOf, quoteThrown } from '../../core/errors.js';
import { clip, printableLines } from '../../core/text.js';
import type { Login, LoginRules, Prompt, Signer } from '../../trust/credentials/logins.js';
import { isTooLong, TOO_LONG } from '../../trust/keys/pasted-text.js';
import type { HostSettings } from '../settings.js';
import type { LoginReply } from '../messages.js';
import { isOpenSsh } from '../quirks.js';
import type { UserauthService } from './service.js';
import { type Exchange, LoginMethods, type Outcome } from './methods.js';

/** A host could ask for one more factor for ever. */
const MAX_FACTORS = 8;
/** What an error quotes of the banners. It is their end, since a link to sign in at follows any legal notice. */
const QUOTED_BANNER_LENGTH = 500;

type Offer = { rules?: LoginRules } & (
  | Login
  | { method: 'publickey'; signer: Signer }
  /** A password that was refused by its own method, and may yet answer a prompt. */
  | { method: 'keyboard-interactive'; spare: () => string }
  /** No credential: it passes only if the host asks nothing. */
  | { method: 'keyboard-interactive'; isEmpty: true }
);
type Try = Exclude<Offer, { signers: unknown }>;

const keyIdOf = (offer: Try): string | undefined =>
  'signer' in offer ? offer.signer.publicBlob.toString('base64') : undefined;

export class LoginExchange {
  /** What a password function threw. */
  passwordFailure: unknown;
  readonly #service: UserauthService;
  readonly #methods: LoginMethods;
  readonly #signal: AbortSignal;
  readonly #untrusted: boolean;
  readonly #pending: Offer[];
  /** What may count again once the host has taken a factor. */
  readonly #setAside: Try[] = [];
  readonly #hasPromptAnswerer: boolean;
  /** Not against ssh's configuration, nor while the host waits for a new password. */
  #mayConverse: boolean;
  readonly #tried: string[] = [];
  /** A host allows few tries, and one key may come from an agent, from a file and with each certificate. */
  readonly #judgedKeys = new Set<string | undefined>();
  /** The passwords, and the answers to whole conversations, that the host has refused since it last took a factor. */
  readonly #refusedAnswers = new Set<string>();
  /** The methods that may come next. Unknown before the first refusal. */
  #accepted: string[] | undefined;
  /** The host lists keyboard-interactive, and has refused it without a question. */
  #hasNoPrompts = false;
  /** Keyboard-interactive has been tried since the host last took a factor. */
  #hasConversed = false;
  /** A password that the host has taken as a factor. It may want that once more, but a prompt never gets it. */
  #takenPassword: Try | undefined;
  #askedCaller = false;
  #refusals = 0;
  #factors = 0;
  #banners = '';

  constructor(service: UserauthService, settings: HostSettings, logins: Login[], signal: AbortSignal) {
    this.#service = service;
    this.#methods = new LoginMethods(service, settings.username, signal);
    this.#signal = signal;
    this.#untrusted = settings.untrusted;
    this.#pending = [...logins];
    this.#hasPromptAnswerer = logins.some(({ method }) => method === 'keyboard-interactive');
    this.#mayConverse = !logins.some(({ rules }) => rules?.noKeyboardInteractive);
    const { onBanner, name: host } = settings;
    service.begin((text) => {
      this.#banners = `${this.#banners}\n${text}`.slice(-QUOTED_BANNER_LENGTH);
      if (onBanner) runCallback('onBanner', () => onBanner(printableLines(text), { host }));
    });
  }

  /** Whether it put a prompt to the caller, called a password function, or had a hardware key sign. */
  get neededPerson(): boolean {
    return this.#askedCaller || this.#methods.usedHardwareKey;
  }

  get refusals(): number {
    return this.#refusals;
  }

  /** Whether the host last listed this method. */
  takes(method: string): boolean {
    return this.#accepted?.includes(method) ?? false;
  }

  /** The end of what the host has had to say, on one line. */
  get banner(): string {
    return this.#banners.replace(/\s+/g, ' ').trim();
  }

  get summary(): string {
    const tried = this.#tried.length > 0 ? `Tried ${this.#tried.join('; ')}` : 'There was nothing to try';
    const accepted = this.#accepted
      ? `. The host asks for ${clip(this.#accepted.join(' or ')) || 'no method'}`
      : '';
    const isRefused = this.#refusals > 0 && this.#factors === 0;
    const cure = isRefused ? '. Check the user name, and that the credential is authorized for it' : '';
    return tried + accepted + cure;
  }

  /** Ends with whether the host let us in. */
  async *run(): Exchange<boolean> {
    // Some hosts need no credential, and take `none` only as the first request. The others list their methods.
    const none = this.#methods.none();
    // OpenSSH answers requests in turn, and ignores one that follows a success. Go's server would hang up.
    const sendsKeyAhead = isOpenSsh(this.#service.serverVersion);
    for (;;) {
      // A key need not wait a round trip for that list. A secret or a question does.
      const mayGoAhead = sendsKeyAhead && this.#pending[0]?.method === 'publickey';
      if (this.#accepted === undefined && !mayGoAhead) {
        const reply = await none;
        if (reply.type === 'success') return true;
        this.#accepted = reply.type === 'failure' ? reply.methods : [];
      }
      const index = this.#pending.findIndex((each) => this.#methodFor(each) !== undefined);
      const [offer] = index < 0 ? [] : this.#pending.splice(index, 1);
      if (!offer) {
        const last = this.#lastResort();
        if (!last) break;
        this.#pending.push(last);
        continue;
      }
      if ('signers' in offer) {
        this.#pending.splice(index, 0, ...(await this.#listSigners(offer)));
      } else if ('signer' in offer ? !this.#judgedKeys.has(keyIdOf(offer)) : !this.#isFutile(offer)) {
        this.#hasConversed ||= this.#methodFor(offer) === 'keyboard-interactive';
        const outcome = yield* this.#present(offer);
        if (outcome.reply?.type === 'success') return true;
        this.#record(offer, index, outcome);
      }
    }

    const untried = this.#pending.filter((offer) => !('spare' in offer));
    for (const method of new Set(untried.map((offer) => offer.method))) {
      this.#tried.push(`${method} (not a method that the host takes)`);
    }
    return false;
  }

  /** What ssh would still try when no credential is left that the host takes.  */
  #lastResort(): Try | undefined {
    const accepted = this.#accepted ?? [];
    // OpenSSH lists the method for PAM's password prompt, and counts a conversation that is broken off as a failure.
    const isHopeful = this.#factors > 0 || accepted.length === 1 || !isOpenSsh(this.#service.serverVersion);
    if (accepted.includes('keyboard-interactive') && isHopeful && this.#mayConverse && !this.#hasConversed) {
      this.#hasConversed = true;
      return { method: 'keyboard-interactive', isEmpty: true };
    }
    const password = accepted.includes('password') ? this.#takenPassword : undefined;
    this.#takenPassword = undefined;
    return password && { ...password, rules: { ...password.rules, keepsToMethod: true, isRetry: true } };
  }

  #record(offer: Try, index: number, { label, reply, prompted }: Outcome): void {
    if (reply?.type !== 'failure') {
      if (reply) this.#mayConverse = false;
      this.#tried.push(reply?.type === 'password-expired' ? `${label} (it has expired)` : label);
      return;
    }
    const wentAhead = this.#accepted === undefined;
    this.#accepted = reply.methods;
    if (reply.partial) {
      this.#tried.push(`${label} (taken, but the host wants more)`);
      this.#takeFactor(offer, reply);
      return;
    }
    this.#refusals++;
    if (wentAhead && !reply.methods.includes(offer.method)) {
      // Its method was not on offer yet. It may be the second factor.
      this.#pending.splice(index, 0, offer);
      return;
    }
    this.#tried.push(label);
    if (prompted === false) this.#hasNoPrompts = true;
    if ('signer' in offer) this.#judgedKeys.add(keyIdOf(offer));
    if ('signer' in offer || ('answer' in offer && prompted === false)) this.#setAside.push(offer);
  }

  /** As in ssh, a key or a prompt that was refused too early may be the next factor, and so may the same method again. */
  #takeFactor(offer: Try, { methods }: LoginReply & { type: 'failure' }): void {
    if ('signer' in offer) this.#judgedKeys.add(keyIdOf(offer));
    if (++this.#factors >= MAX_FACTORS) return;
    this.#hasNoPrompts = this.#hasConversed = false;
    if ('password' in offer && !offer.rules?.isRetry) this.#takenPassword = offer;
    this.#refusedAnswers.clear();
    if ('answer' in offer && methods.includes(offer.method)) this.#pending.push(offer);
    for (const refused of this.#setAside.splice(0)) {
      this.#judgedKeys.delete(keyIdOf(refused));
      (methods.includes(refused.method) ? this.#pending : this.#setAside).push(refused);
    }
  }

  #isFutile(offer: Try): boolean {
    return this.#hasNoPrompts && this.#methodFor(offer) === 'keyboard-interactive';
  }

  /** Many hosts take a password only through keyboard-interactive, and `ssh` users never notice. */
  #mayAnswerPrompt({ method, rules }: Offer): boolean {
    return method === 'password' && !this.#hasPromptAnswerer && !rules?.keepsToMethod;
  }

  #methodFor(offer: Offer): string | undefined {
    if (this.#accepted?.includes(offer.method) ?? true) return offer.method;
    return this.#mayAnswerPrompt(offer)
      ? this.#accepted?.find((each) => each === 'keyboard-interactive')
      : undefined;
  }

  async #listSigners(login: Login & { method: 'publickey' }): Promise<Offer[]> {
    try {
      const signers = await login.signers(this.#signal, this.#service.proof);
      return signers.map((signer) => ({ method: 'publickey', signer, rules: login.rules }));
    } catch (error) {
      this.#signal.throwIfAborted();
      this.#tried.push(messageOf(error));
      return [];
    }
  }

  async *#present(offer: Try): Exchange<Outcome> {
    // Without the await, Bun 1.3 hands the promise itself to `yield*`.
    if ('signer' in offer) return await this.#methods.key(offer.signer, offer.rules);
    if ('isEmpty' in offer) return yield* this.#methods.withoutAnswers();
    if ('spare' in offer) return yield* this.#methods.passwordAtPrompt(offer.spare());
    return yield* 'answer' in offer ? this.#presentAnswers(offer) : this.#presentPassword(offer);
  }

  async *#presentAnswers(offer: Login & { method: 'keyboard-interactive' }): Exchange<Outcome> {
    const given: unknown[] = [];
    const answer = async (prompts: Prompt[]): Promise<unknown> => {
      this.#askedCaller = true;
      const answers = await offer.answer(prompts);
      given.push(answers);
      return answers;
    };
    const outcome = yield* this.#methods.converse(offer.method, answer, offer.rules?.devices);
    if (!isRefusal(outcome)) return outcome;
    // A repeat shows only once the host has asked, and not every host lets a conversation be broken off.
    const id = JSON.stringify(given);
    if (this.#refusedAnswers.has(id)) this.#dropRetries(offer.method);
    this.#refusedAnswers.add(id);
    return outcome;
  }

  async *#presentPassword(offer: Login & { method: 'password' }): Exchange<Outcome> {
    const given = offer.password;
    this.#askedCaller ||= typeof given !== 'string';
    const password = typeof given === 'string' ? given : yield () => outcomeOf(given);
    if (typeof password !== 'string') {
      if (isError(password)) this.passwordFailure = password.cause;
      this.#dropRetries(offer.method);
      const problem = isError(password)
        ? `failed: ${quoteThrown(password.cause, this.#untrusted)}`
        : 'gave no string';
      return { label: `password (its function ${problem})` };
    }
    if (isTooLong(password)) return { label: `password (not sent: it ${TOO_LONG})` };
    if (this.#methodFor(offer) !== 'password') return yield* this.#methods.passwordAtPrompt(password);
    const id = JSON.stringify(password);
    if (offer.rules?.isRetry && this.#refusedAnswers.has(id)) {
      this.#dropRetries(offer.method);
      return { label: 'password (the same one, which was not sent again)' };
    }
    const outcome = yield* this.#methods.password(password, offer.rules?.askNewPassword);
    if (!isRefusal(outcome)) return outcome;
    this.#refusedAnswers.add(id);
    // Some hosts list the method and refuse it. OpenSSH puts both methods to one judge, which would count two failures.
    if (this.#mayAnswerPrompt(offer) && !isOpenSsh(this.#service.serverVersion)) {
      // This goes last, so that it uses up no other credential's try.
      this.#pending.push({ method: 'keyboard-interactive', spare: () => password });
    }
    return outcome;
  }

  /** Retries are for a person who mistypes. A program that repeats itself would only get its account locked. */
  #dropRetries(method: string): void {
    const kept = this.#pending.filter((offer) => offer.method !== method || !offer.rules?.isRetry);
    this.#pending.splice(0, Infinity, ...kept);
  }
}

function isRefusal({ reply }: Outcome): boolean {
  return reply?.type === 'failure' && !reply.partial;
}

/** What a caller's function gives, or an Error if it throws. */
async function outcomeOf(call: () => unknown): Promise<unknown> {
  try {
    return await call();
  } catch (cause) {
    return new Error('the function threw', { cause });
  }
}
