// The entries of one known_hosts file, ready to be searched. Long work is done in slices, between which
// the event loop runs.
import { setImmediate as nextTurn } from 'node:timers/promises';
import { ignore } from '../../core/callback.js';
import { covers, literalNames, parseLine, type Entry } from './known-hosts-line.js';
import { decodeBareKey } from '../keys/certificate.js';
import { dropOldest } from '../../core/weak-cache.js';

const SLICE_BYTES = 128 * 1024;
const SLICE_ENTRIES = 1000;
const MAX_REMEMBERED_NAMES = 32_768;

interface Scan {
  /** How many of the entries that must be tried have been. */
  done: number;
  found: Entry[];
}

function add(map: Map<string, Entry[]>, key: string, entry: Entry): void {
  const entries = map.get(key);
  if (entries) entries.push(entry);
  else map.set(key, [entry]);
}

function isWhole(entry: Entry): boolean {
  return decodeBareKey(entry.type, entry.base64) !== undefined;
}

export class KnownHostsIndex {
  readonly #byName = new Map<string, Entry[]>();
  readonly #byKey = new Map<string, Entry[]>();
  /** Hashed names and patterns, each of which has to be tried against each host. */
  readonly #toTry: Entry[] = [];
  readonly #authorities: Entry[] = [];
  readonly #scans = new Map<string, Scan>();
  #lines = 0;
  #queue: Promise<void> = Promise.resolve();

  /** Adds lines that follow those already read. */
  async extend(bytes: Buffer): Promise<void> {
    for (let start = 0; start < bytes.length;) {
      if (start > 0) await nextTurn();
      const end = bytes.indexOf('\n', start + SLICE_BYTES) + 1 || bytes.length;
      const lines = bytes
        .toString('utf8', start, end)
        .replaceAll('\0', '')
        .split(/\r\n?|\n/);
      if (lines.at(-1) === '') lines.pop();
      for (const text of lines) this.#add(parseLine(text, ++this.#lines));
      start = end;
    }
  }

  #add(entry: Entry | undefined): void {
    // Every key starts with the length of its type's name. Its type does not matter: any key makes its host known.
    if (!entry?.base64.startsWith('AAAA')) return;
    if (entry.marker === '@cert-authority') {
      this.#authorities.push(entry);
      return;
    }
    add(this.#byKey, entry.base64, entry);
    const names = literalNames(entry);
    for (const name of names ?? []) add(this.#byName, name, entry);
    if (!names) this.#toTry.push(entry);
  }

  /** The entries for this host that hold this key. It needs no scan, so a known host never waits for one. */
  async withKey(name: string, base64: string, signal: AbortSignal): Promise<Entry[]> {
    const sameKey = this.#byKey.get(base64) ?? [];
    const entries =
      sameKey.length > SLICE_ENTRIES
        ? (await this.lookUp(name, signal)).filter((entry) => entry.base64 === base64)
        : sameKey.filter((entry) => covers(entry, name));
    return entries.filter(isWhole);
  }

  authoritiesFor(names: string[]): Entry[] {
    return this.#authorities.filter((entry) => names.some((name) => covers(entry, name)) && isWhole(entry));
  }

  /** This host's keys, revoked ones too, in the file's order. */
  async lookUp(name: string, signal: AbortSignal): Promise<Entry[]> {
    const scan = this.#scans.get(name) ?? { done: 0, found: [] };
    this.#scans.set(name, scan);
    dropOldest(this.#scans, MAX_REMEMBERED_NAMES);
    const left = this.#toTry.length - scan.done;
    if (left > SLICE_ENTRIES / 10) {
      // One at a time: a thousand scans that took turns would all end late.
      const turn = this.#queue.then(() => this.#scanInSlices(name, scan, signal));
      this.#queue = turn.catch(ignore);
      await turn;
    } else {
      this.#scanSlice(name, scan);
    }
    return [...(this.#byName.get(name) ?? []), ...scan.found].filter(isWhole).sort((a, b) => a.line - b.line);
  }

  async #scanInSlices(name: string, scan: Scan, signal: AbortSignal): Promise<void> {
    while (scan.done < this.#toTry.length) {
      signal.throwIfAborted();
      this.#scanSlice(name, scan);
      await nextTurn();
    }
  }

  #scanSlice(name: string, scan: Scan): void {
    const entries = this.#toTry.slice(scan.done, scan.done + SLICE_ENTRIES);
    scan.found.push(...entries.filter((entry) => covers(entry, name)));
    scan.done += entries.length;
  }
}
