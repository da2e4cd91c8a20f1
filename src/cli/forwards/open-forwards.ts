import { ENDLESS_DRAIN } from '../../core/dialer.js';
import { messageOf } from '../../core/errors.js';
import { checkLocalPath } from '../../proxy/bind.js';
import { valueOf } from '../../ssh-config/ssh-settings.js';
import type { BoundListener } from '../../index.js';
import type { Bind } from '../args/forward-spec.js';
import type { Destination } from '../destinations.js';
import { report } from '../output/report.js';
import { planForwards, type PlannedForward, type Running } from './forward-plan.js';
import { hostsFor, openLocalForward } from './local-forward.js';
import { RemoteForward } from './remote-forward.js';

interface OpenForward {
  /** Its listeners read this for each client, so a change to it needs no new listener. */
  forward: PlannedForward;
  place: string;
  via: BoundListener | RemoteForward;
}

/** The keywords that decide how this machine listens at an address. */
function keywordsFor(at: Bind): string[] {
  if ('path' in at) return ['streamlocalbindmask'];
  if (at.host === undefined) return ['addressfamily', 'gatewayports'];
  return at.host === 'localhost' || at.host === '*' ? ['addressfamily'] : [];
}

/** Equal for two forwards if the listeners of one can serve the other. */
function placeOf({ side, listen, to, destinations: [{ settings }] }: PlannedForward): string {
  const how = side === 'local' ? keywordsFor(listen).map((keyword) => valueOf(settings, keyword)) : [];
  const isAnyPort = 'port' in listen && listen.port === 0;
  return JSON.stringify([side, listen, how, typeof to === 'object' && !isAnyPort ? 'fixed' : to]);
}

/** The forwards that the command has, which follow ssh's configuration. */
export class OpenForwards {
  readonly #running: Running;
  #open: OpenForward[] = [];

  constructor(running: Running) {
    this.#running = running;
  }

  get remote(): RemoteForward[] {
    return this.#open.flatMap(({ via }) => (via instanceof RemoteForward ? via : []));
  }

  /** Throws for a target that no connection could reach. */
  plan(destinations: Destination[]): PlannedForward[] {
    const { args } = this.#running;
    const plan = planForwards(args, destinations);
    for (const forward of plan) {
      if (typeof forward.to !== 'object') continue;
      if (forward.side === 'local') hostsFor(forward, forward.to, args.replicas);
      else checkLocalPath(forward.label, forward.to);
    }
    return plan;
  }

  /** A remote forward asks no host until its `open` is called. */
  async add(forward: PlannedForward): Promise<void> {
    const via =
      forward.side === 'local'
        ? await openLocalForward(forward, this.#running)
        : new RemoteForward(forward, this.#running);
    this.#open.push({ forward, place: placeOf(forward), via });
  }

  /** From now on it has these. Connections that are open run to their end. Gives whether all could be opened. */
  async replace(plan: PlannedForward[]): Promise<boolean> {
    const unwanted = this.#open;
    const missing: PlannedForward[] = [];
    this.#open = [];
    for (const forward of plan) {
      const index = unwanted.findIndex(({ place }) => place === placeOf(forward));
      const [kept] = index < 0 ? [] : unwanted.splice(index, 1);
      if (kept) this.#open.push({ ...kept, forward: Object.assign(kept.forward, forward) });
      else missing.push(forward);
    }
    for (const { forward, via } of unwanted) {
      if (via instanceof RemoteForward) this.#close(via.keepOnly([]));
      else {
        report.info(`${forward.label} is no longer forwarded`);
        this.#close([via]);
      }
    }
    for (const { forward, via } of this.#open) {
      if (via instanceof RemoteForward) this.#close(via.keepOnly(forward.destinations));
    }

    const outcomes: boolean[] = [];
    for (const forward of missing) outcomes.push(await this.#succeeds(this.add(forward)));
    outcomes.push(...(await Promise.all(this.remote.map((each) => this.#ask(each)))));
    return outcomes.every(Boolean);
  }

  /** Waits for the answers of its new hosts that are up. Those that are down, or refuse, are asked again meanwhile. */
  async #ask(forward: RemoteForward): Promise<boolean> {
    const ready = this.#running.pool.status().filter(({ state }) => state === 'ready');
    const names = forward.unasked
      .map(({ name }) => name)
      .filter((name) => ready.some((up) => up.name === name));
    await Promise.race([
      this.#succeeds(forward.open()),
      Promise.all(names.map((name) => forward.answered(name))),
    ]);
    return names.every((name) => forward.isServedBy(name));
  }

  #close(listeners: BoundListener[]): void {
    for (const listener of listeners) {
      void this.#succeeds(listener.close({ drainMs: ENDLESS_DRAIN.ms })).then(() =>
        this.#running.listeners.delete(listener),
      );
    }
  }

  /** Logs a failure. */
  async #succeeds(work: Promise<void>): Promise<boolean> {
    try {
      await work;
      return true;
    } catch (error) {
      if (!this.#running.signal.aborted) report.alert(messageOf(error), { error });
      return false;
    }
  }
}
