// The keys that ssh would offer. They are read again for every attempt, as a restarted ssh would read them,
// so that a renewed certificate or a key added to the agent is picked up.
import { onAbort } from '../core/abort.js';
import { afterRunTime } from '../core/time/clock.js';
import { messageOf } from '../core/errors.js';
import { agentSigners, EmptyAgent, usualAgent, WINDOWS_AGENT } from '../trust/credentials/agent.js';
import type { Identity } from '../trust/keys/certificate.js';
import { Reader } from '../core/encoding.js';
import { MissingFile, readKeyFile } from '../trust/keys/key-file.js';
import { KeyProblem, PassphraseProblem } from '../trust/keys/key-problem.js';
import { noteKeyIn } from '../trust/credentials/keyring.js';
import type { Credential } from '../trust/credentials/logins.js';
import {
  certificateIn,
  identityIn,
  openKey,
  publicKeyOf,
  unlock,
  type AskPassphrase,
} from './identity-file.js';
import { isOn, type SshSettings } from './ssh-settings.js';
import { expandHome, expandPath } from './tokens.js';

const AGENT_MS = 5000;
const DEFAULT_FILE = /[\\/]\.ssh[\\/]id_(rsa|ecdsa|ecdsa_sk|ed25519|ed25519_sk|xmss|dsa)$/;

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

export class Identities {
  readonly #host: string;
  readonly #files: string[];
  readonly #certificateFiles: string[];
  readonly #agent: string | undefined;
  readonly #identitiesOnly: boolean;
  readonly #ask: AskPassphrase | undefined;
  readonly #warn: (message: string) => void;

  constructor(settings: SshSettings, ask: AskPassphrase | undefined, warn: (message: string) => void) {
    this.#host = settings.get('host')?.[0] ?? 'the host';
    this.#files = pathsOf(settings, 'IdentityFile');
    this.#certificateFiles = pathsOf(settings, 'CertificateFile');
    this.#agent = agentOf(settings);
    this.#identitiesOnly = isOn(settings, 'identitiesonly');
    this.#ask = ask;
    this.#warn = warn;
  }

  async credentials(signal: AbortSignal | undefined): Promise<Credential[]> {
    const held = await this.#listAgent(signal);
    const certificates = await this.#readCertificates();
    const offered = new Set<string>();
    // The agent may ask its owner to confirm each use, and a no should not bring the same question again.
    const isNew = (line: string): boolean => !offered.has(line) && Boolean(offered.add(line));
    const fromAgent = (identities: Identity[]): Credential[] => {
      const publicKeys = identities.map(({ blob }) => lineOf(blob)).filter(isNew);
      return this.#agent !== undefined && publicKeys.length > 0 ? [{ agent: this.#agent, publicKeys }] : [];
    };
    const heldOf = (keyBlob: Buffer | undefined): Identity[] =>
      held.filter((identity) => keyBlob?.equals(identity.keyBlob));

    const fromFile = async (path: string): Promise<Credential[]> => {
      const contents = await readKeyFile(path);
      let key = contents instanceof KeyProblem ? contents : await openKey(contents, signal);
      if (key instanceof KeyProblem) {
        const inAgent = heldOf(await publicKeyOf(path, contents));
        if (inAgent.length > 0) return fromAgent(inAgent);
      }
      if (key instanceof PassphraseProblem && this.#ask && !(contents instanceof KeyProblem)) {
        key = await unlock(path, contents, this.#ask, signal);
      }
      if (key instanceof KeyProblem || contents instanceof KeyProblem) {
        const isExpected = key instanceof MissingFile && (DEFAULT_FILE.test(path) || path === '/dev/null');
        if (!isExpected) this.#warn(`skipped the identity file ${path}, which ${messageOf(key)}`);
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
    const areDefaults = this.#files.length > 1 && this.#files.every((path) => DEFAULT_FILE.test(path));
    if (areDefaults && !this.#identitiesOnly) credentials.push(...fromAgent(held));
    for (const path of this.#files) credentials.push(...(await fromFile(path)));
    if (!this.#identitiesOnly) credentials.push(...fromAgent(held));
    if (credentials.length === 0)
      this.#warn(`found no key for ${this.#host}. Name an IdentityFile, or use ssh-add`);
    return credentials;
  }

  /** As in ssh, a key's own -cert.pub counts only where no CertificateFile is named. */
  async #readCertificates(): Promise<Identity[]> {
    const named = this.#certificateFiles.length > 0;
    const certificates: Identity[] = [];
    for (const path of named ? this.#certificateFiles : this.#files.map((file) => `${file}-cert.pub`)) {
      const certificate = certificateIn(await readKeyFile(path));
      if (!(certificate instanceof KeyProblem)) certificates.push(certificate);
      else if (named || !(certificate instanceof MissingFile)) {
        this.#warn(`skipped the certificate ${path}, which ${certificate.message}`);
      }
    }
    return certificates;
  }

  async #listAgent(signal: AbortSignal | undefined): Promise<Identity[]> {
    if (this.#agent === undefined) return [];
    signal?.throwIfAborted();
    const wait = new AbortController();
    const late = new Error(`the agent at ${this.#agent} does not answer`);
    const cancels = [afterRunTime(AGENT_MS, () => wait.abort(late)), onAbort(signal, () => wait.abort())];
    try {
      return (await agentSigners(this.#agent, wait.signal)).flatMap(({ publicBlob }) => {
        const identity = identityIn(Buffer.from(lineOf(publicBlob)));
        return identity instanceof KeyProblem ? [] : [identity];
      });
    } catch (error) {
      signal?.throwIfAborted();
      // An empty agent is the normal state of many desktops, and Windows' own is off until someone starts it.
      if (!(error instanceof EmptyAgent) && this.#agent !== WINDOWS_AGENT) this.#warn(messageOf(error));
      return [];
    } finally {
      for (const cancel of cancels) cancel();
    }
  }
}
