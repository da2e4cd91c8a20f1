// The keys that ssh would offer. They are read again for every attempt, as a restarted ssh would read them,
// so that a renewed certificate or a key added to the agent is picked up.
import { boundedWait } from '../core/time/deadline.js';
import { messageOf } from '../core/errors.js';
import { agentSigners, EmptyAgent, usualAgent, WINDOWS_AGENT } from '../trust/credentials/agent.js';
import type { Identity } from '../trust/keys/certificate.js';
import { Reader } from '../core/encoding.js';
import { certificateIn, MissingFile, readKeyFile } from '../trust/keys/key-file.js';
import { KeyProblem, PassphraseProblem } from '../trust/keys/key-problem.js';
import { noteKeyIn } from '../trust/credentials/keyring.js';
import type { Credential, Signer } from '../trust/credentials/logins.js';
import { identityIn, openKey, publicKeyOf, unlock, type AskPassphrase } from './identity-file.js';
import { isOn, type SshSettings } from './ssh-settings.js';
import { expandHome, expandPath } from './tokens.js';

const AGENT_MS = 5000;

type Warn = (message: string) => void;

const lineOf = (blob: Buffer): string => `${new Reader(blob).text()} ${blob.toString('base64')}`;

function agentOf(settings: SshSettings): string | undefined {
  const value = settings.get('identityagent')?.[0] ?? 'SSH_AUTH_SOCK';
  if (value === 'none') return undefined;
  if (value === 'SSH_AUTH_SOCK') return usualAgent();
  const variable = /^\$(\w+)$/.exec(value)?.[1];
  return (variable === undefined ? expandHome(value) : process.env[variable]) || undefined;
}

function pathsOf(settings: SshSettings, keyword: string): string[] {
  const paths = (settings.get(keyword.toLowerCase()) ?? []).filter((path) => path.toLowerCase() !== 'none');
  return [...new Set(paths.map((path) => expandPath(keyword, path, settings)))];
}

/** As in ssh, a key's own -cert.pub counts only where no CertificateFile is named. */
async function readCertificates(named: string[], keyFiles: string[], warn: Warn): Promise<Identity[]> {
  const certificates: Identity[] = [];
  for (const path of named.length > 0 ? named : keyFiles.map((file) => `${file}-cert.pub`)) {
    const certificate = certificateIn(await readKeyFile(path));
    if (!(certificate instanceof KeyProblem)) certificates.push(certificate);
    else if (named.length > 0 || !(certificate instanceof MissingFile)) {
      warn(`skipped the certificate ${path}, which ${certificate.message}`);
    }
  }
  return certificates;
}

async function listAgent(agent: string, signal: AbortSignal, warn: Warn): Promise<Identity[]> {
  try {
    const signers = await boundedWait<Signer[]>({
      signal,
      defaultMs: AGENT_MS,
      late: () => new Error(`the agent at ${agent} does not answer`),
      start(resolve, reject) {
        const listing = new AbortController();
        agentSigners(agent, listing.signal).then(resolve, reject);
        return () => listing.abort();
      },
    });
    return signers
      .map(({ publicBlob }) => identityIn(Buffer.from(lineOf(publicBlob))))
      .flatMap((identity) => (identity instanceof KeyProblem ? [] : identity));
  } catch (error) {
    signal.throwIfAborted();
    // An empty agent is the normal state of many desktops, and Windows' own is off until someone starts it.
    if (!(error instanceof EmptyAgent) && agent !== WINDOWS_AGENT) warn(messageOf(error));
    return [];
  }
}

export function identitiesOf(
  settings: SshSettings,
  defaultFiles: readonly string[],
  ask: AskPassphrase | undefined,
): (signal: AbortSignal, warn: Warn) => Promise<Credential[]> {
  const files = pathsOf(settings, 'IdentityFile');
  const defaults = defaultFiles.map((path) => expandPath('IdentityFile', path, settings));
  const areDefaults = files.join('\n') === defaults.join('\n');
  const certificateFiles = pathsOf(settings, 'CertificateFile');
  const agent = agentOf(settings);
  const identitiesOnly = isOn(settings, 'identitiesonly');

  return async (signal, warn) => {
    const held = agent === undefined ? [] : await listAgent(agent, signal, warn);
    const certificates = await readCertificates(certificateFiles, files, warn);
    const offered = new Set<string>();
    // The agent may ask its owner to confirm each use, and a no should not bring the same question again.
    const isNew = (line: string): boolean => !offered.has(line) && Boolean(offered.add(line));
    const fromAgent = (identities: Identity[]): Credential[] => {
      const publicKeys = identities.map(({ blob }) => lineOf(blob)).filter(isNew);
      return agent !== undefined && publicKeys.length > 0 ? [{ agent: agent, publicKeys }] : [];
    };
    const heldOf = (keyBlob: Buffer | undefined): Identity[] =>
      held.filter((identity) => keyBlob?.equals(identity.keyBlob));

    const fromFile = async (path: string): Promise<Credential[]> => {
      const contents = await readKeyFile(path);
      let key = contents instanceof KeyProblem ? contents : await openKey(contents, signal);
      const inAgent = key instanceof KeyProblem ? heldOf(await publicKeyOf(path, contents)) : [];
      if (inAgent.length > 0) return fromAgent(inAgent);
      if (key instanceof PassphraseProblem && ask && !(contents instanceof KeyProblem)) {
        key = await unlock(path, contents, ask, signal);
      }
      if (key instanceof KeyProblem || contents instanceof KeyProblem) {
        const isExpected = key instanceof MissingFile && (defaults.includes(path) || path === '/dev/null');
        if (!isExpected) warn(`skipped the identity file ${path}, which ${messageOf(key)}`);
        return [];
      }
      const { pair, reading, passphrase } = key;
      const keyBlob = pair.publicBlob;
      noteKeyIn(contents, reading);
      const plain = { privateKey: contents, passphrase };
      return [
        ...certificates
          .filter((certificate) => certificate.keyBlob.equals(keyBlob))
          .map(({ blob }) => ({ ...plain, certificate: lineOf(blob) })),
        plain,
        ...fromAgent(heldOf(keyBlob)),
      ];
    };

    // Keys that were named go before the agent's others, which could use up the host's tries.
    const credentials = fromAgent(certificates.filter(({ keyBlob }) => heldOf(keyBlob).length > 0));
    if (areDefaults && !identitiesOnly) credentials.push(...fromAgent(held));
    for (const path of files) credentials.push(...(await fromFile(path)));
    if (!identitiesOnly) credentials.push(...fromAgent(held));
    if (credentials.length === 0)
      warn(
        `found no key for ${settings.get('host')?.[0] ?? 'the host'}. Name an IdentityFile, or use ssh-add`,
      );
    return credentials;
  };
}
