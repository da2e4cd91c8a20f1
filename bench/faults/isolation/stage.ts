// What one client runs on in one trial. Everything that it starts here ends with it.
import { startRelay } from '../../../test/fixtures/relay.js';
import type { Relay } from '../../../test/fixtures/relay.js';
import type { Sshd, SshdOptions } from '../../../test/fixtures/sshd.js';
import type { Route } from '../../clients/client.js';
import { startChild } from '../../rig/child.js';
import type { Child } from '../../rig/child.js';
import { startServer } from '../../rig/server.js';
import type { ClientName } from '../outcome.js';
import type { Setting } from '../setting.js';
import type { Worker } from './worker.js';

interface Closable {
  close(): Promise<void>;
}

export class Stage {
  readonly worker: Child<Worker> = startChild<Worker>('faults/isolation/worker.ts');
  readonly setting: Setting;
  readonly client: ClientName;
  readonly #endTurn: () => void;
  readonly #owned: Closable[] = [];

  constructor(setting: Setting, client: ClientName, endTurn: () => void) {
    this.setting = setting;
    this.client = client;
    this.#endTurn = endTurn;
  }

  /** A trial has the machine to itself until it ends, or says here from when on it only waits. */
  onlyWaitsAfter(ms: number): void {
    setTimeout(this.#endTurn, ms);
  }

  /** A time or a count, which a quick run cuts to a tenth. */
  scaled(full: number): number {
    return this.setting.quick ? Math.ceil(full / 10) : full;
  }

  async own<T extends Closable>(starting: Promise<T>): Promise<T> {
    const started = await starting;
    this.#owned.push(started);
    return started;
  }

  /** An sshd of its own, with the same keys as the shared one. */
  sshd(options?: SshdOptions): Promise<Sshd> {
    return this.own(startServer('system', options).then(({ sshd }) => sshd));
  }

  relay(to: Sshd = this.setting.server.sshd): Promise<Relay> {
    return this.own(startRelay(to));
  }

  /** Leads to the target by way of this host. */
  route({ port }: { port: number } = this.setting.server.sshd, changes: Partial<Route> = {}): Route {
    const { server, autossh, targetPort } = this.setting;
    return { ...server.login, port, targetPort, ssh: { program: server.ssh, autossh }, ...changes };
  }

  /** Resolves when the client has a tunnel to each of these hosts. */
  open(...routes: [Route, ...Route[]]): Promise<void> {
    return this.worker.call('open', this.client, routes);
  }

  async close(): Promise<void> {
    await this.worker.stop();
    await Promise.all(this.#owned.map((owned) => owned.close()));
  }
}
