import type { Candidate } from '../../core/errors.js';
import { isHostLocal } from '../../core/ip-address.js';
import type { HostStatus } from '../types.js';
import { FreeHosts } from './free-hosts.js';
import type { Host } from './host.js';

/** The hosts of a pool, indexed so that no question of a dial needs a walk over all of them. */
export class HostSet {
  readonly free = new FreeHosts();
  /** For whoever describes all hosts. It is dropped at any change. */
  snapshot: readonly Candidate[] | undefined;
  readonly #freeAt = new Map<string, FreeHosts>();
  readonly #ready = new Set<Host>();
  /** Those whose tunnel is not known to be silent, in the order of their turns as a witness. */
  readonly #witnesses = new Set<Host>();
  readonly #failedPermanently = new Set<Host>();
  #byId = new Map<string, Host>();
  #serving = new Map<string, Host[]>();
  #localNames = new Set<string>();
  #local: Host[] = [];
  #all: Host[] = [];
  #statuses: HostStatus[] | undefined;

  get all(): readonly Host[] {
    return this.#all;
  }

  /** Those that we reach at a loopback address, and bad entries, whose address is not known. */
  get local(): readonly Host[] {
    return this.#local;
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
    return (this.#statuses ??= this.#all.map((host) => host.status()));
  }

  get(id: string): Host | undefined {
    return this.#byId.get(id);
  }

  /** This and the next two take a canonical host name. */
  serving(hostname: string): readonly Host[] | undefined {
    return this.#serving.get(hostname);
  }

  hasLocal(hostname: string): boolean {
    return this.#localNames.has(hostname);
  }

  freeAt(hostname: string): FreeHosts | undefined {
    return this.#freeAt.get(hostname);
  }

  /** A host whose answer would show that our own network works. They take turns, since one may be dead too. */
  nextWitness(): Host | undefined {
    const [host] = this.#witnesses;
    if (host && this.#witnesses.delete(host)) this.#witnesses.add(host);
    return host;
  }

  replace(hosts: Host[]): void {
    const before = this.#all;
    this.#all = hosts;
    this.#byId = new Map(hosts.map((host) => [host.id, host]));
    // Behind a jump host or a `via`, a loopback address is another machine's.
    this.#local = hosts.filter(
      ({ hostname, settings }) =>
        !settings || (!settings.jump && !settings.via && isHostLocal({ host: hostname, port: 0 })),
    );
    this.#localNames = new Set(this.#local.flatMap(({ hostname }) => hostname || []));
    this.#serving = new Map();
    for (const host of hosts) {
      for (const target of new Set(host.entry.serves)) {
        const serving = this.#serving.get(target) ?? [];
        serving.push(host);
        this.#serving.set(target, serving);
      }
    }
    for (const host of new Set([...before, ...hosts])) this.refresh(host);
  }

  refresh(host: Host): void {
    this.snapshot = undefined;
    const member = this.get(host.id) === host;
    this.#ready[member && host.state === 'ready' ? 'add' : 'delete'](host);
    this.#witnesses[member && host.tunnel?.silent === false ? 'add' : 'delete'](host);
    this.#failedPermanently[member && host.failedPermanently ? 'add' : 'delete'](host);
    this.refreshLoad(host);
  }

  /** Returns whether the host has just become free. */
  refreshLoad(host: Host): boolean {
    this.#statuses = undefined;
    const wasFree = this.free.has(host);
    const { hostname } = host;
    const here = this.#freeAt.get(hostname) ?? new FreeHosts();
    const free = this.get(host.id) === host && host.free;
    for (const index of [this.free, here]) {
      if (free) index.set(host);
      else index.delete(host);
    }
    if (here.size > 0) this.#freeAt.set(hostname, here);
    else this.#freeAt.delete(hostname);
    return free && !wasFree;
  }
}
