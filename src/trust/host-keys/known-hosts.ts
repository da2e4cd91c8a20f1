import { join, resolve } from 'node:path';
import {
  checkArray,
  checkBoolean,
  checkObject,
  checkString,
  optionError,
  optional,
} from '../../core/check.js';
import { detached } from '../../core/context.js';
import { codeOf, messageOf } from '../../core/errors.js';
import type { HostKey, HostKeyContext, HostKeyPolicy, HostKeyRefusal } from './policy.js';
import { KnownHostsFile, type Snapshot } from './known-hosts-file.js';
import type { KnownHostsIndex } from './known-hosts-index.js';
import { recordName, type Entry, hashedName } from './known-hosts-line.js';
import { bareKeyOf, certificateType } from '../keys/certificate.js';
import { CA_ALGORITHMS, CERTIFICATE_TYPES, HostCertificate } from './host-certificate.js';
import { bestFirst, decodePublicKey, fingerprintOf } from '../keys/public-key.js';
import { homeFolder, sshFolder, systemSshFolder } from '../../core/ssh-folder.js';

export interface KnownHostsOptions {
  /** Default: ssh's own, `~/.ssh/known_hosts` and `/etc/ssh/ssh_known_hosts`, and each with a `2` after it. */
  files?: string[];
  /** Trust a host that has no key on record, and append its key to the first file. Default: false. */
  acceptNew?: boolean;
}

/** What only ssh's configuration can set, and the words that suit whoever uses it. */
export interface KnownHostsRules {
  /** CASignatureAlgorithms. */
  caAlgorithms: readonly string[];
  /** HashKnownHosts. */
  hashesNames?: boolean;
  /** Whether there are RevokedHostKeys, which may name any host's certificate. */
  hasRevocationList?: boolean;
  /** Judges a new key that could not be written to `path`. Without it, that key is refused. */
  unrecorded?(name: string, key: HostKey, path: string, problem: string): true | HostKeyRefusal;
  /** The name of the setting that lists the host-key algorithms. */
  algorithmsSetting: string;
  /** How to trust a new host, other than by connecting with ssh. */
  cure(key: HostKey): string;
}

const USUAL_RULES: KnownHostsRules = {
  caAlgorithms: CA_ALGORITHMS,
  algorithmsSetting: 'algorithms.hostKey',
  cure: ({ fingerprint }) =>
    `set hostKeys to pinnedHostKeys(['${fingerprint}']) or knownHosts({ acceptNew: true })`,
};

/** An entry, its file, and that with its line. */
type Found = Entry & { path: string; place: string };
type Verdict = true | HostKeyRefusal;

function defaultPaths(): string[] {
  const folder = sshFolder();
  const paths = [
    ...(folder ? [join(folder, 'known_hosts')] : []),
    join(systemSshFolder(), 'ssh_known_hosts'),
  ];
  return paths.flatMap((path) => [path, `${path}2`]);
}

function checkPath(name: string, value: unknown): string {
  const path = checkString(name, value);
  if (/\p{Cc}| AAAA/u.test(path)) {
    throw optionError(
      name,
      `must be a file's path, not its contents. To give keys directly, use pinnedHostKeys`,
    );
  }
  return path.startsWith('~/') ? join(homeFolder(), path.slice(2)) : resolve(path);
}

function unknown(detail: string): HostKeyRefusal {
  return { reason: 'host-key-unknown', detail };
}

/** As in ssh, a type does not count if the first key on record of that type is revoked. */
function typesOnRecord(entries: Entry[]): string[] {
  const revoked = new Set(entries.flatMap((entry) => (entry.marker ? entry.base64 : [])));
  return bestFirst(entries.map((entry) => entry.type)).filter((type) => {
    const first = entries.find((entry) => entry.type === type && !entry.marker);
    return first !== undefined && !revoked.has(first.base64);
  });
}

