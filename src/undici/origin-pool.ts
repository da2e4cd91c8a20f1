import { asError } from '../core/errors.js';
import { Connection, type ConnectionSettings } from './connection.js';
import type { Attempt } from './exchange.js';

/** The connections to one origin, and the line of attempts that wait for one. */
export class OriginPool {
  readonly origin: string;
  readonly #settings: ConnectionSettings;
  readonly #limit: number;
  readonly #onEmpty: () => void;
  /** Oldest first, so that those which a burst has added fall idle. */
  readonly #connections = new Set<Connection>();
  readonly #line: Attempt[] = [];
  #advancing = false;
  #closing = false;

  /** Retired connections do not count towards `limit`, or a silent tunnel could hold every place. */
  constructor(origin: string, settings: ConnectionSettings, limit: number, onEmpty: () => void) {
    this.origin = origin;
    this.#settings = settings;
    this.#limit = limit;
    this.#onEmpty = onEmpty;
  }

  /** An attempt that a kept socket has refused goes `first`, so that it keeps its turn. */
  add(attempt: Attempt, { first = false } = {}): void {
    if (first) this.#line.unshift(attempt);
    else this.#line.push(attempt);
    attempt.onOver = () => this.#line.splice(this.#line.indexOf(attempt), 1);
    this.#advance();
  }

  /** Its requests run to their end. */
  close(): void {
    this.#closing = true;
    this.#advance();
  }

  destroy(error: Error): void {
    for (const attempt of [...this.#line]) attempt.fail(error);
    for (const connection of this.#connections) connection.destroy(error);
  }

  #advance(): void {
    if (this.#advancing) return;
    this.#advancing = true;
    try {
      for (let next; (next = this.#line[0]);) if (!this.#place(next)) return;
    } finally {
      this.#advancing = false;
    }
    if (this.#closing) for (const each of this.#connections) if (each.state === 'open') each.retire();
    if (this.#connections.size === 0) this.#onEmpty();
  }

  /** Takes the first attempt out of the line, unless it has to wait. */
  #place(attempt: Attempt): boolean {
    try {
      const connection = this.#connectionFor(attempt);
      if (!connection) return false;
      this.#line.shift();
      connection.send(attempt, () => this.add(attempt, { first: true }));
    } catch (thrown) {
      attempt.fail(asError(thrown));
    }
    return true;
  }

  #connectionFor(attempt: Attempt): Connection | undefined {
    let open = 0;
    for (const connection of this.#connections) {
      if (connection.hasRoomFor(attempt)) return connection;
      if (connection.state === 'open') open++;
    }
    if (open >= this.#limit) return undefined;
    const connection: Connection = new Connection(this.origin, this.#settings, () => {
      if (connection.state === 'closed') this.#connections.delete(connection);
      this.#advance();
    });
    this.#connections.add(connection);
    return connection;
  }
}
