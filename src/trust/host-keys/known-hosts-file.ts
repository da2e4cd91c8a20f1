// One known_hosts file on disk: reads it again when it has changed, and appends to it.
import { mkdir, open, readFile, stat } from 'node:fs/promises';
import { dirname } from 'node:path';
import { ignore } from '../../core/callback.js';
import { codeOf, messageOf } from '../../core/errors.js';
import { KnownHostsIndex } from './known-hosts-index.js';
import { sharedRead } from './shared-read.js';
import { WeakCache } from '../../core/weak-cache.js';

const MAX_FILE_BYTES = 256 * 1024 * 1024;
const NEWLINE = 0x0a;

export interface Snapshot {
  path: string;
  index: KnownHostsIndex;
  /** Why the file counts as empty although it is there. */
  problem?: string;
  /** ssh would read it, so we must not go on as if it revoked nothing. */
  tooLarge?: boolean;
}

export class KnownHostsFile {
  /** Policies that name the same file share it, so they neither parse it twice nor interleave their lines. */
  static readonly #files = new WeakCache<KnownHostsFile>(0);

  static at(path: string): KnownHostsFile {
    return KnownHostsFile.#files.get(path, () => new KnownHostsFile(path));
  }

  readonly path: string;
  #last: { stamp: string | undefined; bytes: Buffer; index: KnownHostsIndex } | undefined;
  readonly #turns = new Map<string, Promise<unknown>>();

  private constructor(path: string) {
    this.path = path;
  }

  /** The file as it is now. Never rejects. */
  readonly read: () => Promise<Snapshot> = sharedRead(() =>
    this.#refresh().catch((thrown: unknown) => {
      const code = codeOf(thrown) ?? messageOf(thrown);
      return this.#empty(code === 'ENOENT' || code === 'ENOTDIR' ? undefined : `cannot be read (${code})`);
    }),
  );

  #empty(problem?: string): Snapshot {
    this.#last = undefined;
    return { path: this.path, index: new KnownHostsIndex(), problem };
  }

  async #refresh(): Promise<Snapshot> {
    const { path } = this;
    const now = Date.now();
    const stats = await stat(path);
    // A character device is /dev/null, in practice. A pipe would never open.
    if (!stats.isFile()) return this.#empty(stats.isCharacterDevice() ? undefined : 'is not a file');
    if (stats.size > MAX_FILE_BYTES) {
      return { ...this.#empty(`is larger than ${MAX_FILE_BYTES / 2 ** 20} MiB`), tooLarge: true };
    }
    const stamp = [stats.dev, stats.ino, stats.size, stats.mtimeMs, stats.ctimeMs].join();
    const last = this.#last;
    if (last?.stamp === stamp) return { path, index: last.index };

    const bytes = await readFile(path);
    const appended =
      last &&
      (last.bytes.length === bytes.length || last.bytes.at(-1) === NEWLINE) &&
      last.bytes.equals(bytes.subarray(0, last.bytes.length));
    const index = appended ? last.index : new KnownHostsIndex();
    await index.extend(bytes.subarray(appended ? last.bytes.length : 0));
    // A second edit within one tick of the file system's clock would leave the stamp as it is.
    const tickMs = stats.ctimeMs % 1000 === 0 ? 2000 : 50;
    this.#last = { stamp: Math.abs(now - stats.ctimeMs) > tickMs ? stamp : undefined, bytes, index };
    return { path, index };
  }

  /** Runs `task` once the earlier tasks for this host have ended. */
  async inTurn<T>(name: string, task: () => Promise<T>): Promise<T> {
    const result = (this.#turns.get(name) ?? Promise.resolve()).then(task);
    const ended = result.catch(ignore);
    this.#turns.set(name, ended);
    await ended;
    if (this.#turns.get(name) === ended) this.#turns.delete(name);
    return result;
  }

  append(line: string): Promise<void> {
    // All lines take turns, under a name that no host has.
    return this.inTurn('', async () => {
      await makeFolder(dirname(this.path));
      const file = await open(this.path, 'a+', 0o600);
      try {
        const { size } = await file.stat();
        const end = Buffer.of(NEWLINE);
        if (size > 0) await file.read(end, 0, 1, size - 1);
        // One write in append mode, which another process's line cannot split.
        await file.appendFile(`${end[0] === NEWLINE ? '' : '\n'}${line}\n`);
      } finally {
        await file.close();
      }
    });
  }
}

/** Node's recursive mkdir never returns where the system answers ENOENT in a folder that exists, as in /proc. */
async function makeFolder(path: string): Promise<void> {
  if (path === dirname(path) || (await stat(path).catch(() => undefined))) return;
  await makeFolder(dirname(path));
  await mkdir(path, 0o700).catch((error: unknown) => {
    if (codeOf(error) !== 'EEXIST') throw error;
  });
}
