import { type buildConnector, Client, errors } from 'undici';
import { ignore } from '../core/callback.js';
import { asError, TunnelError } from '../core/errors.js';
import { formatMs } from '../core/text.js';
import { afterRunTime, backgroundTimer, type Cancel } from '../core/time/clock.js';
import type { HttpSocket } from '../http/connection.js';
import { forUndici } from '../http/http2-frames.js';
import type { Open, Origin } from '../http/undici-connector.js';
import type { Attempt } from './exchange.js';

/** undici's default. */
const KEEP_ALIVE_MS = 4000;

export interface ConnectionSettings {
  open: Open;
  client: Client.Options;
  /** 0 for none. */
  connectTimeoutMs: number;
  ttlMs: number;
  /** Whether a plain socket speaks HTTP/2. */
  h2c: boolean;
}

/** undici lets only these share a socket. It would hold any other until the socket is free, however long that takes. */
function mayShare({ exchange: { options } }: Attempt): boolean {
  return (options.method === 'GET' || options.method === 'HEAD') && !options.body && !options.upgrade;
}

/**
 * One of undici's Clients, with its socket and the attempts on that. undici's own Pool does not say which request is on
 * which socket, and cannot be told to leave one alone.
 */
export class Connection {
  /** A `retired` one takes no more attempts, and closes after its last. */
  state: 'open' | 'retired' | 'closed' = 'open';
  readonly #settings: ConnectionSettings;
  readonly #client: Client;
  readonly #changed: () => void;
  readonly #attempts = new Set<Attempt>();
  readonly #createdAt = performance.now();
  /** The Client may replace it, as when the target has closed it under a request that was not yet written. */
  #socket: HttpSocket | undefined;
  /** What the Client has of it, once it is connected. */
  #given: HttpSocket | undefined;
  /** The Client has no room beside the attempts that it has. */
  #busy = false;
  #wasSilent = false;
  #cancelIdleTimer: Cancel | undefined;
  /** It waits for a ping, and the Client does not have it yet. */
  #confirming: Attempt | undefined;

