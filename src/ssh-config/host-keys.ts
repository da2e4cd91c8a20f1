import { existsSync, statSync } from 'node:fs';
import { isIPv4 } from 'node:net';
import { devNull } from 'node:os';
import { configError } from '../core/check.js';
import { messageOf } from '../core/errors.js';
import { CA_ALGORITHMS } from '../trust/host-keys/host-certificate.js';
import { type KnownHostsRules, knownHostsUnder } from '../trust/host-keys/known-hosts.js';
import { type HostKeyContext, type HostKeyPolicy, ROUTE, type Route } from '../trust/host-keys/policy.js';
import { RevocationFile } from '../trust/host-keys/revocation-file.js';
import { rsaBitsOf } from '../trust/keys/public-key.js';
import { isOn, minRsaBitsOf, valueOf, type SshSettings } from './ssh-settings.js';
import { expandHome } from './tokens.js';

/** By file and name, the fingerprints of new hosts that could not be written down, as in a read-only home. */
const unrecorded = new Map<string, string>();

/** Tells one path that holds spaces from several paths, by what is on the disk. */
function splitPaths(text: string): string[] {
  if (existsSync(text)) return [text];
  const words = text.split(' ');
  for (let start = 0; start < words.length; start++) {
    for (let end = words.length; end > start; end--) {
      const path = words.slice(start, end).join(' ');
      if (!isFile(path)) continue;
      const around = (rest: string[]): string[] => (rest.length > 0 ? splitPaths(rest.join(' ')) : []);
      return [...around(words.slice(0, start)), path, ...around(words.slice(end))];
    }
  }
  return /^([A-Za-z]:)?[\\/]/.test(text) ? [text] : words;
}

function isFile(path: string): boolean {
  return existsSync(path) && !statSync(path).isDirectory();
}

function isLoopback(hostname: string): boolean {
  return hostname === 'localhost' || hostname === '::1' || (isIPv4(hostname) && hostname.startsWith('127.'));
}

function routeOf(context: HostKeyContext & { [ROUTE]?: Route }): Route | undefined {
  return context[ROUTE];
}

/** ssh -G joins a list of files with spaces, and quotes none of those that hold one. */
function filesOf(settings: SshSettings, keyword: string): string[] {
  return (valueOf(settings, keyword)?.split(/ (?=\/|~|__PROGRAMDATA__|\.\.?\/|[A-Za-z]:[\\/])/) ?? [])
    .map(expandHome)
    .flatMap(splitPaths);
}

/** A file that cannot be read would refuse every host, so that is said at once. */
async function revocationFilesOf(name: string, settings: SshSettings): Promise<RevocationFile[]> {
  const files = filesOf(settings, 'revokedhostkeys').map((path) => RevocationFile.at(path));
  for (const file of files) {
    await file.read().catch((cause: unknown) => {
      throw configError(`${name}: ${messageOf(cause)}`, cause);
    });
  }
  return files;
}

/** ssh goes on, and would take any key the next time. We hold the host to this one for as long as we run. */
function rememberInstead(warn: (message: string) => void): KnownHostsRules['unrecorded'] {
  return (name, { fingerprint }, path, problem) => {
    const id = `${name} ${path}`;
    const first = unrecorded.get(id) ?? fingerprint;
    unrecorded.set(id, first);
    const failure = `${path} cannot be written (${problem})`;
    if (first !== fingerprint) {
      const detail = `It had ${first} earlier in this process, and ${failure}. Someone may be intercepting the connection`;
      return { reason: 'host-key-changed', detail };
    }
    warn(`${failure}, so the key of ${name} is remembered only until this process ends`);
    return true;
  };
}

export async function hostKeysOf(
  name: string,
  settings: SshSettings,
  warn: (message: string) => void,
): Promise<HostKeyPolicy> {
  const revocations = await revocationFilesOf(name, settings);
  const minRsaBits = minRsaBitsOf(settings);
  const alias = valueOf(settings, 'hostkeyalias')?.toLowerCase();
  const trustsLoopback = isOn(settings, 'nohostauthenticationforlocalhost') && alias === undefined;

  // We do not run the command, so a host that seems new may have another key there.
  const mayBeNew = valueOf(settings, 'knownhostscommand') === undefined;
  // With "no", ssh logs in past a changed key but then forwards nothing. For a tunnel that is accept-new.
  const acceptNew =
    mayBeNew && /^(accept-new|no|false|off)$/i.test(valueOf(settings, 'stricthostkeychecking') ?? '');
  const cure = mayBeNew ? 'set StrictHostKeyChecking=accept-new' : 'add it: KnownHostsCommand is not run';
  const own = filesOf(settings, 'userknownhostsfile');
  // New keys go to the first file, which must never be the system's.
  const files = [...(own.length > 0 ? own : [devNull]), ...filesOf(settings, 'globalknownhostsfile')];
  const caAlgorithms = valueOf(settings, 'casignaturealgorithms')?.split(',') ?? CA_ALGORITHMS;
  const rules = {
    caAlgorithms,
    hashesNames: isOn(settings, 'hashknownhosts'),
    hasRevocationList: revocations.length > 0,
    algorithmsSetting: 'HostKeyAlgorithms',
    cure: () => cure,
  };
  const ownPolicy = knownHostsUnder({ ...rules, unrecorded: rememberInstead(warn) }, { files, acceptNew });
  // A jump host is checked against the same files, but gets no weak algorithm that this host was granted. Nor is it
  // accepted where nothing is recorded, which is how people switch the check off for a throwaway host.
  const jumpPolicy = knownHostsUnder(
    {
      ...rules,
      caAlgorithms: caAlgorithms.filter((each) => CA_ALGORITHMS.includes(each)),
      algorithmsSetting: 'algorithms.hostKey',
      cure: () => 'give the jump host hostKeys of its own, or take it from resolveHost too',
    },
    { files, acceptNew: acceptNew && files[0] !== devNull },
  );

  const policyFor = (context: HostKeyContext): [HostKeyPolicy, HostKeyContext] => {
    if (routeOf(context)?.isInherited) return [jumpPolicy, context];
    // An alias is recorded with no port.
    return [ownPolicy, alias === undefined ? context : { ...context, hostname: alias, port: 22 }];
  };
  return {
    keyTypes(context) {
      const [policy, named] = policyFor(context);
      return policy.keyTypes?.(named) ?? [];
    },
    async verify(key, context) {
      // As in ssh, this comes before any trust, and concerns the host's key and not its authority's.
      const bits = rsaBitsOf(key.blob) ?? Infinity;
      if (bits < minRsaBits) {
        const detail = `It has ${bits} bits, and RequiredRSASize is ${minRsaBits}. Give the host a new key`;
        return { reason: 'host-key-unknown', detail };
      }
      for (const file of revocations) {
        const refusal = await file.refusalOf(key, context.signal);
        if (refusal) return refusal;
      }
      // Behind a jump host or a proxy, localhost is another machine.
      if (trustsLoopback && routeOf(context)?.isDirect && isLoopback(context.hostname)) return true;
      const [policy, named] = policyFor(context);
      return policy.verify(key, named);
    },
  };
}
