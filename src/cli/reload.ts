// SIGHUP, away from a terminal: read ssh's configuration and the keys again, and log in anew. A destination that works
// is not given up for one that does not. It cuts no connection, but on a tunnel whose host key is now refused. A -R stays on
// its old login: if the destination's address, user or jump host changes, it closes briefly and moves.
import { messageOf, TunnelError } from '../core/errors.js';
import type { HostOptions } from '../index.js';
import { checkOwnHost } from '../pool/check.js';
import type { Destination } from './destinations.js';
import type { Running } from './forwards/forward-plan.js';
import type { OpenForwards } from './forwards/open-forwards.js';
import { report } from './output/report.js';

/** If this changes, the pool gives up the host's tunnels at once, and does not wait for a new one. */
function identityOf({ username, host, port, jump = [] }: HostOptions): string {
  return JSON.stringify([username, host, port, (jump as HostOptions[]).map(identityOf)]);
}

export interface Reloadable {
  /** Each is changed in place, since the forwards hold them too. */
  destinations: Destination[];
  forwards: OpenForwards;
  read(): Promise<Destination[]>;
}

/** Runs one reload at a time. Requests that come during one, or during the start, share the next. */
export class Reloader {
  readonly #running: Running;
  #subject: Reloadable | undefined;
  #isWanted = false;
  #isBusy = false;

  constructor(running: Running) {
    this.#running = running;
  }

  request(): void {
    this.#isWanted = true;
    void this.#work();
  }

  start(subject: Reloadable): void {
    this.#subject = subject;
    void this.#work();
  }

  async #work(): Promise<void> {
    const { signal } = this.#running;
    if (this.#isBusy || !this.#subject) return;
    this.#isBusy = true;
    while (this.#isWanted && !signal.aborted) {
      this.#isWanted = false;
      await this.#reload(this.#subject).catch((error: unknown) => {
        const line = `reload failed, and the earlier configuration stays in use: ${messageOf(error)}`;
        if (!signal.aborted) report.alert(line, { event: 'reload', ok: false, error });
      });
    }
    this.#isBusy = false;
  }

  async #reload(subject: Reloadable): Promise<void> {
    const { destinations, forwards } = subject;
    // A key that is still broken is news to whoever has just tried to mend it.
    report.forgetWarnings();
    const read = await subject.read();
    // A mistake in a forward shows now, while nothing has changed.
    forwards.plan(read);
    const outcomes = await Promise.all(
      destinations.map((each, index) => this.#renew(each, read[index] ?? each, destinations)),
    );
    this.#running.signal.throwIfAborted();
    outcomes.push(await forwards.replace(forwards.plan(destinations)));
    this.#running.signal.throwIfAborted();
    if (outcomes.every(Boolean)) report.info('reload done', { event: 'reload', ok: true });
    else report.alert('reload done, with failures', { event: 'reload', ok: false });
  }

  /** Gives whether it has logged in under the new settings. */
  async #renew(destination: Destination, next: Destination, all: Destination[]): Promise<boolean> {
    const { pool, signal } = this.#running;
    const before = { ...destination };
    const { name } = before;
    const use = (chosen: Destination): void => {
      Object.assign(destination, chosen);
      pool.updateWithoutCut(all.map(({ host }) => host));
    };
    const hasMoved = identityOf(next.host) !== identityOf(before.host);
    const isReady = (): boolean => pool.status().some((each) => each.name === name && each.state === 'ready');
    const wasReady = isReady();
    try {
      const trial = hasMoved && wasReady ? await checkOwnHost(name, next.host, undefined, signal) : undefined;
      if (trial?.error) throw trial.error;
      use(next);
      await pool.reconnectWithoutCut(name);
      report.info(`${name}: logged in anew`, { host: name });
      return true;
    } catch (error) {
      signal.throwIfAborted();
      // A policy that is new to the pool judges the open tunnels again, so a revoked host key always takes effect.
      const hostKeys = hasMoved ? before.host.hostKeys && { ...before.host.hostKeys } : next.host.hostKeys;
      if (wasReady) use({ ...before, host: { ...before.host, hostKeys } });
      const cause = error instanceof TunnelError ? error.withoutHostName : messageOf(error);
      const outcome = isReady() ? 'keeps its earlier login' : 'is down';
      report.alert(`${name}: could not log in anew, and ${outcome}: ${cause}`, { host: name, error });
      return false;
    }
  }
}