  /** `changed` says that it may have room, or has left `open`. */
  constructor(origin: string, settings: ConnectionSettings, changed: () => void) {
    this.#settings = settings;
    this.#changed = changed;
    this.#client = new Client(origin, { ...settings.client, connect: (to, done) => this.#connect(to, done) });
    this.#client.on('drain', () => {
      this.#busy = false;
      this.#reviewSoon();
    });
  }

  hasRoomFor(attempt: Attempt): boolean {
    if (this.state !== 'open' || this.#confirming) return false;
    return this.#attempts.size === 0 || (!!this.#given && !this.#busy && mayShare(attempt));
  }

  /** Calls `refused` if the socket that it has kept turns out to be unfit. */
  send(attempt: Attempt, refused: () => void): void {
    const proceed = (fit: boolean): void => {
      this.#confirming = undefined;
      if (!this.#attempts.has(attempt)) this.#reviewSoon();
      else if (fit && this.state === 'open') this.#dispatch(attempt);
      else {
        this.#attempts.delete(attempt);
        this.retire();
        refused();
      }
    };
    this.#cancelIdleTimer?.();
    this.#attempts.add(attempt);
    attempt.onOver = (upgraded) => this.#release(attempt, upgraded);
    const verdict = this.#isFitFor(attempt);
    if (typeof verdict === 'boolean') proceed(verdict);
    else {
      this.#confirming = attempt;
      void verdict.then(proceed);
    }
  }

  retire(): void {
    if (this.state === 'open') this.state = 'retired';
    this.#reviewSoon();
  }

  /** Its attempts end first, since undici would take a reset for the end of some responses, and send some requests again. */
  destroy(error: Error, { replay = false } = {}): void {
    if (this.state === 'closed') return;
    this.state = 'closed';
    for (const attempt of [...this.#attempts]) {
      if (replay) attempt.replay(this.#socket?.via);
      attempt.fail(error);
    }
    this.#cancelIdleTimer?.();
    this.#given?.destroy(new errors.ClientDestroyedError());
    this.#socket?.destroy();
    // undici fails an assertion if it is destroyed before it has seen an HTTP/2 socket with requests close.
    setImmediate(() => void this.#client.destroy(error).catch(ignore));
    this.#reviewSoon();
  }

  /** A kept socket whose tunnel has been quiet gives its answer after a ping. */
  #isFitFor({ exchange }: Attempt): boolean | Promise<boolean> {
    const socket = this.#socket;
    if (!socket) return true;
    if (socket.destroyed || exchange.suspects.has(socket.via)) return false;
    return performance.now() - this.#createdAt <= this.#settings.ttlMs && socket.confirmAlive();
  }

  #release(attempt: Attempt, upgraded: boolean): void {
    this.#attempts.delete(attempt);
    if (upgraded) {
      // The socket is the caller's now.
      this.#socket = this.#given = undefined;
      this.retire();
    }
    // Its caller has heard how it ended, so the pool's `close` has no lost bytes to report.
    if (this.#wasSilent) this.#socket?.abandon();
    if (this.#attempts.size === 0) this.#startIdleTimer();
    this.#reviewSoon();
  }

  /** undici 7 keeps an idle HTTP/2 socket for ever, which would keep a tenant of an on-demand pool connected. */
  #startIdleTimer(): void {
    if (this.#given?.alpnProtocol !== 'h2') return;
    const ms = this.#settings.client.keepAliveTimeout ?? KEEP_ALIVE_MS;
    this.#cancelIdleTimer = backgroundTimer(ms, () => this.retire());
  }

  #dispatch(attempt: Attempt): void {
    const { context, options } = attempt.exchange;
    this.#busy = !context.runInAsyncScope(() => {
      this.#socket?.adoptContext();
      return this.#client.dispatch(options, attempt);
    });
    if (!this.#busy) this.#reviewSoon();
  }

  /** Not at once, since undici is in the middle of its parser when a response ends. */
  #reviewSoon(): void {
    queueMicrotask(() => {
      const isWanted = this.state === 'open' && this.#given;
      if (this.#attempts.size === 0 && !isWanted) this.destroy(new errors.ClientDestroyedError());
      this.#changed();
    });
  }

  #connect(origin: Origin & { host?: string }, done: buildConnector.Callback): void {
    if (this.state === 'closed') return;
    const { open, connectTimeoutMs, h2c, client } = this.#settings;
    const secure = origin.protocol === 'https:';
    let dialed = false;
    let socket: HttpSocket;
    try {
      socket = open({ socketPath: client.socketPath, ...origin }, (failed, error) => {
        if (dialed) this.destroy(error, { replay: true });
        failed.destroy(error);
      });
    } catch (thrown) {
      queueMicrotask(() => this.destroy(asError(thrown)));
      return;
    }
    [this.#socket, this.#given] = [socket, undefined];

    const onError = (error: Error): void => this.destroy(error);
    const onTimeout = (): void => {
      const message = `could not connect to ${origin.host ?? origin.hostname} within ${formatMs(connectTimeoutMs)} (connectTimeout)`;
      onError(new TunnelError('timeout', message, { phase: 'channel', code: 'UND_ERR_CONNECT_TIMEOUT' }));
    };
    const cancelTimeout = connectTimeoutMs > 0 ? afterRunTime(connectTimeoutMs, onTimeout) : ignore;
    socket.on('error', ignore).once('error', onError);
    socket.once('connect', () => (dialed = true));
    socket.once(secure ? 'secureConnect' : 'connect', () => {
      cancelTimeout();
      if (h2c && !secure) socket.alpnProtocol = 'h2';
      this.#given = forUndici(socket.off('error', onError));
      done(null, this.#given);
    });
    socket.on('draining', () => this.retire());
    socket.on('silent', () => this.#onSilent());
    socket.once('close', () => {
      cancelTimeout();
      if (this.#socket !== socket) return;
      this.#socket = this.#given = undefined;
      this.#reviewSoon();
    });
  }

  #onSilent(): void {
    this.#wasSilent = true;
    this.retire();
    for (const attempt of [...this.#attempts])
      if (attempt !== this.#confirming) attempt.replay(this.#socket?.via);
  }
}
