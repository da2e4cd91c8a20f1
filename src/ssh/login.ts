// The login exchange of RFC 4252 and RFC 4256.
import { messageOf } from '../core/errors.js';
import { clip } from '../core/text.js';
import { encode, encodeMessage, type Field } from '../trust/encoding.js';
import type { Login, RsaAlgorithm, Signer } from '../trust/logins.js';
import type { Opening } from './opening.js';
import type { LoginReply } from './ssh2-internals.js';

const USERAUTH_REQUEST = 50;
const USERAUTH_INFO_RESPONSE = 61;
/** Each round that asks the caller has a deadline of its own, so their number needs a limit too. */
const MAX_PROMPT_ROUNDS = 8;

type Prompts = { prompt: string; echo: boolean }[];
/** Puts the host's prompts to the caller. */
export type Question = () => string[] | Promise<string[]>;
/** Yields where the caller must be asked, since that wait has another deadline. */
type Exchange<Result> = AsyncGenerator<Question, Result, unknown>;
type Offer = Login | { method: 'publickey'; signer: Signer };
interface Outcome {
  label: string;
  /** Missing if the offer could not be carried through. */
  reply?: LoginReply;
}

export class LoginExchange {
  readonly #opening: Opening;
  readonly #username: string;
  readonly #signal: AbortSignal;
  readonly #pending: Offer[];
  /** Many hosts take a password only through keyboard-interactive, and `ssh` users never notice. */
  readonly #passwordAnswersPrompts: boolean;
  readonly #tried: string[] = [];
  /** The methods that may come next. Unknown before the first refusal: asking would cost a round trip. */
  #accepted: string[] | undefined;
  #refusals = 0;

  constructor(opening: Opening, username: string, logins: Login[], signal: AbortSignal) {
    this.#opening = opening;
    this.#username = username;
    this.#signal = signal;
    this.#pending = [...logins];
    this.#passwordAnswersPrompts = !logins.some(({ method }) => method === 'keyboard-interactive');
  }

  get refusals(): number {
    return this.#refusals;
  }

  get story(): string {
    const tried = this.#tried.length > 0 ? `Tried ${this.#tried.join('; ')}` : 'There was nothing to try';
    const accepted = this.#accepted
      ? `. The host accepts ${clip(this.#accepted.join(', ')) || 'nothing'}`
      : '';
    return tried + accepted;
  }