function changed(name: string, entry: Found): HostKeyRefusal {
  const fingerprint = fingerprintOf(bareKeyOf(Buffer.from(entry.base64, 'base64')));
  const quoted = (word: string): string => `'${word.replaceAll("'", `'\\''`)}'`;
  return {
    reason: 'host-key-changed',
    detail:
      `${entry.place} has ${entry.type} ${fingerprint}. Someone may be intercepting the connection. ` +
      `If the host really has a new key, remove the old one with: ssh-keygen -R ${quoted(name)} -f ${quoted(entry.path)}`,
  };
}

/** What the files say of one host at one moment. */
class HostRecords {
  readonly #snapshots: Snapshot[];
  readonly #rules: KnownHostsRules;
  readonly #context: HostKeyContext;
  readonly #name: string;
  /** Without the port. */
  readonly #bareName: string;

  constructor(snapshots: Snapshot[], rules: KnownHostsRules, context: HostKeyContext) {
    this.#snapshots = snapshots;
    this.#rules = rules;
    this.#context = context;
    this.#name = recordName(context.hostname, context.port);
    this.#bareName = recordName(context.hostname, 22);
  }

  async keyTypes(): Promise<string[]> {
    const entries = await this.#entries();
    const types = typesOnRecord(entries);
    if ((await this.#authoritiesFor(this.#name)).length > 0) return [...CERTIFICATE_TYPES, ...types];
    // Only a certificate can show that it, or its authority, is revoked.
    const mayBeRevoked =
      this.#rules.hasRevocationList === true || entries.some(({ marker }) => marker === '@revoked');
    if (!mayBeRevoked && (await this.#authoritiesFor(this.#bareName)).length === 0) return types;
    // Neither that nor an authority of the bare name outranks the types that are on record for the port.
    return [...(types.length > 0 ? types.map(certificateType) : CERTIFICATE_TYPES), ...types];
  }

  /** The key of a host that is new goes to `recordIn`, if there is one. */
  async verify(key: HostKey, recordIn: KnownHostsFile | undefined): Promise<Verdict> {
    const unread = this.#snapshots.find(({ tooLarge }) => tooLarge);
    if (unread) return unknown(`${unread.path} ${unread.problem ?? ''}`);
    const verdict = await this.#judge(key);
    if (verdict) return verdict;
    const problems = this.#snapshots.flatMap(({ path, problem }) => (problem ? `${path} ${problem}` : []));
    // A file that we cannot read may hold another key for this host.
    if (problems.length > 0)
      return unknown(`No key for ${this.#name} was found, and ${problems.join(', and ')}`);
    if (recordIn) return this.#record(recordIn, key);
    return unknown(
      `No key for ${this.#name} is in ${this.#snapshots.map(({ path }) => path).join(', ') || 'any file'}. ` +
        `Check the fingerprint, then connect once with ssh, or ${this.#rules.cure(key)}`,
    );
  }

  /** Gives nothing for a host of which the files know nothing. */
  async #judge(key: HostKey): Promise<Verdict | undefined> {
    const [authority] = await this.#authoritiesFor(this.#name, this.#bareName);
    const certificate = HostCertificate.of(key);

    let refusal: HostKeyRefusal | undefined;
    if (certificate) {
      const revoked = await this.#revocationOf(certificate, this.#name);
      if (revoked) return revoked;
      const forgery = await certificate.forgery(this.#context.signal);
      if (forgery) return unknown(forgery);
      const verdict = await this.#judgeCertificate(certificate);
      if (verdict === true) return true;
      if (key.needsCertificate) {
        const detail = `${verdict.detail}. ${this.#rules.algorithmsSetting} does not allow the bare key`;
        return { ...verdict, detail };
      }
      if (authority) refusal = verdict;
    } else if (authority) {
      refusal = unknown(
        `The @cert-authority line at ${authority.place} covers it, but it showed no certificate. ` +
          "Set HostCertificate on the host, or add the host's own key to the file",
      );
    }

    // As in ssh, a certificate that is of no use leaves the bare key, which may be on record.
    const verdict = (await this.#judgeKey(key.blob, this.#name)) ?? (await this.#judgeUnlisted(key));
    if (!refusal || verdict === true) return verdict;
    // A host that an authority covers is never new, or whoever lacks a certificate would be let in.
    if (!verdict) return refusal;
    return certificate ? { ...verdict, detail: `${refusal.detail}. ${verdict.detail}` } : verdict;
  }

  /** What the lines that hold this very key say of it, if there are any. */
  async #judgeKey(blob: Buffer, name: string, subject = 'It'): Promise<Verdict | undefined> {
    const entries = await this.#search((index) =>
      index.withKey(name, blob.toString('base64'), this.#context.signal),
    );
    const revoked = entries.find((entry) => entry.marker === '@revoked');
    if (!revoked) return entries.length > 0 || undefined;
    return { reason: 'host-key-revoked', detail: `${subject} is marked @revoked at ${revoked.place}` };
  }

  async #judgeUnlisted(key: HostKey): Promise<Verdict | undefined> {
    const others = (await this.#entries()).filter((entry) => !entry.marker);
    const other = others.find((entry) => entry.type === key.type) ?? others[0];
    // Where no key is on record for the port, ssh takes a key that is on record for the bare name.
    return other ? changed(this.#name, other) : this.#judgeKey(key.blob, this.#bareName);
  }

  /** An authority of the bare name counts for every port, as in ssh. */
  async #judgeCertificate(certificate: HostCertificate): Promise<Verdict> {
    const signer = certificate.fields.authority.toString('base64');
    let place: string | undefined;
    for (const name of new Set([this.#name, this.#bareName])) {
      const revoked = await this.#revocationOf(certificate, name);
      if (revoked) return revoked;
      const authorities = await this.#authoritiesFor(name);
      if (authorities.some(({ base64 }) => base64 === signer)) {
        const fault = await certificate.fault(this.#context, this.#rules.caAlgorithms);
        return fault === undefined || unknown(fault);
      }
      place ??= authorities[0]?.place;
    }
    const problem = place
      ? `and the @cert-authority line at ${place} has another authority`
      : 'which no @cert-authority line has';
    return unknown(`Its certificate is signed by ${certificate.signer}, ${problem}`);
  }

  /** A certificate is revoked with its key, and with its authority. */
  async #revocationOf({ fields, signer }: HostCertificate, name: string): Promise<Verdict | undefined> {
    const verdicts = [
      await this.#judgeKey(fields.keyBlob, name),
      await this.#judgeKey(fields.authority, name, `Its certificate's authority ${signer}`),
    ];
    return verdicts.find((verdict) => typeof verdict === 'object');
  }

  async #record(file: KnownHostsFile, key: HostKey): Promise<Verdict> {
    this.#context.signal.throwIfAborted();
    const [name, base64] = [this.#name, key.blob.toString('base64')];
    // A line that is read back as junk would leave the host new, and so open to any key, for ever.
    if (/^[#@|]|[\s\p{Cc},*?!]/u.test(name) || !decodePublicKey(key.type, base64)) {
      return unknown('Its name or key cannot be written as a known_hosts line');
    }
    try {
      await file.append(`${this.#rules.hashesNames ? hashedName(name) : name} ${key.type} ${base64}`);
      return true;
    } catch (thrown) {
      const problem = codeOf(thrown) ?? messageOf(thrown);
      if (this.#rules.unrecorded) return this.#rules.unrecorded(name, key, file.path, problem);
      // To go on would be to accept any key, on every attempt.
      return unknown(`acceptNew could not record it in ${file.path} (${problem})`);
    }
  }

  #entries(): Promise<Found[]> {
    return this.#search((index) => index.lookUp(this.#name, this.#context.signal));
  }

  #authoritiesFor(...names: string[]): Promise<Found[]> {
    return this.#search((index) => index.authoritiesFor(names));
  }

  async #search(find: (index: KnownHostsIndex) => Entry[] | Promise<Entry[]>): Promise<Found[]> {
    const found = this.#snapshots.map(async ({ path, index }) =>
      (await find(index)).map((entry) => ({ ...entry, path, place: `${path}:${entry.line}` })),
    );
    return (await Promise.all(found)).flat();
  }
}

