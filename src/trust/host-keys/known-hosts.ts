import { dirname, join, resolve } from 'node:path';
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
import { sshFolder, systemSshFolder } from '../ssh-folder.js';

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

/** An entry, and its file and line. */
type Found = Entry & { place: string };
/** `new` is a host of which the files know nothing. */
type Verdict = true | HostKeyRefusal | 'new';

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
  const folder = sshFolder();
  return folder && path.startsWith('~/') ? join(dirname(folder), path.slice(2)) : resolve(path);
}

async function search(
  snapshots: Snapshot[],
  find: (index: KnownHostsIndex) => Entry[] | Promise<Entry[]>,
): Promise<Found[]> {
  const found = snapshots.map(async ({ path, index }) =>
    (await find(index)).map((entry) => ({ ...entry, place: `${path}:${entry.line}` })),
  );
  return (await Promise.all(found)).flat();
}

function unknown(detail: string): HostKeyRefusal {
  return { reason: 'host-key-unknown', detail };
}

/** What the lines that hold this very key say of it, if there are any. */
async function judgeKey(
  snapshots: Snapshot[],
  name: string,
  blob: Buffer,
  signal: AbortSignal,
  subject = 'It',
): Promise<true | HostKeyRefusal | undefined> {
  const entries = await search(snapshots, (index) => index.withKey(name, blob.toString('base64'), signal));
  const revoked = entries.find((entry) => entry.marker === '@revoked');
  if (revoked)
    return { reason: 'host-key-revoked', detail: `${subject} is marked @revoked at ${revoked.place}` };
  return entries.length > 0 || undefined;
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
  const path = entry.place.replace(/:\d+$/, '');
  const quoted = (word: string): string => `'${word.replaceAll("'", `'\\''`)}'`;
  return {
    reason: 'host-key-changed',
    detail:
      `${entry.place} has ${entry.type} ${fingerprint}. Someone may be intercepting the connection. ` +
      `If the host really has a new key, remove the old one with: ssh-keygen -R ${quoted(name)} -f ${quoted(path)}`,
  };
}

/** A certificate is revoked with its key, and with its authority. */
async function revocationOf(
  snapshots: Snapshot[],
  name: string,
  { fields, signer }: HostCertificate,
  signal: AbortSignal,
): Promise<HostKeyRefusal | undefined> {
  const verdicts = [
    await judgeKey(snapshots, name, fields.keyBlob, signal),
    await judgeKey(snapshots, name, fields.authority, signal, `Its certificate's authority ${signer}`),
  ];
  return verdicts.find((verdict) => typeof verdict === 'object');
}

async function judgeBareKey(
  snapshots: Snapshot[],
  name: string,
  key: HostKey,
  { hostname, port, signal }: HostKeyContext,
): Promise<Verdict> {
  const verdict = await judgeKey(snapshots, name, key.blob, signal);
  if (verdict) return verdict;

  const entries = await search(snapshots, (index) => index.lookUp(name, signal));
  const others = entries.filter((entry) => !entry.marker);
  const other = others.find((entry) => entry.type === key.type) ?? others[0];
  if (other) return changed(name, other);

  // Where no key is on record for the port, ssh takes a key that is on record for the bare name.
  if (port === 22) return 'new';
  return (await judgeKey(snapshots, recordName(hostname, 22), key.blob, signal)) ?? 'new';
}

class KnownHosts implements HostKeyPolicy {
  readonly #files: KnownHostsFile[];
  readonly #acceptNew: boolean;
  readonly #rules: KnownHostsRules;

  constructor(paths: string[], acceptNew: boolean, rules: KnownHostsRules) {
    this.#rules = rules;
    this.#files = [...new Set(paths)].map((path) => KnownHostsFile.at(path));
    this.#acceptNew = acceptNew;
  }

