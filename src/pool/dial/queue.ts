import type { HostSet } from '../host/host-set.js';
import type { Host } from '../host/host.js';
import type { HedgedDial } from './hedged-dial.js';

/** Dials that wait for the same hosts. If the first cannot go, none of them can. */
interface Group {
  key: string;
  /** By order of arrival. */
  dials: HedgedDial[];
  /** By id, since `update` may replace a host. Missing if every host is a candidate. */
  candidates?: Set<string>;
  tried: string[];
  /** They have no open, and so count against `waitingDials`. */
  counted: boolean;
  /** They have nowhere else to go. */
  stranded: boolean;
}

function isCandidate({ candidates }: Group, { id }: Host): boolean {
  return candidates?.has(id) ?? true;
}

/** Where a dial belongs in a list by order of arrival. */
function placeOf(dials: HedgedDial[], { order }: HedgedDial): number {
  let [low, high] = [0, dials.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((dials[middle]?.order ?? Infinity) < order) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The dials that wait for a tunnel. Of those that a host could take, the one that came first is offered first. */
export class DialQueue {
  readonly #hosts: HostSet;
  readonly #groups = new Map<string, Group>();
  readonly #groupOf = new Map<HedgedDial, Group>();
  /** Dials whose hosts have to be worked out anew. */
  readonly #unrouted: Group = { key: '', dials: [], tried: [], counted: false, stranded: false };
  /** The groups that have a new chance, and the hosts that gave it. */
  readonly #woken = new Map<Group, Set<Host>>();
  readonly #totals: { waitingDials: number };
  #counted = 0;

  constructor(hosts: HostSet, totals: { waitingDials: number }) {
    this.#hosts = hosts;
    this.#totals = totals;
  }

  /** How many dials wait with no open anywhere. */
  get counted(): number {
    return this.#counted;
  }

  get empty(): boolean {
    return this.#groupOf.size === 0;
  }

  /** Equal for dials that wait together, and missing for one that does not wait. */
  keyOf(dial: HedgedDial): string | undefined {
    return this.#groupOf.get(dial)?.key;
  }

  /** By order of arrival. */
  all(): HedgedDial[] {
    return [...this.#groupOf.keys()].sort((a, b) => a.order - b.order);
  }

  /** Has a dial offered in its turn, whatever the hosts do. */
  reroute(dial: HedgedDial): void {
    this.#move(dial, this.#unrouted);
  }

  /** None of its candidates can take it now. */
  wait(dial: HedgedDial, candidates: readonly Host[]): void {
    const [opening, onLiveTunnel] = [dial.openingOn !== undefined, dial.onLiveTunnel];
    const idsOf = (hosts: readonly Host[]): string[] => hosts.map(({ id }) => id);
    const [ids, tried] = [candidates === this.#hosts.all ? undefined : idsOf(candidates), idsOf(dial.tried)];
    const key = JSON.stringify([ids, tried, opening, onLiveTunnel]);
    let group = this.#groups.get(key);
    if (!group) {
      group = {
        key,
        dials: [],
        candidates: ids && new Set(ids),
        tried,
        counted: !opening,
        stranded: !onLiveTunnel,
      };
      this.#groups.set(key, group);
      if (group.stranded) for (const host of candidates) host.capDelay();
    }
    this.#woken.delete(group);
    this.#move(dial, group);
  }

  remove(dial: HedgedDial): void {
    const group = this.#groupOf.get(dial);
    if (!group) return;
    this.#groupOf.delete(dial);
    group.dials.splice(placeOf(group.dials, dial), 1);
    if (group.counted) this.#count(-1);
    if (group.dials.length > 0) return;
    this.#groups.delete(group.key);
    this.#woken.delete(group);
  }

  /** A host can take a dial now, or never will. */
  wake(host: Host): void {
    for (const group of this.#groups.values()) {
      if (isCandidate(group, host) && !group.tried.includes(host.id))
        this.#woken.set(group, (this.#woken.get(group) ?? new Set<Host>()).add(host));
    }
  }

  /** The earliest dial that has a new chance. It stays the next until it is removed, or told to `wait`. */
  next(): HedgedDial | undefined {
    let [earliest] = this.#unrouted.dials;
    for (const [group, hosts] of this.#woken) {
      for (const host of hosts) {
        if (host.failedPermanently || host.free) break;
        hosts.delete(host);
      }
      const [first] = group.dials;
      if (hosts.size === 0) this.#woken.delete(group);
      else if (first && first.order < (earliest?.order ?? Infinity)) earliest = first;
    }
    return earliest;
  }

  isAwaited(host: Host): boolean {
    for (const group of this.#groups.values()) if (group.stranded && isCandidate(group, host)) return true;
    return false;
  }

  /** Who has to go when too many wait: the last of the longest group, so that a dead host's dials crowd out no others. */
  surplus(newcomer: HedgedDial): HedgedDial {
    let longest = this.#groupOf.get(newcomer)?.dials ?? [];
    for (const { counted, dials } of this.#groups.values()) {
      if (counted && dials.length > longest.length) longest = dials;
    }
    return longest.at(-1) ?? newcomer;
  }

  #move(dial: HedgedDial, group: Group): void {
    if (this.#groupOf.get(dial) === group) return;
    this.remove(dial);
    this.#groupOf.set(dial, group);
    group.dials.splice(placeOf(group.dials, dial), 0, dial);
    if (group.counted) this.#count(1);
  }

  #count(change: number): void {
    this.#counted += change;
    this.#totals.waitingDials += change;
  }
}