/**
 * Trusts the hosts that ssh would, by its known_hosts files. An edit counts from the next attempt. A host that is on record
 * only with a type of key that we do not know, such as ML-DSA, is refused until another is recorded. `acceptNew` also
 * refuses a key that is `@revoked` for the host's name without its port.
 */
export function knownHosts(options?: KnownHostsOptions): HostKeyPolicy {
  return knownHostsUnder(USUAL_RULES, options);
}

export function knownHostsUnder(rules: KnownHostsRules, options?: KnownHostsOptions): HostKeyPolicy {
  const given = checkObject('the options of knownHosts', options, ['files', 'acceptNew']);
  const paths = optional('knownHosts: files', given.files, (name, value) =>
    checkArray(name, value, checkPath),
  );
  const acceptNew = optional('knownHosts: acceptNew', given.acceptNew, checkBoolean) ?? false;
  if (acceptNew && (paths ? paths.length === 0 : !sshFolder())) {
    throw optionError('knownHosts: acceptNew', 'needs a file to write to. Name one in files');
  }
  const files = [...new Set(paths ?? defaultPaths())].map((path) => KnownHostsFile.at(path));
  const recordIn = acceptNew ? files[0] : undefined;
  const read = async (context: HostKeyContext): Promise<HostRecords> =>
    new HostRecords(await Promise.all(files.map((file) => file.read())), rules, context);
  // The files outlive each call, and must not keep its caller's async context.
  return {
    keyTypes: (context) => detached(async () => (await read(context)).keyTypes()),
    verify(key, context) {
      const decide = async (): Promise<Verdict> => (await read(context)).verify(key, recordIn);
      // Of parallel attempts at a new host, the first records its key and the rest are held to that.
      return detached(() => recordIn?.inTurn(recordName(context.hostname, context.port), decide) ?? decide());
    },
  };
}
