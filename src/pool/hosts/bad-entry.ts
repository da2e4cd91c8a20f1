import { canonicalHost, checkHostname, formatAddress, maskPassword } from '../../core/address.js';
import { checkArray } from '../../core/check.js';
import { restate, type TunnelError } from '../../core/errors.js';
import type { HostStatus } from '../types.js';

/** An entry of `hosts` that was refused. It stays in the pool, closed, so that its error can be seen. */
export class BadEntry {
  readonly name: string;
  /** Its targets must not go to hosts that cannot reach them. */
  readonly serves: string[];
  readonly lastError: TunnelError;
  readonly state = 'closed';
  readonly failedPermanently = true;
  readonly #since = Date.now();

  constructor(name: string, serves: unknown, error: TunnelError) {
    this.name = name;
    this.lastError = restate(error, `${name}: ${error.message}`, { host: name, cause: error.cause });
    try {
      this.serves = checkArray('serves', serves, checkHostname).map(canonicalHost);
    } catch {
      this.serves = [];
    }
  }

  /** Makes the most of an entry, whatever it is. */
  static of(entry: unknown, index: number, defaultPort: number, error: TunnelError): BadEntry {
    const { name, host, port, serves } = Object(entry) as Record<string, unknown>;
    const address =
      typeof host === 'string' &&
      formatAddress({ host, port: typeof port === 'number' ? port : defaultPort });
    const given = [entry, name, address].find((each) => typeof each === 'string' && each !== '');

    const shown = typeof given === 'string' ? maskPassword(given) : `hosts[${index}]`;
    return new BadEntry(shown, serves, error);
  }

  status(): HostStatus {
    const { name, state, lastError } = this;
    return { name, state, since: new Date(this.#since), failures: 0, sockets: 0, tunnels: 0, lastError };
  }
}
