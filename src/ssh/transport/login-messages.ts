import { ignore } from '../../core/callback.js';
import type { LoginReply } from './ssh2-internals.js';

/** Of all the banners of one login. A host could send them without end. */
const MAX_BANNER_LENGTH = 64 * 1024;

/** Pairs the requests of a login with the host's replies, and holds its banners until it is trusted. */
export class LoginMessages {
  readonly #send: (methods: string[], message: Buffer) => void;
  readonly #waiting: { method: string; resolve: (reply: LoginReply) => void }[] = [];
  #stage: 'untrusted' | 'begun' | 'succeeded' = 'untrusted';
  readonly #earlyBanners: string[] = [];
  #onBanner: (text: string) => void = (text) => void this.#earlyBanners.push(text);
  #bannerRoom = MAX_BANNER_LENGTH;
  #firstReply: Promise<LoginReply> | undefined;

  constructor(send: (methods: string[], message: Buffer) => void) {
    this.#send = send;
  }

  get awaitsReply(): boolean {
    return this.#waiting.length > 0;
  }

  /** Nothing before the first request, or after the login. */
  get firstReply(): Promise<LoginReply> | undefined {
    return this.#firstReply;
  }

  /** Call it once the host's key is accepted. */
  begin(onBanner: (text: string) => void): void {
    this.#stage = 'begun';
    this.#onBanner = onBanner;
    for (const text of this.#earlyBanners.splice(0)) onBanner(text);
  }

  /** The host may have let us in meanwhile: for an earlier request, or for a sign-in elsewhere. */
  request(method: string, message: Buffer): Promise<LoginReply> {
    if (this.#stage === 'succeeded') return Promise.resolve({ type: 'success' });
    const reply = new Promise<LoginReply>((resolve) => {
      this.#waiting.push({ method, resolve });
      this.#send(
        this.#waiting.map((each) => each.method),
        message,
      );
    });
    this.#firstReply ??= reply;
    return reply;
  }

  /** No host can declare a login before it is verified. */
  noteReply(reply: LoginReply): void {
    if (this.#stage !== 'begun') return;
    if (reply.type === 'success') {
      this.#stage = 'succeeded';
      // Both would keep the credentials and the caller's AsyncLocalStorage context alive for as long as the tunnel.
      [this.#onBanner, this.#firstReply] = [ignore, undefined];
    }
    const answered = this.#waiting.splice(0, reply.type === 'success' ? Infinity : 1);
    for (const { resolve } of answered) resolve(reply);
  }

  noteBanner(text: string): void {
    const kept = text.slice(0, this.#bannerRoom);
    if (kept === '' || this.#stage === 'succeeded') return;
    this.#bannerRoom -= kept.length;
    this.#onBanner(kept);
  }
}
