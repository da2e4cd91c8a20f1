// What one scenario runs on. Everything that it starts here ends with it.
import { startRelay } from '../../test/fixtures/relay.js';
import type { Relay } from '../../test/fixtures/relay.js';
import { startStall } from '../../test/fixtures/stalls.js';
import type { Verdict } from '../report/tables.js';
import { startChild } from '../rig/child.js';
import type { Child } from '../rig/child.js';
import type { Server } from '../rig/server.js';
import type { Target } from '../rig/target.js';
import type { Setup, Worker } from './worker.js';

export type Scenario = (stage: Stage) => Promise<Verdict[]>;

/** Not the target's address, which routing would prefer. */
const HOST_ADDRESS = '127.0.0.3';

export class Stage {
  /** Whether counts and waits are cut down, which only shows that the scenario runs. */
  readonly quick: boolean;
  readonly server: Server;
  readonly #target = startChild<Target>('rig/target.ts');
  readonly #workers: { stop(): Promise<void> }[] = [];
  readonly #listeners: { close(): Promise<void> }[] = [];

  constructor(server: Server, quick: boolean) {
    this.server = server;
    this.quick = quick;
  }

  count(full: number): number {
    return this.quick ? Math.ceil(full / 50) : full;
  }

  child<Api extends Record<string, (...args: never[]) => unknown>>(
    entry: string,
    flags?: string[],
  ): Child<Api> {
    const child = startChild<Api>(entry, flags);
    this.#workers.push(child);
    return child;
  }

  async worker(): Promise<Child<Worker>> {
    const worker = this.child<Worker>('resilience/worker.ts');
    await worker.call('usage');
    return worker;
  }

  /** A host: a port of its own that leads to the real sshd. */
  async host(address: string = HOST_ADDRESS): Promise<Relay> {
    const relay = await startRelay(this.server.sshd, { host: address });
    this.#listeners.push(relay);
    return relay;
  }

  hosts(count: number): Promise<string[]> {
    return Promise.all(Array.from({ length: count }, async () => (await this.host()).address));
  }

  /** Hosts that accept a connection and stall, half before the version line and half after it. */
  async stuckHosts(count: number): Promise<{ host: string; port: number }[]> {
    const stalls = await Promise.all(
      Array.from({ length: count }, (_, at) =>
        startStall(at % 2 ? 'silence' : 'silent-kex', { host: HOST_ADDRESS }),
      ),
    );
    this.#listeners.push(...stalls);
    return stalls.map(({ host, port }) => ({ host, port }));
  }

  targetPort(): Promise<number> {
    return this.#target.call('listen');
  }

  async setup(hosts: Setup['hosts']): Promise<Setup> {
    return { login: this.server.login, targetPort: await this.targetPort(), hosts };
  }

  async close(): Promise<void> {
    await Promise.all([...this.#workers, this.#target].map((child) => child.stop()));
    await Promise.all(this.#listeners.map((listener) => listener.close()));
  }
}
