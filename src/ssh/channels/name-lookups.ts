import { isIP } from 'node:net';
import { ignore } from '../../core/callback.js';
import { dropOldest } from '../../core/weak-cache.js';
import type { ChannelRequest } from '../connection.js';

/** As long as keepalive gives a tunnel by default. A resolver that gets no answer gives up sooner. */
const LOOKUP_MS = 25_000;
const MAX_NAMES = 1024;

/** For each name, when the latest open that any tunnel of the pool has had an answer to was sent. */
export type AnsweredNames = Map<string, number>;

/** A tunnel's unanswered dials by name. sshd stands still while it resolves a name, so it may be silent and yet alive. */
export class NameLookups {
  readonly #answered: AnsweredNames;
  readonly #limitMs: number;
  readonly #unanswered = new Set<{ name: string; sentAt: number }>();

  constructor(answered: AnsweredNames, silenceLimitMs: number) {
    this.#answered = answered;
    this.#limitMs = Math.min(LOOKUP_MS, silenceLimitMs);
  }

  /** For how much longer a lookup may explain the tunnel's silence. One that another tunnel has got through explains none. */
  get excuseMs(): number {
    let latest = -Infinity;
    for (const { name, sentAt } of this.#unanswered) {
      if ((this.#answered.get(name) ?? -Infinity) < sentAt) latest = sentAt;
    }
    return Math.max(0, latest + this.#limitMs - performance.now());
  }

  /** Returns what to call when the host answers. */
  sent(request: ChannelRequest): () => void {
    if (request === 'session' || 'path' in request || isIP(request.host) !== 0) return ignore;
    const lookup = { name: request.host, sentAt: performance.now() };
    this.#unanswered.add(lookup);
    return () => {
      this.#unanswered.delete(lookup);
      this.#answered.set(lookup.name, Math.max(lookup.sentAt, this.#answered.get(lookup.name) ?? 0));
      dropOldest(this.#answered, MAX_NAMES);
    };
  }
}
