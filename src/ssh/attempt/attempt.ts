import type { Duplex } from 'node:stream';
import { onAbort } from '../../core/abort.js';
import { detached } from '../../core/context.js';
import { type Dialer } from '../../core/dialer.js';
import { detailsOf, hostError, isTransient, messageOf, quoteThrown, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { printable } from '../../core/text.js';
import type { HostKeyContext } from '../../trust/host-keys/policy.js';
import type { Logins } from '../../trust/credentials/logins.js';
import { type Algorithms, preferKeyTypes } from '../transport/algorithms.js';
import type { Failure } from '../connection.js';
import { objectionTo, policyFailure } from '../../trust/host-keys/verdict.js';
import { Addresses } from './addresses.js';
import { LoginExchange } from '../userauth/login.js';
import { turnOffHostDelay } from './no-delay.js';
import { remoteOf } from '../remote.js';
import type { Quoting } from '../transport/handshake.js';
import { SshConnection } from '../transport/ssh-connection.js';
import { hostKeyContextOf, type HostSettings, rekeyLimitsOf } from '../settings.js';
import { type PoolResources, resourcesForJumps } from '../resources.js';
import { Phases, startsWithCommand } from './phases.js';
import { reachByTcp, reachThrough, resolveHostname } from './reach.js';
import { SshTunnel, type Underlay } from '../tunnel.js';
import type { PhasesMs } from '../types.js';

const log = logger('ssh');

/** OpenSSH's default MaxAuthTries. A hang-up after fewer refusals is more likely the network's doing. */
const MANY_REFUSALS = 6;

export interface AttemptOptions {
  resources: PoolResources;
  signal?: AbortSignal;
  /** Gains each phase's time as it is completed. */
  phasesMs: PhasesMs;
  /** The host's addresses that have failed in earlier attempts. It gains those that fail in this one. */
  failedAddresses?: Set<string>;
  /** Leads to the host already, in place of TCP, `jump` and `via`. */
  underlay?: Underlay;
  /** Narrows or reorders the addresses that the host's name has. */
  choose?: (addresses: string[]) => string[];
}

/** Opens a tunnel. It rejects with a TunnelError, or with the reason of the signal, and leaves nothing behind. */
export type OpenTunnel = (settings: HostSettings, options: AttemptOptions) => Promise<SshTunnel>;

/** What an attempt has fetched, and keeps when it moves on to another address. */
interface Fetched {
  /** The `auth` function's signal, which its credentials may go on using. It aborts if the last address fails. */
  signal: AbortSignal;
  logins?: Logins;
  algorithms?: Algorithms;
  addresses?: Addresses;
  /** `algorithms` has been ordered a second time, which happens once at most. */
  isReordered?: boolean;
}

export const openTunnel: OpenTunnel = async (settings, options) => {
  const failure = new AbortController();
  const fetched: Fetched = { signal: failure.signal };
  for (let firstError: unknown; ;) {
    const attempt = new Attempt(settings, options, fetched);
    try {
      return await attempt.run();
    } catch (error) {
      if (attempt.mayRepeat && !options.signal?.aborted) continue;
      const isFinal = options.signal?.aborted === true || attempt.metServer;
      firstError ??= error;
      if (!isFinal && attempt.mayMoveOn) continue;
      failure.abort(isFinal ? error : firstError);
      throw failure.signal.reason;
    }
  }
};

/** The way to a tunnel, through one of the host's addresses. */
class Attempt {
  /** An SSH server has proved its key, so a failure is that server's word. */
  metServer = false;
  /** The address took the connection and failed before a deadline, and there is another. */
  mayMoveOn = false;
  /** The host's key was refused, but our offer asked for a type that the policy no longer prefers. */
  mayRepeat = false;
  readonly #fetched: Fetched;
  readonly #settings: HostSettings;
  readonly #options: AttemptOptions;
  /** Aborts if the attempt fails, for whatever cause. Whatever the attempt has made is destroyed by then. */
  readonly #failure = new AbortController();
  readonly #signal = this.#failure.signal;
  readonly #phases: Phases;
  readonly #quoting: Quoting;
  #address: string | undefined;
  #jump: SshTunnel | undefined;
  #login: LoginExchange | undefined;

  constructor(settings: HostSettings, options: AttemptOptions, fetched: Fetched) {
    this.#fetched = fetched;
    this.#settings = settings;
    this.#options = options;
    this.#phases = new Phases(settings, this.#signal, options.phasesMs);
    this.#quoting = quotingOf(settings, options);
  }

  async run(): Promise<SshTunnel> {
    const { signal } = this.#options;
    signal?.throwIfAborted();
    const unlink = onAbort(signal, () => this.#failure.abort(signal?.reason));
    try {
      const create = await this.#open();
      this.#signal.throwIfAborted();
      return detached(create);
    } catch (thrown) {
      const known = thrown instanceof TunnelError || this.#signal.aborted;
      this.#failure.abort(
        known ? thrown : this.#phases.error('protocol', this.#quoting.streamError(thrown), { cause: thrown }),
      );
      log(signal?.aborted ? `${this.#settings.label}: attempt cancelled` : messageOf(this.#signal.reason));
      void this.#jump?.close();
      this.#blameAddress(this.#signal.reason);
      throw this.#signal.reason;
    } finally {
      unlink();
    }
  }

  /** Gives the step that makes the tunnel, which must come in the same instant as the attempt's end. */
  async #open(): Promise<() => SshTunnel> {
    const { name, hostKeys } = this.#settings;
    const { resources, phasesMs, underlay } = this.#options;
    const context = hostKeyContextOf(this.#settings, this.#signal);

    // Our own side comes first: sshd penalises a connection that is held open and then dropped.
    const fetched = this.#fetched;
    // But a proxy command may write the key for this very login, so there it is read as late as ssh reads it.
    if (!startsWithCommand(this.#settings)) fetched.logins ??= await this.#fetchLogins();
    const algorithms = (fetched.algorithms ??= await this.#fetchAlgorithms(context));
    // The connection will serve other callers, and outlive this one.
    const transport = underlay?.stream ?? (await detached(() => this.#reach()));

    this.#phases.enter('version');
    const failed = (failure: Failure): void => {
      // The version line and a fatal packet may come in one read, before this function has moved on.
      const { pastVersion } = connection.handshake;
      if (this.#phases.current === 'version' && pastVersion) this.#phases.current = 'handshake';
      this.#failure.abort(this.#explain(failure));
    };
    const rekey = rekeyLimitsOf(this.#settings);
    const connection = detached(
      () =>
        new SshConnection({
          transport,
          algorithms,
          quoting: this.#quoting,
          rekey,
          pacer: resources.pacer,
          failed,
          jump: this.#jump,
        }),
    );
    onAbort(this.#signal, () => connection.destroy());
    const serverVersion = await this.#awaitVersion(connection.handshake.version);
    this.#phases.complete(serverVersion);

    this.#phases.enter('handshake');
    let stalled = 'the key exchange did not finish';
    const verified = connection.handshake.secured.then(async ({ key, userauth }) => {
      this.metServer = true;
      stalled = 'the hostKeys policy gave no verdict';
      return { key, userauth, objection: await objectionTo(key, hostKeys, context) };
    });
    const { key, userauth, objection } = await this.#phases.wait(
      verified,
      (time) => `in the handshake, ${stalled} within ${time}`,
    );
    if (objection) {
      // A proxy command may also write known_hosts, which ssh reads after it and we have read before it.
      if (startsWithCommand(this.#settings) && !underlay && !fetched.isReordered) {
        fetched.isReordered = true;
        fetched.algorithms = await this.#fetchAlgorithms(context);
        this.mayRepeat = fetched.algorithms.hostKey.join() !== algorithms.hostKey.join();
      }
      const { reason, message, ...details } = objection;
      const shown = { type: key.type, blob: key.blob, fingerprint: key.fingerprint, host: name };
      const hostKey = reason.startsWith('host-key-') ? shown : undefined;
      throw this.#phases.error(reason, message, { ...details, hostKey });
    }
    this.#phases.complete(`${key.type} ${key.fingerprint}`);

    this.#phases.enter('auth');
    const logins = (fetched.logins ??= await this.#fetchLogins());
    const login = new LoginExchange(userauth, this.#settings, logins, this.#signal);
    await this.#logIn(login);
    this.#phases.complete(`as ${this.#settings.username}`);

    const info = {
      serverVersion: printable(serverVersion),
      fingerprint: key.fingerprint,
      phasesMs: { ...phasesMs },
    };
    const jump = this.#jump;
    const origin = {
      loginNeededPerson: login.neededPerson || (underlay ?? jump)?.loginNeededPerson === true,
      hostKeys: [key, ...(underlay?.jumpKeys ?? jump?.hostKeys ?? [])],
      address: this.#address,
      underlay,
    };
    return () => {
      const tunnel = new SshTunnel(connection, this.#settings, resources, info, origin);
      // With `resume`, the keeper's command does that for the connection that crosses the network.
      if (this.#settings.hostNoDelay && !this.#settings.resume) turnOffHostDelay(tunnel);
      return tunnel;
    };
  }

  async #awaitVersion(version: Promise<string>): Promise<string> {
    try {
      return await this.#phases.wait(
        version,
        (time) =>
          `no SSH version line within ${time} of the TCP connect. Is sshd hung, or is this another service?`,
      );
    } catch (error) {
      if (this.#signal.aborted || !this.#phases.carrier?.showedLink) throw error;
      const late = (time: string): string =>
        `the proxy command showed a link, and did not connect within ${time}`;
      return this.#phases.wait(version, late, 'promptMs');
    }
  }

  /** Nobody was asked for a secret that the host would have taken. */
  #whyNoPassword(login: LoginExchange): string {
    const { withheld } = this.#fetched.logins ?? {};
    const method = ['password', 'keyboard-interactive'].find(
      (each) => withheld?.has(each) && login.takes(each),
    );
    return method && !login.neededPerson ? `. No password was tried: ${withheld?.get(method)}` : '';
  }

  #fetchLogins(): Promise<Logins> {
    this.#phases.current = 'auth';
    const { logins, name } = this.#settings;
    const fetched = logins({ host: name, signal: this.#fetched.signal }).catch((cause: unknown) => {
      const bad = cause instanceof TunnelError && cause.reason === 'config';
      // The function gave a credential, and our own check has refused it.
      const field = bad && /^auth\b/.test(cause.option ?? '') ? cause.option : undefined;
      const message = `the auth function failed: ${field ? messageOf(cause) : this.#quote(cause)}`;
      throw this.#phases.error(bad ? 'config' : 'auth', message, {
        cause,
        retryable: isTransient(cause),
        option: bad ? (field ?? 'auth') : undefined,
      });
    });
    return this.#phases.wait(fetched, (time) => `the auth function gave no credentials within ${time}`);
  }

  /** The host's algorithms, with the key types that its policy knows first. */
  #fetchAlgorithms(context: HostKeyContext): Promise<Algorithms> {
    this.#phases.current = 'handshake';
    const { algorithms, hostKeys } = this.#settings;
    const fetch = async (): Promise<Algorithms> =>
      preferKeyTypes(algorithms, [...((await hostKeys.keyTypes?.(context)) ?? [])]);
    const fetched = fetch().catch((cause: unknown) => {
      const { reason, message, ...details } = policyFailure(cause);
      throw this.#phases.error(reason, message, details);
    });
    return this.#phases.wait(fetched, (time) => `the hostKeys policy gave no key types within ${time}`);
  }

  async #reach(): Promise<Duplex> {
    const { jump, via, hostname, addressRules } = this.#settings;
    const phases = this.#phases;
    const way = jump ?? via;
    if (!way) {
      const { untried, sources } = await this.#resolve();
      const { socket, address } = await reachByTcp(phases, untried, sources);
      this.#address = address;
      return socket;
    }
    // An address that must be judged is dialed as such, or the other machine might resolve the name to another.
    const address = addressRules.length > 0 ? (await this.#resolve()).untried[0] : undefined;
    phases.enter('connect');
    const dialer = 'dial' in way ? way : await this.#openJump(way);
    this.#address = address;
    return reachThrough(phases, dialer, address ?? hostname);
  }

  async #resolve(): Promise<Addresses> {
    if (this.#fetched.addresses) return this.#fetched.addresses;
    const { choose, failedAddresses } = this.#options;
    const { addresses, sources } = await resolveHostname(this.#phases);
    return (this.#fetched.addresses = new Addresses(
      { addresses: choose?.(addresses) ?? addresses, sources },
      failedAddresses,
    ));
  }

  /** After a timeout the next address waits for the next attempt, so that no deadline counts twice in one. */
  #blameAddress(error: unknown): void {
    const { addresses } = this.#fetched;
    if (!addresses || this.#address === undefined || !(error instanceof TunnelError) || !error.retryable)
      return;
    addresses.failed(this.#address);
    this.mayMoveOn = error.reason !== 'timeout' && addresses.untried.length > 0;
  }

  /** A jump host has phases and deadlines of its own. */
  async #openJump(jump: HostSettings): Promise<Dialer> {
    const resources = resourcesForJumps(this.#options.resources);
    try {
      this.#jump = await openTunnel(jump, { resources, signal: this.#signal, phasesMs: {} });
    } catch (error) {
      if (this.#signal.aborted || !(error instanceof TunnelError)) throw error;
      throw hostError(this.#settings, error.reason, `jump host ${error.message}`, detailsOf(error));
    }
    return remoteOf(this.#jump);
  }

  async #logIn(login: LoginExchange): Promise<void> {
    this.#login = login;
    const exchange = login.run();
    // sshd charges for each refused credential, so after one the next attempt must not come soon.
    const passing = (cause: unknown): boolean => isTransient(cause) && login.refusals === 0;
    // The host may be waiting for a sign-in at a link that only its banner gives.
    const hostsWords = (): string => login.banner && `. The host said: "${login.banner}"`;
    for (let answers: unknown; ;) {
      const step = await this.#phases.wait(
        exchange.next(answers),
        (time) => `the login did not finish within ${time}${hostsWords()}`,
      );
      if (step.done && step.value) return;
      if (step.done) {
        const summary = login.summary + this.#whyNoPassword(login);
        throw this.#phases.error('auth', `login as ${this.#settings.username} refused. ${summary}`, {
          cause: login.passwordFailure,
          retryable: passing(login.passwordFailure),
        });
      }
      const asked = Promise.resolve()
        .then(step.value)
        .catch((cause: unknown) => {
          throw this.#phases.error('auth', `keyboardInteractive failed: ${this.#quote(cause)}`, {
            cause,
            retryable: passing(cause),
          });
        });
      answers = await this.#phases.wait(
        asked,
        (time) => `the login's prompt got no answer within ${time}${hostsWords()}`,
        'promptMs',
      );
    }
  }

  #explain({ kind, message, description = '', cause }: Failure): TunnelError {
    // A host that has heard enough wrong credentials hangs up: OpenSSH with a word, and Dropbear without.
    const login = kind === 'hangup' ? this.#login : undefined;
    if (login && (/too many|no supported auth/i.test(description) || login.refusals >= MANY_REFUSALS)) {
      return this.#phases.error(
        'auth',
        `login as ${this.#settings.username} refused: ${message}. ${login.summary}`,
      );
    }
    const reason = kind === 'hangup' ? 'unreachable' : 'protocol';
    return this.#phases.failure(reason, message, cause);
  }

  #quote(thrown: unknown): string {
    return quoteThrown(thrown, this.#settings.untrusted);
  }
}

/** The stream of a caller's own dialer fails in that caller's words, before the login or after it. */
function quotingOf({ via, untrusted }: HostSettings, { underlay }: AttemptOptions): Quoting {
  return {
    streamError: via && !underlay ? (thrown) => quoteThrown(thrown, untrusted) : messageOf,
    otherService: !untrusted,
  };
}
