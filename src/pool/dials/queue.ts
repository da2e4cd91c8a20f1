import { type Entry, type HostSet, isFree } from '../hosts/host-set.js';
import { Supervisor } from '../hosts/supervisor.js';
import type { Race } from './race.js';

/** Dials that wait for the same hosts. If the first cannot go, none of them can. */
interface Group {
  key: string;
  /** By order of arrival. */
  races: Race[];
  /** By name, since `update` may replace a host. Missing if every host is a candidate. */
  candidates?: Set<string>;
  tried: string[];
  /** They have no open, and so count against `waitingDials`. */
  counted: boolean;
  /** They have nowhere else to go. */
  stranded: boolean;
}

function isCandidate({ candidates }: Group, { name }: Entry): boolean {
  return candidates?.has(name) ?? true;
}

/** Where a dial belongs in a list by order of arrival. */
function placeOf(races: Race[], { order }: Race): number {
  let [low, high] = [0, races.length];
  while (low < high) {
    const middle = (low + high) >>> 1;
    if ((races[middle]?.order ?? Infinity) < order) low = middle + 1;
    else high = middle;
  }
  return low;
}

/** The dials that wait for a tunnel. Of those that a host could take, the one that came first is offered first. */
export class DialQueue {
  readonly #hosts: HostSet;
  readonly #groups = new Map<string, Group>();
  readonly #groupOf = new Map<Race, Group>();
  /** Dials whose hosts have to be worked out anew. */
  readonly #unrouted: Group = { key: '', races: [], tried: [], counted: false, stranded: false };
  /** The groups that have a new chance, and the hosts that gave it. */
  readonly #woken = new Map<Group, Set<Entry>>();
  #counted = 0;

  constructor(hosts: HostSet) {
    this.#hosts = hosts;
  }

  /** How many dials wait with no open anywhere. */
  get counted(): number {
    return this.#counted;
  }

  get empty(): boolean {
    return this.#groupOf.size === 0;
  }

  /** Equal for dials that wait together, and missing for one that does not wait. */
  keyOf(race: Race): string | undefined {
    return this.#groupOf.get(race)?.key;
  }

  /** By order of arrival. */
  all(): Race[] {
    return [...this.#groupOf.keys()].sort((a, b) => a.order - b.order);
  }

  /** Has a dial offered in its turn, whatever the hosts do. */
  reroute(race: Race): void {
    this.#move(race, this.#unrouted);
  }

  /** None of its candidates can take it now. */
  wait(race: Race, candidates: readonly Entry[]): void {
    const { opening, onLiveTunnel } = race;
    const namesOf = (entries: readonly Entry[]): string[] => entries.map(({ name }) => name);
    const [names, tried] = [
      candidates === this.#hosts.all ? undefined : namesOf(candidates),
      namesOf(race.tried),
    ];
    const key = JSON.stringify([names, tried, opening, onLiveTunnel]);
    let group = this.#groups.get(key);
    if (!group) {
      group = {
        key,
        races: [],
        candidates: names && new Set(names),
        tried,
        counted: !opening,
        stranded: !onLiveTunnel,
      };
      this.#groups.set(key, group);
      if (group.stranded) for (const host of candidates) if (host instanceof Supervisor) host.hurry();
    }
    this.#woken.delete(group);
    this.#move(race, group);
  }

  remove(race: Race): void {
    const group = this.#groupOf.get(race);
    if (!group) return;
    this.#groupOf.delete(race);
    group.races.splice(placeOf(group.races, race), 1);
    if (group.counted) this.#counted--;
    if (group.races.length > 0) return;
    this.#groups.delete(group.key);
    this.#woken.delete(group);
  }

  /** A host can take a dial now, or never will. */
  wake(host: Entry): void {
    for (const group of this.#groups.values()) {
      if (isCandidate(group, host) && !group.tried.includes(host.name))
        this.#woken.set(group, (this.#woken.get(group) ?? new Set<Entry>()).add(host));
    }
  }

  /** The earliest dial that has a new chance. It stays the next until it is removed, or told to `wait`. */
  next(): Race | undefined {
    let [earliest] = this.#unrouted.races;
    for (const [group, hosts] of this.#woken) {
      for (const host of hosts) {
        if (host.failedPermanently || isFree(host)) break;
        hosts.delete(host);
      }
      const [first] = group.races;
      if (hosts.size === 0) this.#woken.delete(group);
      else if (first && first.order < (earliest?.order ?? Infinity)) earliest = first;
    }
    return earliest;
  }

  isAwaited(host: Supervisor): boolean {
    for (const group of this.#groups.values()) if (group.stranded && isCandidate(group, host)) return true;
    return false;
  }

  /** Who has to go when too many wait: the last of the longest group, so that a dead host's dials crowd out no others. */
  surplus(newcomer: Race): Race {
    let longest = this.#groupOf.get(newcomer)?.races ?? [];
    for (const { counted, races } of this.#groups.values()) {
      if (counted && races.length > longest.length) longest = races;
    }
    return longest.at(-1) ?? newcomer;
  }

  #move(race: Race, group: Group): void {
    if (this.#groupOf.get(race) === group) return;
    this.remove(race);
    this.#groupOf.set(race, group);
    group.races.splice(placeOf(group.races, race), 0, race);
    if (group.counted) this.#counted++;
  }
}
