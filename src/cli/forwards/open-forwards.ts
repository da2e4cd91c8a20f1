import { ENDLESS_DRAIN } from '../../core/dialer.js';
import { messageOf } from '../../core/errors.js';
import { checkLocalPath } from '../../proxy/bind.js';
import { valueOf } from '../../ssh-config/ssh-settings.js';
import type { BoundListener } from '../../index.js';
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

const LISTEN_SETTINGS = ['addressfamily', 'gatewayports', 'streamlocalbindmask'];

/** Equal for two forwards if the listeners of one can serve the other. */
function placeOf({ side, listen, to, destinations }: PlannedForward): string {
  const where =
    side === 'local'
      ? LISTEN_SETTINGS.map((keyword) => valueOf(destinations[0].settings, keyword))
      : destinations.map(({ name }) => name);
  const isAnyPort = 'port' in listen && listen.port === 0;
  return JSON.stringify([side, listen, where, typeof to === 'object' && !isAnyPort ? 'fixed' : to]);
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
  async add(forward: PlannedForward): Promise<OpenForward['via']> {
    const via =
      forward.side === 'local'
        ? await openLocalForward(forward, this.#running)
        : new RemoteForward(forward, this.#running);
    this.#open.push({ forward, place: placeOf(forward), via });
    return via;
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
    for (const each of unwanted) this.#remove(each);

    let isWhole = true;
    for (const forward of missing) {
      try {
        const via = await this.add(forward);
        if (via instanceof RemoteForward) via.open().catch((error: unknown) => this.#tell(error));
      } catch (error) {
        isWhole = false;
        this.#tell(error);
      }
    }
    return isWhole;
  }

  #remove({ forward, via }: OpenForward): void {
    report.info(`${forward.label} is no longer forwarded`);
    for (const listener of via instanceof RemoteForward ? via.abandon() : [via]) {
      void listener
        .close({ drainMs: ENDLESS_DRAIN.ms })
        .catch((error: unknown) => this.#tell(error))
        .then(() => this.#running.listeners.delete(listener));
    }
  }

  #tell(error: unknown): void {
    if (!this.#running.signal.aborted) report.alert(messageOf(error), { error });
  }
}