  // Fields and not methods, so that `{ ...knownHosts(), verify }` keeps working. The files outlive each call.
  readonly keyTypes = (context: HostKeyContext): Promise<string[]> => detached(() => this.#keyTypes(context));
  readonly verify = (key: HostKey, context: HostKeyContext): Promise<true | HostKeyRefusal> =>
    detached(() => this.#verify(key, context));

  async #keyTypes({ hostname, port, signal }: HostKeyContext): Promise<string[]> {
    const name = recordName(hostname, port);
    const snapshots = await this.#read();
    const entries = await search(snapshots, (index) => index.lookUp(name, signal));
    const types = typesOnRecord(entries);
    const isCovered = (each: string): boolean =>
      snapshots.some(({ index }) => index.authoritiesFor([each]).length > 0);
    if (isCovered(name)) return [...CERTIFICATE_TYPES, ...types];
    // Only a certificate can show that it, or its authority, is revoked.
    const mayBeRevoked =
      this.#rules.hasRevocationList === true || entries.some(({ marker }) => marker === '@revoked');
    if (!mayBeRevoked && !isCovered(recordName(hostname, 22))) return types;
    // Neither that nor an authority of the bare name outranks the types that are on record for the port.
    return [...(types.length > 0 ? types.map(certificateType) : CERTIFICATE_TYPES), ...types];
  }

  async #verify(key: HostKey, context: HostKeyContext): Promise<true | HostKeyRefusal> {
    const name = recordName(context.hostname, context.port);
    const [first] = this.#files;
    const decide = async (): Promise<true | HostKeyRefusal> => {
      const snapshots = await this.#read();
      const verdict = await this.#judge(snapshots, name, key, context);
      if (verdict !== 'new') return verdict;
      const problems = snapshots.flatMap(({ path, problem }) => (problem ? `${path} ${problem}` : []));
      // A file that we cannot read may hold another key for this host.
      if (problems.length > 0) return unknown(`No key for ${name} was found, and ${problems.join(', and ')}`);
      if (first && this.#acceptNew) return this.#record(first, name, key, context.signal);
      return unknown(
        `No key for ${name} is in ${snapshots.map(({ path }) => path).join(', ') || 'any file'}. ` +
          `Check the fingerprint, then connect once with ssh, or ${this.#rules.cure(key)}`,
      );
    };
    // Of parallel attempts at a new host, the first records its key and the rest are held to that.
    return first && this.#acceptNew ? first.inTurn(name, decide) : decide();
  }

  #read(): Promise<Snapshot[]> {
    return Promise.all(this.#files.map((file) => file.read()));
  }

  async #judge(snapshots: Snapshot[], name: string, key: HostKey, context: HostKeyContext): Promise<Verdict> {
    const unread = snapshots.find(({ tooLarge }) => tooLarge);
    if (unread) return unknown(`${unread.path} ${unread.problem ?? ''}`);
    const names = [...new Set([name, recordName(context.hostname, 22)])];
    const [authority] = await search(snapshots, (index) => index.authoritiesFor(names));
    const certificate = HostCertificate.of(key);

    let refusal: HostKeyRefusal | undefined;
    if (certificate) {
      const revoked = await revocationOf(snapshots, name, certificate, context.signal);
      if (revoked) return revoked;
      const forgery = await certificate.forgery(context.signal);
      if (forgery) return unknown(forgery);
      const verdict = await this.#judgeCertificate(snapshots, names, certificate, context);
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
    const verdict = await judgeBareKey(snapshots, name, key, context);
    if (!refusal || verdict === true) return verdict;
    // A host that an authority covers is never new, or whoever lacks a certificate would be let in.
    if (verdict === 'new') return refusal;
    return certificate ? { ...verdict, detail: `${refusal.detail}. ${verdict.detail}` } : verdict;
  }

  /** An authority of the bare name counts for every port, as in ssh. */
  async #judgeCertificate(
    snapshots: Snapshot[],
    names: string[],
    certificate: HostCertificate,
    context: HostKeyContext,
  ): Promise<true | HostKeyRefusal> {
    const signer = certificate.fields.authority.toString('base64');
    const places: string[] = [];
    for (const name of names) {
      const revoked = await revocationOf(snapshots, name, certificate, context.signal);
      if (revoked) return revoked;
      const authorities = await search(snapshots, (index) => index.authoritiesFor([name]));
      if (authorities.some(({ base64 }) => base64 === signer)) {
        const fault = await certificate.fault(context, this.#rules.caAlgorithms);
        return fault === undefined || unknown(fault);
      }
      places.push(...authorities.map(({ place }) => place));
    }
    const [place] = places;
    return unknown(
      `Its certificate is signed by ${certificate.signer}, ` +
        (place
          ? `and the @cert-authority line at ${place} has another authority`
          : 'which no @cert-authority line has'),
    );
  }

  async #record(
    file: KnownHostsFile,
    name: string,
    key: HostKey,
    signal: AbortSignal,
  ): Promise<true | HostKeyRefusal> {
    signal.throwIfAborted();
    const base64 = key.blob.toString('base64');
    // A line that is read back as junk would leave the host new, and so open to any key, for ever.
    if (/^[#@|]|[\s\p{Cc},*?!]/u.test(name) || !decodePublicKey(key.type, base64)) {
      return unknown('Its name or key cannot be written as a known_hosts line');
    }
    try {
      await file.append(`${this.#rules.hashesNames ? hashedName(name) : name} ${key.type} ${base64}`);
      return true;
    } catch (thrown) {
      // To go on would be to accept any key, on every attempt.
      return unknown(
        `acceptNew could not record it in ${file.path} (${codeOf(thrown) ?? messageOf(thrown)})`,
      );
    }
  }
}

/** Trusts the hosts that ssh would, by its known_hosts files. An edit counts from the next attempt. */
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
  return new KnownHosts(paths ?? defaultPaths(), acceptNew, rules);
}
