import type { Candidate } from '../../core/errors.js';
import type { HostStatus } from '../types.js';
import type { BadEntry } from './bad-entry.js';
import { FreeHosts } from './free-hosts.js';
import { Supervisor } from './supervisor.js';

export type Entry = Supervisor | BadEntry;

/** Whether it can take one more dial now. */
export function isFree(entry: Entry): entry is Supervisor {
  return entry instanceof Supervisor && entry.tunnel?.usable === true && !entry.slots.full;
}

/** The hosts of a pool, indexed so that no question of a dial needs a walk over all of them. */
export class HostSet {
  readonly free = new FreeHosts();
  /** For whoever describes all hosts. It is dropped at any change. */
  snapshot: readonly Candidate[] | undefined;
  readonly #freeAt = new Map<string, FreeHosts>();
  readonly #ready = new Set<Entry>();
  readonly #failedPermanently = new Set<Entry>();
  #byName = new Map<string, Entry>();
  #serving = new Map<string, Entry[]>();
  #all: Entry[] = [];
  #statuses: HostStatus[] | undefined;

  get all(): readonly Entry[] {
    return this.#all;
  }

  get readyCount(): number {
    return this.#ready.size;
  }

  get failedPermanentlyCount(): number {
    return this.#failedPermanently.size;
  }

  /** For the caller's `route`. A thousand dials that are routed in one go share one list. */
  statuses(): readonly HostStatus[] {
    if (!this.#statuses) queueMicrotask(() => (this.#statuses = undefined));
    return (this.#statuses ??= this.#all.map((entry) => entry.status()));
  }

  named(name: string): Entry | undefined {
    return this.#byName.get(name);
  }

  /** Both take a canonical host. */
  serving(host: string): readonly Entry[] | undefined {
    return this.#serving.get(host);
  }

  freeAt(host: string): FreeHosts | undefined {
    return this.#freeAt.get(host);
  }

  replace(byName: Map<string, Entry>): void {
    const before = this.#all;
    this.#byName = byName;
    this.#all = [...byName.values()];
    this.#serving = new Map();
    for (const entry of this.#all) {
      for (const target of new Set(entry.serves)) {
        const entries = this.#serving.get(target) ?? [];
        entries.push(entry);
        this.#serving.set(target, entries);
      }
    }
    for (const entry of new Set([...before, ...this.#all])) this.refresh(entry);
  }

  refresh(entry: Entry): void {
    this.snapshot = this.#statuses = undefined;
    const member = this.#byName.get(entry.name) === entry;
    this.#ready[member && entry instanceof Supervisor && entry.staysReady ? 'add' : 'delete'](entry);
    this.#failedPermanently[member && entry.failedPermanently ? 'add' : 'delete'](entry);
    if (entry instanceof Supervisor) this.refreshLoad(entry);
  }

  /** Returns whether the host has just become free. */
  refreshLoad(host: Supervisor): boolean {
    this.#statuses = undefined;
    const wasFree = this.free.has(host);
    const { address } = host;
    const here = this.#freeAt.get(address) ?? new FreeHosts();
    const free = this.#byName.get(host.name) === host && isFree(host);
    for (const index of [this.free, here]) {
      if (free) index.set(host);
      else index.delete(host);
    }
    if (here.size > 0) this.#freeAt.set(address, here);
    else this.#freeAt.delete(address);
    return free && !wasFree;
  }
}
