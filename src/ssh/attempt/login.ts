// The login exchange of RFC 4252 and RFC 4256.
import { messageOf } from '../../core/errors.js';
import { clip } from '../../core/text.js';
import { encode, encodeMessage, type Field } from '../../core/encoding.js';
import type { Login, RsaAlgorithm, Signer } from '../../trust/credentials/logins.js';
import type { Handshake } from '../transport/handshake.js';
import type { LoginReply } from '../transport/ssh2-internals.js';

const USERAUTH_REQUEST = 50;
const USERAUTH_INFO_RESPONSE = 61;
/** Each round that asks the caller has a deadline of its own, so their number needs a limit too. */
const MAX_PROMPT_ROUNDS = 8;

type Prompts = { prompt: string; echo: boolean }[];
/** Puts the host's prompts to the caller. */
export type Question = () => unknown;
/** Yields where the caller must be asked, since that wait has another deadline. */
type Exchange<Result> = AsyncGenerator<Question, Result, unknown>;
type Offer = Login | { method: 'publickey'; signer: Signer };
interface Outcome {
  label: string;
  /** Missing if the offer could not be carried through. */
  reply?: LoginReply;
}

export class LoginExchange {
  /** What a password function threw. */
  passwordFailure: unknown;
  /** Whether it put a prompt to the caller, called a password function, or had a hardware key sign. */
  neededPerson = false;
  readonly #handshake: Handshake;
  readonly #username: string;
  readonly #signal: AbortSignal;
  readonly #pending: Offer[];
  /** Many hosts take a password only through keyboard-interactive, and `ssh` users never notice. */
  readonly #passwordAnswersPrompts: boolean;
  readonly #tried: string[] = [];
  /** A host allows few tries, and one key may come from an agent, from a file and with each certificate. */
  readonly #judgedKeys = new Set<string>();
  /** The methods that may come next. Unknown before the first refusal: asking would cost a round trip. */
  #accepted: string[] | undefined;
  #refusals = 0;

  constructor(handshake: Handshake, username: string, logins: Login[], signal: AbortSignal) {
    this.#handshake = handshake;
    this.#username = username;
    this.#signal = signal;
    this.#pending = [...logins];
    this.#passwordAnswersPrompts = !logins.some(({ method }) => method === 'keyboard-interactive');
  }

  get refusals(): number {
    return this.#refusals;
  }

  get summary(): string {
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
      const keyId = 'signer' in offer ? offer.signer.publicBlob.toString('base64') : undefined;
      if (keyId !== undefined && this.#judgedKeys.has(keyId)) continue;
      const blind = this.#accepted === undefined;
      // Nobody should be asked for a password that the host will not take.
      if (blind && offer.method === 'password' && typeof offer.password === 'function') {
        if (await this.#tryNone()) return true;
        this.#pending.splice(index, 0, offer);
        continue;
      }
      const { label, reply } = yield* this.#present(offer);
      if (reply?.type === 'success') return true;
      if (reply?.type !== 'failure') {
        this.#tried.push(reply?.type === 'password-expired' ? `${label} (it has expired)` : label);
        continue;
      }
      this.#accepted = reply.methods;
      if (!reply.partial) this.#refusals++;
      if (blind && !reply.partial && !reply.methods.includes(offer.method)) {
        // Its method was not on offer yet. It may be the second factor.
        this.#pending.splice(index, 0, offer);
        continue;
      }
      if (keyId !== undefined) this.#judgedKeys.add(keyId);
      this.#tried.push(reply.partial ? `${label} (taken, but the host wants more)` : label);
    }

    if (this.#accepted === undefined && (await this.#tryNone())) return true;
    for (const method of new Set(this.#pending.map((offer) => offer.method))) {
      this.#tried.push(`${method} (not a method that the host takes)`);
    }
    return false;
  }

  /** Some hosts need no credential. The others answer with the methods that they take. */
  async #tryNone(): Promise<boolean> {
    const reply = await this.#request('none');
    this.#accepted = reply.type === 'failure' ? reply.methods : [];
    return reply.type === 'success';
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
      return yield* this.#converse(offer.method, (prompts) => {
        this.neededPerson = true;
        return offer.answer(prompts);
      });
    }
    const given = offer.password;
    this.neededPerson ||= typeof given !== 'string';
    const password = typeof given === 'string' ? given : yield () => outcomeOf(given);
    if (typeof password !== 'string') {
      if (password instanceof Error) this.passwordFailure = password.cause;
      const problem = password instanceof Error ? `failed: ${password.message}` : 'gave no string';
      return { label: `password (its function ${problem})` };
    }
    if (this.#methodFor(offer) === 'password') {
      return { label: 'password', reply: await this.#request('password', false, password) };
    }
    const once = [password];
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
    this.neededPerson ||= keyType.startsWith('sk-');
    let signature: Buffer;
    try {
      const signed = Buffer.concat([encode(this.#handshake.sessionId), request]);
      signature = await signer.sign(signed, rsa ?? 'rsa-sha2-512', this.#signal);
    } catch (error) {
      this.#signal.throwIfAborted();
      return { label: `${label} (could not sign: ${messageOf(error)})` };
    }
    const reply = await this.#handshake.requestLogin(
      'publickey',
      Buffer.concat([request, encode(signature)]),
    );
    return { label, reply };
  }

  async #rsaAlgorithm(): Promise<RsaAlgorithm> {
    const offered = await this.#handshake.signatureAlgorithms;
    return (['rsa-sha2-512', 'rsa-sha2-256'] as const).find((name) => offered.includes(name)) ?? 'ssh-rsa';
  }

  async *#converse(label: string, answer: (prompts: Prompts) => unknown): Exchange<Outcome> {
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
      reply = await this.#handshake.requestLogin(method, response);
    }
    return { label, reply };
  }

  #encodeRequest(method: string, ...fields: Field[]): Buffer {
    return encodeMessage(USERAUTH_REQUEST, this.#username, 'ssh-connection', method, ...fields);
  }

  #request(method: string, ...fields: Field[]): Promise<LoginReply> {
    return this.#handshake.requestLogin(method, this.#encodeRequest(method, ...fields));
  }
}

/** What a caller's function gives, or an Error if it throws. */
async function outcomeOf(call: () => unknown): Promise<unknown> {
  try {
    return await call();
  } catch (cause) {
    return new Error(messageOf(cause), { cause });
  }
}

function isStrings(value: unknown): value is string[] {
  return Array.isArray(value) && value.every((item) => typeof item === 'string');
}
