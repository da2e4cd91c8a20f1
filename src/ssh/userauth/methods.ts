// One try of each login method: RFC 4252, RFC 4256, and OpenSSH's host-bound signatures.
import { encode, encodeMessage, type Field } from '../../core/encoding.js';
import { messageOf } from '../../core/errors.js';
import { clip, printableLines } from '../../core/text.js';
import type { LoginRules, Prompt, Signer } from '../../trust/credentials/logins.js';
import { isTooLong, TOO_LONG } from '../../trust/keys/pasted-text.js';
import { type LoginReply, MSG } from '../messages.js';
import { keyAlgorithmFor } from './key-algorithm.js';
import type { UserauthService } from './service.js';

const HOST_BOUND_METHOD = 'publickey-hostbound-v00@openssh.com';
/** Each round that asks the caller has a deadline of its own, so their number needs a limit too. */
const MAX_PROMPT_ROUNDS = 8;
/** PAM asks in the host's language. A prompt for anything else, such as a code, gets no password. */
const ASKS_FOR_PASSWORD =
  /passw|kennwort|mot de passe|contraseña|senha|wachtwoord|hasło|пароль|密码|密碼|パスワード|암호/i;

/** Puts the host's prompts to the caller. */
export type Question = () => unknown;
/** Yields where the caller must be asked, since that wait has another deadline. */
export type Exchange<Result> = AsyncGenerator<Question, Result, unknown>;

export interface Outcome {
  label: string;
  /** Missing if the try could not be carried through. */
  reply?: LoginReply;
  /** Whether the host put a prompt. */
  prompted?: boolean;
}

export class LoginMethods {
  usedHardwareKey = false;
  readonly #service: UserauthService;
  readonly #username: string;
  readonly #signal: AbortSignal;

  constructor(service: UserauthService, username: string, signal: AbortSignal) {
    this.#service = service;
    this.#username = username;
    this.#signal = signal;
  }

  none(): Promise<LoginReply> {
    return this.#request('none');
  }

  async *password(password: string, askNew: LoginRules['askNewPassword']): Exchange<Outcome> {
    let reply = await this.#request('password', false, password);
    // The host asks again if it does not like the new one.
    for (
      let rounds = 0;
      askNew && reply.type === 'password-expired' && rounds < MAX_PROMPT_ROUNDS;
      rounds++
    ) {
      const notice = printableLines(reply.notice);
      const replacement = yield () => askNew(notice);
      if (typeof replacement !== 'string' || replacement === '') break;
      if (isTooLong(replacement)) return { label: `password (it has expired, and the new one ${TOO_LONG})` };
      reply = await this.#request('password', true, password, replacement);
    }
    return { label: 'password', reply };
  }

  passwordAtPrompt(password: string): Exchange<Outcome> {
    const once = [password];
    return this.converse('password, through keyboard-interactive', ([first]) => {
      this.#announce(first?.name, first?.instructions);
      return first && !first.echo && ASKS_FOR_PASSWORD.test(first.prompt) ? once.splice(0) : [];
    });
  }

  /** For a round that asks nothing, as after a password on some controllers, or while a phone approves the login. */
  withoutAnswers(): Exchange<Outcome> {
    return this.converse('keyboard-interactive, for which auth has no answer', ([first]) => {
      this.#announce(first?.name, first?.instructions);
      return [];
    });
  }

  async key(signer: Signer, rules: LoginRules | undefined): Promise<Outcome> {
    const { label, keyType, publicBlob } = signer;
    const service = this.#service;
    const algorithm = await keyAlgorithmFor(signer, service, rules);
    if ('unfit' in algorithm) return { label: `${label} (not offered: ${algorithm.unfit})` };
    if (signer.askFirst) {
      const reply = await this.#request('publickey', false, algorithm.name, publicBlob);
      if (reply.type !== 'key-ok') return { label, reply };
    }
    // A forwarded agent signs with a destination-bound key only if the request names the host's key.
    const bound = signer.hostBound && !rules?.unbound && (await service.takesHostBound());
    const hostKey = bound ? service.proof.hostKey : undefined;
    const request = hostKey
      ? this.#encode(HOST_BOUND_METHOD, true, algorithm.name, publicBlob, hostKey)
      : this.#encode('publickey', true, algorithm.name, publicBlob);
    this.usedHardwareKey ||= keyType.startsWith('sk-');
    let signature: Buffer;
    try {
      const signed = Buffer.concat([encode(service.proof.sessionId), request]);
      signature = await signer.sign(signed, algorithm.rsa ?? 'rsa-sha2-512', this.#signal);
    } catch (error) {
      this.#signal.throwIfAborted();
      return { label: `${label} (could not sign: ${messageOf(error)})` };
    }
    return {
      label,
      reply: await service.request('publickey', Buffer.concat([request, encode(signature)])),
    };
  }

  async *converse(label: string, answer: (prompts: Prompt[]) => unknown, devices = ''): Exchange<Outcome> {
    const method = 'keyboard-interactive';
    let reply = await this.#request(method, '', devices);
    const prompted = reply.type === 'prompts';
    for (let rounds = 0; reply.type === 'prompts';) {
      const { name, instructions } = reply;
      const text = {
        ...(name && { name: printableLines(name) }),
        ...(instructions && { instructions: printableLines(instructions) }),
      };
      const prompts = reply.prompts.map(({ prompt, echo }, index) => ({
        prompt: printableLines(prompt),
        echo,
        ...(index === 0 && text),
      }));
      if (prompts.length === 0) this.#announce(name, instructions);
      else if (++rounds > MAX_PROMPT_ROUNDS) {
        return { label: `${label} (the host asked more than ${MAX_PROMPT_ROUNDS} times)` };
      }
      const answers = prompts.length === 0 ? [] : yield () => answer(prompts);
      if (!isStrings(answers) || answers.length !== prompts.length) {
        const asked = clip(prompts.map(({ prompt }) => `"${prompt.trim()}"`).join(', '));
        return { label: `${label} (it needs one string for each prompt: ${asked})` };
      }
      if (isTooLong(...answers)) return { label: `${label} (not sent: its answer ${TOO_LONG})` };
      const response = encodeMessage(MSG.USERAUTH_INFO_RESPONSE, answers.length, ...answers);
      reply = await this.#service.request(method, response);
    }
    return { label, reply, prompted };
  }

  /** Text that comes with no question for the caller, such as "approve this on your phone", counts as a banner. */
  #announce(...texts: (string | undefined)[]): void {
    this.#service.noteBanner(texts.filter(Boolean).join('\n'));
  }

  #encode(method: string, ...fields: Field[]): Buffer {
    return encodeMessage(MSG.USERAUTH_REQUEST, this.#username, 'ssh-connection', method, ...fields);
  }

  #request(method: string, ...fields: Field[]): Promise<LoginReply> {
    return this.#service.request(method, this.#encode(method, ...fields));
  }
}

function isStrings(value: unknown): value is string[] {
  return Array.isArray(value) && value.every((item) => typeof item === 'string');
}
