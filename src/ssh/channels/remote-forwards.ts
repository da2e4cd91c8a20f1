import { type Endpoint, formatAddress } from '../../core/address.js';
import { ignore } from '../../core/callback.js';
import type { Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import type { Channel } from './channel.js';
import type { Connection, RawChannel } from '../connection.js';
import type { WindowBudget, WindowLease } from '../flow/window-budget.js';
import type { HostSettings } from '../settings.js';
import type { SilenceDetector } from '../silence.js';

/** How long closing a listener waits for the host to confirm it. */
const UNLISTEN_MS = 250;

export interface RemoteForwardsContext {
  connection: Connection;
  settings: HostSettings;
  silence: SilenceDetector;
  windows: WindowBudget;
  adopt(raw: RawChannel, lease: WindowLease): Channel;
  /** `count` has fallen. */
  idle(): void;
  onStop(callback: (error: TunnelError) => void): Cancel;
}

/** Takes a connection by calling `accept` at once. */
export type OnIncoming = (accept: () => Channel, from: Endpoint) => void;

export interface Forward {
  address: Endpoint;
  /** Refuses connections from now on. Resolves when the host has let go of the address, or after a moment. */
  cancel(): Promise<void>;
}

/** The addresses at which a tunnel's host listens for us. */
export class RemoteForwards {
  readonly #context: RemoteForwardsContext;
  readonly #routes = new Map<string, OnIncoming>();

  constructor(context: RemoteForwardsContext) {
    this.#context = context;
  }

  get count(): number {
    return this.#routes.size;
  }

  incoming(at: Endpoint, from: Endpoint, accept: (windowBytes: number) => RawChannel): void {
    const adopt = (): Channel => {
      const lease = this.#context.windows.lease();
      try {
        return this.#context.adopt(accept(lease.openingBytes), lease);
      } catch (error) {
        lease.release();
        throw error;
      }
    };
    this.#routes.get(formatAddress(at))?.(adopt, from);
  }

  request(at: Endpoint, onIncoming: OnIncoming, signal?: AbortSignal): Promise<Forward> {
    const { connection, settings, silence } = this.#context;
    const error = (reason: 'timeout' | 'target-prohibited', message: string): TunnelError =>
      hostError(settings, reason, message, { phase: 'channel' });
    const address = formatAddress(at);

    return boundedWait({
      signal,
      defaultMs: settings.deadlines.dialMs,
      late: (ms) =>
        error('timeout', `no answer within ${formatMs(ms)} to the request to listen at ${address}`),
      start: (resolve, reject) => {
        const unwatch = this.#context.onStop(reject);
        let wanted = true;
        const expectation = silence.expect();
        connection.listen(at, (bound) => {
          expectation.met();
          if (bound && wanted) resolve(this.#route(bound, onIncoming));
          else if (bound) connection.unlisten(bound, ignore);
          else {
            const causes = 'The address is in use, or sshd forbids it: it does not say which';
            reject(error('target-prohibited', `it refused to listen at ${address}. ${causes}`));
          }
        });
        return () => {
          wanted = false;
          unwatch();
          expectation.abandon();
        };
      },
    });
  }

  #route(address: Endpoint, onIncoming: OnIncoming): Forward {
    const { connection } = this.#context;
    const key = formatAddress(address);
    this.#routes.set(key, onIncoming);
    let active = true;
    const drop = (confirmed: () => void): void => {
      active = false;
      unwatch();
      this.#routes.delete(key);
      connection.unlisten(address, confirmed);
    };
    const unwatch = this.#context.onStop(() => drop(ignore));

    const cancel = async (): Promise<void> => {
      if (!active) return;
      let timer: NodeJS.Timeout | undefined;
      await new Promise<void>((resolve) => {
        timer = setTimeout(resolve, UNLISTEN_MS);
        drop(resolve);
      });
      clearTimeout(timer);
      this.#context.idle();
    };
    return { address, cancel };
  }
}
