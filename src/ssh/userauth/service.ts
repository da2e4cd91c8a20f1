import { ignore } from '../../core/callback.js';
import { encodeMessage, type Reader } from '../../core/encoding.js';
import type { SessionProof } from '../../trust/credentials/logins.js';
import { type LoginReply, MSG, readLoginReply } from '../messages.js';
import { isOpenSsh } from '../quirks.js';

/** Of all the banners of one login. A host could send them without end. */
const MAX_BANNER_LENGTH = 64 * 1024;

/** Lets OpenSSH 9.6 and later name its signature algorithms again, once a `Match` block knows the user. */
const OUR_EXTENSIONS = encodeMessage(MSG.EXT_INFO, 1, 'ext-info-in-auth@openssh.com', '0');

export interface UserauthContext {
  serverVersion: string;
  proof: SessionProof;
  /** Whether the host's KEXINIT said that it takes EXT_INFO. */
  takesExtensions: boolean;
  send: (message: Buffer) => void;
}

/**
 * The host's side of a login (RFC 4252). It pairs our requests with the replies, keeps what the host says of its
 * extensions, and holds its banners until it is trusted. Make it when the first key exchange ends, before anything else
 * is sent.
 */
export class UserauthService {
  readonly serverVersion: string;
  readonly proof: SessionProof;
  readonly #send: (message: Buffer) => void;
  readonly #sentExtensions: boolean;
  readonly #waiting: { method: string; resolve: (reply: LoginReply) => void }[] = [];
  #stage: 'untrusted' | 'begun' | 'succeeded' = 'untrusted';
  readonly #earlyBanners: string[] = [];
  #onBanner: (text: string) => void = (text) => void this.#earlyBanners.push(text);
  #bannerRoom = MAX_BANNER_LENGTH;
  #firstReply: Promise<LoginReply> | undefined;
  #noteExtensionsKnown: () => void = ignore;
  /** A host that has extensions names them before it accepts the service. */
  readonly #extensionsKnown = new Promise<void>((resolve) => (this.#noteExtensionsKnown = resolve));
  #signatureAlgorithms = '';
  #takesHostBound = false;

  constructor({ serverVersion, proof, takesExtensions, send }: UserauthContext) {
    this.serverVersion = serverVersion;
    this.proof = proof;
    this.#send = send;
    this.#sentExtensions = takesExtensions && isOpenSsh(serverVersion);
    if (this.#sentExtensions) send(OUR_EXTENSIONS);
  }

  /** Empty if the host names none. One that may name them again does so before its first reply to a login. */
  async signatureAlgorithms(): Promise<string[]> {
    await (this.#sentExtensions ? this.#firstReply : this.#extensionsKnown);
    return this.#signatureAlgorithms.split(',').filter(Boolean);
  }

  /** Whether the host takes a signature that also covers its own key. */
  async takesHostBound(): Promise<boolean> {
    await this.#extensionsKnown;
    return this.#takesHostBound;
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
    const reply = new Promise<LoginReply>((resolve) => this.#waiting.push({ method, resolve }));
    this.#firstReply ??= reply;
    this.#send(message);
    return reply;
  }

  noteBanner(text: string): void {
    const kept = text.slice(0, this.#bannerRoom);
    if (kept === '') return;
    this.#bannerRoom -= kept.length;
    this.#onBanner(kept);
  }

  /** Takes a message for which `isLoginMessage` holds. Throws if the host breaks the protocol. */
  handle(type: number, fields: Reader): void {
    if (this.#stage === 'succeeded') return;
    if (type === MSG.EXT_INFO) this.#noteExtensions(fields);
    else if (type === MSG.SERVICE_ACCEPT) this.#noteExtensionsKnown();
    else if (type === MSG.USERAUTH_BANNER) this.noteBanner(fields.text());
    // No host can declare a login before it is verified.
    else if (this.#stage === 'begun') this.#noteReply(readLoginReply(type, fields, this.#waiting[0]?.method));
  }

  #noteExtensions(fields: Reader): void {
    for (let count = fields.uint32(); count > 0; count--) {
      const [name, value] = [fields.text(), fields.text()];
      if (name === 'server-sig-algs') this.#signatureAlgorithms = value;
      if (name === 'publickey-hostbound@openssh.com' && value === '0') this.#takesHostBound = true;
    }
    this.#noteExtensionsKnown();
  }

  #noteReply(reply: LoginReply | undefined): void {
    if (!reply) return;
    if (reply.type === 'success') {
      this.#stage = 'succeeded';
      this.#noteExtensionsKnown();
      // Both would keep the credentials and the caller's AsyncLocalStorage context alive for as long as the tunnel.
      [this.#onBanner, this.#firstReply] = [ignore, undefined];
      this.#signatureAlgorithms = '';
    }
    const answered = this.#waiting.splice(0, reply.type === 'success' ? Infinity : 1);
    for (const { resolve } of answered) resolve(reply);
  }
}
