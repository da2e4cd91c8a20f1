// One RevokedHostKeys file on disk. It is read for every verdict, and parsed again only when it has changed.
import { readFile, stat } from 'node:fs/promises';
import { resolve } from 'node:path';
import { codeOf, messageOf } from '../../core/errors.js';
import { WeakCache } from '../../core/weak-cache.js';
import { TurnBudget } from '../keys/work/turn-budget.js';
import { HostCertificate } from './host-certificate.js';
import type { HostKey, HostKeyRefusal } from './policy.js';
import { RevocationList } from './revocation-list.js';
import { sharedRead } from './shared-read.js';

const MAX_FILE_BYTES = 16 * 1024 * 1024;

/** Hosts that waited for one read all search the list's serial numbers in the same instant. */
const searches = new TurnBudget();

export class RevocationFile {
  static readonly #files = new WeakCache<RevocationFile>(0);

  static at(given: string): RevocationFile {
    const path = resolve(given);
    return RevocationFile.#files.get(path, () => new RevocationFile(path));
  }

  readonly #path: string;
  #last: { bytes: Buffer; list: RevocationList } | undefined;

  private constructor(path: string) {
    this.#path = path;
  }

  /** The list as it is now. */
  readonly read: () => Promise<RevocationList> = sharedRead(() =>
    this.#refresh().catch((cause: unknown) => {
      const problem = codeOf(cause) ?? messageOf(cause);
      throw new Error(`RevokedHostKeys ${this.#path} cannot be read (${problem})`, { cause });
    }),
  );

  /** As in ssh, a list that cannot be read refuses every host. */
  async refusalOf(key: HostKey, signal?: AbortSignal): Promise<HostKeyRefusal | undefined> {
    let list: RevocationList;
    try {
      list = await this.read();
    } catch (thrown) {
      return { reason: 'host-key-unknown', detail: `${messageOf(thrown)}, so no host is trusted` };
    }
    const revoked = (subject: string): HostKeyRefusal => ({
      reason: 'host-key-revoked',
      detail: `${subject} is in RevokedHostKeys ${this.#path}`,
    });
    if (list.hasKey(key.blob)) return revoked('It');
    const certificate = HostCertificate.of(key);
    if (!certificate) return undefined;
    if (list.hasKey(certificate.fields.authority)) {
      return revoked(`Its certificate's authority ${certificate.signer}`);
    }
    const mark = await searches.run(() => list.revokes(certificate.fields), signal);
    return mark === undefined ? undefined : revoked(`Its certificate's ${mark}`);
  }

  async #refresh(): Promise<RevocationList> {
    const stats = await stat(this.#path);
    // A pipe would never open, and a device might never end.
    if (!stats.isFile() && this.#path !== '/dev/null') throw new Error('it is not a file');
    if (stats.size > MAX_FILE_BYTES) throw new Error(`it is larger than ${MAX_FILE_BYTES / 2 ** 20} MiB`);
    const bytes = await readFile(this.#path);
    if (!this.#last?.bytes.equals(bytes)) this.#last = { bytes, list: await RevocationList.parse(bytes) };
    return this.#last.list;
  }
}