  /** Ends with whether the host let us in. */
  async *run(): Exchange<boolean> {
    for (;;) {
      const index = this.#pending.findIndex((each) => this.#methodFor(each) !== undefined);
      const [offer] = index < 0 ? [] : this.#pending.splice(index, 1);
      if (!offer) break;
      if ('signers' in offer) {
        this.#pending.splice(index, 0, ...(await this.#listSigners(offer)));
        continue;
      }
      const blind = this.#accepted === undefined;
      const { label, reply } = yield* this.#present(offer);
      if (reply?.type === 'success') return true;
      if (reply?.type !== 'failure') {
        this.#tried.push(reply?.type === 'password-expired' ? `${label} (it has expired)` : label);
        continue;
      }
      this.#accepted = reply.methods;
      // Its method was not on offer yet. It may be the second factor.
      if (blind && !reply.partial && !reply.methods.includes(offer.method))
        this.#pending.splice(index, 0, offer);
      else this.#tried.push(reply.partial ? `${label} (taken, but the host wants more)` : label);
      if (!reply.partial) this.#refusals++;
    }

    if (this.#accepted === undefined) {
      const reply = await this.#request('none');
      if (reply.type === 'success') return true;
      if (reply.type === 'failure') this.#accepted = reply.methods;
    }
    for (const method of new Set(this.#pending.map((offer) => offer.method))) {
      this.#tried.push(`${method} (not a method that the host takes)`);
    }
    return false;
  }

  #methodFor({ method }: Offer): string | undefined {
    if (this.#accepted?.includes(method) ?? true) return method;
    const prompted = method === 'password' && this.#passwordAnswersPrompts;
    return prompted ? this.#accepted?.find((each) => each === 'keyboard-interactive') : undefined;
  }

  async #listSigners(login: Login & { method: 'publickey' }): Promise<Offer[]> {
    try {
      return (await login.signers(this.#signal)).map((signer) => ({ method: 'publickey', signer }));
    } catch (error) {
      this.#signal.throwIfAborted();
      this.#tried.push(messageOf(error));
      return [];
    }
  }

  async *#present(offer: Exclude<Offer, { signers: unknown }>): Exchange<Outcome> {
    if (offer.method === 'publickey') return this.#presentKey(offer.signer);
    if (offer.method === 'keyboard-interactive') {
      return yield* this.#converse(offer.method, (prompts) => offer.answer(prompts));
    }
    if (this.#methodFor(offer) === 'password') {
      return { label: 'password', reply: await this.#request('password', false, offer.password) };
    }
    const once = [offer.password];
    return yield* this.#converse('password, through keyboard-interactive', ([first]) =>
      first && !first.echo && /password/i.test(first.prompt) ? once.splice(0) : [],
    );
  }

  async #presentKey(signer: Signer): Promise<Outcome> {
    const { label, keyType, publicBlob } = signer;
    const rsa = keyType.startsWith('ssh-rsa') ? await this.#rsaAlgorithm() : undefined;
    const algorithm = rsa ? keyType.replace('ssh-rsa', rsa) : keyType;
    if (signer.askFirst) {
      const reply = await this.#request('publickey', false, algorithm, publicBlob);
      if (reply.type !== 'key-ok') return { label, reply };
    }
    const request = this.#encodeRequest('publickey', true, algorithm, publicBlob);
    let signature: Buffer;
    try {
      const signed = Buffer.concat([encode(this.#opening.sessionId), request]);
      signature = await signer.sign(signed, rsa ?? 'rsa-sha2-512', this.#signal);
    } catch (error) {
      this.#signal.throwIfAborted();
      return { label: `${label} (could not sign: ${messageOf(error)})` };
    }
    const reply = await this.#opening.requestLogin('publickey', Buffer.concat([request, encode(signature)]));
    return { label, reply };
  }

  async #rsaAlgorithm(): Promise<RsaAlgorithm> {
    const offered = await this.#opening.signatureAlgorithms;
    return (['rsa-sha2-512', 'rsa-sha2-256'] as const).find((name) => offered.includes(name)) ?? 'ssh-rsa';
  }

  async *#converse(label: string, answer: (prompts: Prompts) => ReturnType<Question>): Exchange<Outcome> {
    const method = 'keyboard-interactive';
    let reply = await this.#request(method, '', '');
    for (let rounds = 0; reply.type === 'prompts';) {
      const { prompts } = reply;
      if (prompts.length > 0 && ++rounds > MAX_PROMPT_ROUNDS) {
        return { label: `${label} (the host asked more than ${MAX_PROMPT_ROUNDS} times)` };
      }
      const answers = prompts.length === 0 ? [] : yield () => answer(prompts);
      if (!isStrings(answers) || answers.length !== prompts.length) {
        const asked = clip(prompts.map(({ prompt }) => `"${prompt.trim()}"`).join(', '));
        return { label: `${label} (it needs one string for each prompt: ${asked})` };
      }
      const response = encodeMessage(USERAUTH_INFO_RESPONSE, answers.length, ...answers);
      reply = await this.#opening.requestLogin(method, response);
    }
    return { label, reply };
  }

  #encodeRequest(method: string, ...fields: Field[]): Buffer {
    return encodeMessage(USERAUTH_REQUEST, this.#username, 'ssh-connection', method, ...fields);
  }

  #request(method: string, ...fields: Field[]): Promise<LoginReply> {
    return this.#opening.requestLogin(method, this.#encodeRequest(method, ...fields));
  }
}

function isStrings(value: unknown): value is string[] {
  return Array.isArray(value) && value.every((item) => typeof item === 'string');
}
