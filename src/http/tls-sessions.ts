import type { TLSSocket } from 'node:tls';
import { dropOldest } from '../core/weak-cache.js';

/** The latest TLS session of each target. Past the limit, the one that was stored longest ago goes. */
export class TlsSessions {
  readonly #sessions = new Map<string, Buffer>();
  readonly #limit: number;

  constructor(limit: number) {
    this.#limit = limit;
  }

  /** Gives `start` the session that is kept under this key, and keeps those that its socket is issued. */
  resume(key: string, start: (session: Buffer | undefined) => TLSSocket): TLSSocket {
    const offered = this.#sessions.get(key);
    // A server that fails on a session would otherwise be offered it for ever.
    const forget = (): void => {
      if (this.#sessions.get(key) === offered) this.#sessions.delete(key);
    };
    const socket = start(offered);
    socket.once('error', forget).once('secureConnect', () => socket.off('error', forget));
    // Node holds this event back until it has accepted the certificate.
    return socket.on('session', (session: Buffer) => {
      this.#sessions.delete(key);
      this.#sessions.set(key, session);
      dropOldest(this.#sessions, this.#limit);
    });
  }
}
