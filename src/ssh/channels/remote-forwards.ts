import { type Endpoint, formatAddress } from '../../core/address.js';
import type { Cancel } from '../../core/time/clock.js';
import { boundedWait, waitAtMost } from '../../core/time/deadline.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import { formatMs } from '../../core/text.js';
import type { Channel } from './channel.js';
import { KEY_OPTIONS } from './pending-opens.js';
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

/**
 * All that wants one address. With `StreamLocalBindUnlink`, sshd grants a path again while it still listens there, and
 * a cancel then ends either of the two. So no grant is cancelled while a listener or a request remains.
 */
interface Binding {
  address: Endpoint;
  /** Oldest first. The newest gets the connections. */
  listeners: { onIncoming: OnIncoming }[];
  unanswered: number;
  grants: number;
}

const endpointOf = (at: Endpoint | number): Endpoint =>
  typeof at === 'number' ? { host: '127.0.0.1', port: at } : at;

/** The addresses at which a tunnel's host listens for us. */
export class RemoteForwards {
  readonly #context: RemoteForwardsContext;
  readonly #bindings = new Map<string, Binding>();
  /** The answer to the latest request or cancel. A host answers in order. */
  #lastAnswer: Promise<void> | undefined;

  constructor(context: RemoteForwardsContext) {
    this.#context = context;
  }

  /** How many listeners it has. */
  get count(): number {
    let count = 0;
    for (const { listeners } of this.#bindings.values()) count += listeners.length;
    return count;
  }

  /** Resolves once the host has answered every request and cancel, which it never does if the tunnel ends first. */
  async answered(): Promise<void> {
    for (let awaited; awaited !== this.#lastAnswer;) await (awaited = this.#lastAnswer);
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
    this.#bindings.get(formatAddress(at))?.listeners.at(-1)?.onIncoming(adopt, from);
  }

  /** `at` may be a bare port, for loopback under any name that the host permits. */
  request(at: Endpoint | number, onIncoming: OnIncoming, signal?: AbortSignal): Promise<Forward> {
    const { settings, silence } = this.#context;
    const error = (reason: 'timeout' | 'target-prohibited', message: string): TunnelError =>
      hostError(settings, reason, message, { phase: 'channel' });
    const address = formatAddress(endpointOf(at));

    return boundedWait({
      signal,
      defaultMs: settings.deadlines.dialMs,
      late: (ms) =>
        error('timeout', `no answer within ${formatMs(ms)} to the request to listen at ${address}`),
      start: (resolve, reject) => {
        const unwatch = this.#context.onStop(reject);
        let wanted = true;
        const expectation = silence.expect();
        this.#listen(at, (binding) => {
          expectation.met();
          if (!binding) {
            const causes =
              'The address is in use, or sshd forbids it: it does not say which. ' +
              `See its AllowTcpForwarding and PermitListen, and ${KEY_OPTIONS}`;
            reject(error('target-prohibited', `it refused to listen at ${address}. ${causes}`));
          } else if (wanted) resolve(this.#route(binding, onIncoming));
        });
        return () => {
          wanted = false;
          unwatch();
          expectation.abandon();
        };
      },
    });
  }

  /** A grant that `answered` does not route is given back. */
  #listen(at: Endpoint | number, answered: (granted: Binding | undefined) => void): void {
    const asked = this.#bindingOf(endpointOf(at));
    asked.unanswered++;
    this.#lastAnswer = new Promise((resolve) =>
      this.#context.connection.listen(at, (bound) => {
        asked.unanswered--;
        // The two differ for port 0, and may for a bare port.
        const granted = bound && this.#bindingOf(bound);
        if (granted) granted.grants++;
        answered(granted);
        this.#releaseIfUnused(asked);
        if (granted) this.#releaseIfUnused(granted);
        resolve();
      }),
    );
  }

  #route(binding: Binding, onIncoming: OnIncoming): Forward {
    const listener = { onIncoming };
    binding.listeners.push(listener);
    const drop = (): void => {
      unwatch();
      binding.listeners = binding.listeners.filter((each) => each !== listener);
      this.#releaseIfUnused(binding);
    };
    const unwatch = this.#context.onStop(drop);

    const cancel = async (): Promise<void> => {
      if (!binding.listeners.includes(listener)) return;
      drop();
      await waitAtMost(UNLISTEN_MS, this.answered());
      this.#context.idle();
    };
    return { address: { ...binding.address }, cancel };
  }

  #bindingOf(address: Endpoint): Binding {
    const key = formatAddress(address);
    const binding = this.#bindings.get(key) ?? { address, listeners: [], unanswered: 0, grants: 0 };
    this.#bindings.set(key, binding);
    return binding;
  }

  #releaseIfUnused(binding: Binding): void {
    if (binding.listeners.length > 0 || binding.unanswered > 0) return;
    this.#bindings.delete(formatAddress(binding.address));
    for (; binding.grants > 0; binding.grants--)
      this.#lastAnswer = new Promise((resolve) =>
        this.#context.connection.unlisten(binding.address, resolve),
      );
  }
}
