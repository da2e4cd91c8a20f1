import type { Duplex } from 'node:stream';
import { onAbort } from '../../core/abort.js';
import { MAX_TIMER_MS } from '../../core/check.js';
import { within } from '../../core/time/deadline.js';
import { type Dialer, dialScoped } from '../../core/dialer.js';
import { codeOf, hostError, messageOf, type Reason, TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import type { HostKeyContext } from '../../trust/host-keys/policy.js';
import type { Login } from '../../trust/credentials/logins.js';
import { hostKeyOf } from '../../trust/keys/public-key.js';
import { preferKeyTypes } from '../transport/algorithms.js';
import type { Failure } from '../connection.js';
import { objectionTo, policyFailure } from '../../trust/host-keys/verdict.js';
import { resolveName } from './dns.js';
import { LoginExchange } from './login.js';
import { remoteOf } from '../remote.js';
import { Ssh2Connection } from '../transport/ssh2-connection.js';
import type { HostSettings } from '../settings.js';
import { type PoolResources, resourcesForJumps } from '../resources.js';
import { connectTcp } from './tcp.js';
import { SshTunnel } from '../tunnel.js';
import type { PhasesMs } from '../types.js';

const log = logger('ssh');

const PHASES = {
  resolve: ['resolveMs', 'the DNS lookup'],
  connect: ['connectMs', 'the TCP connect'],
  version: ['versionMs', 'the version exchange'],
  handshake: ['handshakeMs', 'the handshake'],
  auth: ['authMs', 'the login'],
} as const;
type AttemptPhase = keyof typeof PHASES;
/** OpenSSH's default MaxAuthTries. A hang-up after fewer refusals is more likely the network's doing. */
const MANY_REFUSALS = 6;

export interface AttemptOptions {
  resources: PoolResources;
  signal?: AbortSignal;
  /** Gains each phase's time as it is completed. */
  phasesMs: PhasesMs;
}

/** Opens a tunnel. It rejects with a TunnelError, or with the reason of the signal, and leaves nothing behind. */
export type OpenTunnel = (settings: HostSettings, options: AttemptOptions) => Promise<SshTunnel>;

export const openTunnel: OpenTunnel = (settings, options) => new Attempt(settings, options).run();

class Attempt {
  readonly #settings: HostSettings;
  readonly #options: AttemptOptions;
  /** Aborts if the attempt fails, for whatever cause. Whatever the attempt has made is destroyed by then. */
  readonly #failure = new AbortController();
  readonly #signal = this.#failure.signal;
  #phase: AttemptPhase = 'resolve';
  #phaseStartedAt = 0;
  #jump: SshTunnel | undefined;
  #login: LoginExchange | undefined;
  /** The stream of a `via` may know why it is stuck: a proxy command has its stderr here. */
  #carrier: { diagnostics?: unknown } | undefined;

  constructor(settings: HostSettings, options: AttemptOptions) {
    this.#settings = settings;
    this.#options = options;
  }

  async run(): Promise<SshTunnel> {
    const { signal } = this.#options;
    signal?.throwIfAborted();
    const unlink = onAbort(signal, () => this.#failure.abort(signal?.reason));
    try {
      const create = await this.#open();
      this.#signal.throwIfAborted();
      return create();
    } catch (thrown) {
      const known = thrown instanceof TunnelError || this.#signal.aborted;
      this.#failure.abort(known ? thrown : this.#error('protocol', messageOf(thrown), thrown));
      log(signal?.aborted ? `${this.#settings.label}: attempt cancelled` : messageOf(this.#signal.reason));
      void this.#jump?.close(0);
      throw this.#signal.reason;
    } finally {
      unlink();
    }
  }

  /** Gives the step that makes the tunnel, which must come in the same instant as the attempt's end. */
  async #open(): Promise<() => SshTunnel> {
    const { name, hostname, port, hostKeys } = this.#settings;
    const { resources, phasesMs } = this.#options;
    const context: HostKeyContext = { host: name, hostname, port, signal: this.#signal };

    // Our own side comes first: sshd penalises a connection that is held open and then dropped.
    const logins = await this.#fetchLogins();
    const algorithms = preferKeyTypes(this.#settings.algorithms, await this.#fetchKeyTypes(context));
    const transport = await this.#reach();

    this.#enter('version');
    const connection = new Ssh2Connection({
      transport,
      algorithms,
      pacer: resources.pacer,
      failed: (failure, pastVersion) => {
        // The version line and a fatal packet may come in one read, before this function has moved on.
        if (this.#phase === 'version' && pastVersion) this.#phase = 'handshake';
        this.#failure.abort(this.#explain(failure));
      },
      jump: this.#jump,
    });
    onAbort(this.#signal, () => connection.destroy());
    const serverVersion = await this.#wait(
      connection.handshake.version,
      (time) =>
        `no SSH version line within ${time} of the TCP connect. Is sshd hung, or is this another service?`,
    );
    this.#complete(serverVersion);

    this.#enter('handshake');
    let stalled = 'the key exchange did not finish';
    const verified = connection.handshake.hostKey.then(async (blob) => {
      const key = hostKeyOf(blob);
      stalled = 'the hostKeys policy gave no verdict';
      return { key, objection: await objectionTo(key, hostKeys, context) };
    });
    const { key, objection } = await this.#wait(
      verified,
      (time) => `in the handshake, ${stalled} within ${time}`,
    );
    if (objection) throw this.#error(objection.reason, objection.message, objection.cause);
    this.#complete(`${key.type} ${key.fingerprint}`);

    this.#enter('auth');
    await this.#logIn(new LoginExchange(connection.handshake, this.#settings.username, logins, this.#signal));
    this.#complete(`as ${this.#settings.username}`);

    const info = { serverVersion, fingerprint: key.fingerprint, phasesMs: { ...phasesMs } };
    return () => new SshTunnel(connection, this.#settings, resources, info);
  }

  #fetchLogins(): Promise<Login[]> {
    this.#phase = 'auth';
    const { logins, name } = this.#settings;
    const fetched = logins({ host: name, signal: this.#signal }).catch((cause: unknown) => {
      const bad = cause instanceof TunnelError && cause.reason === 'config';
      throw this.#error(bad ? 'config' : 'auth', `the auth function failed: ${messageOf(cause)}`, cause);
    });
    return this.#wait(fetched, (time) => `the auth function gave no credentials within ${time}`);
  }

  #fetchKeyTypes(context: HostKeyContext): Promise<string[]> {
    this.#phase = 'handshake';
    const fetch = async (): Promise<string[]> => [
      ...((await this.#settings.hostKeys.keyTypes?.(context)) ?? []),
    ];
    const fetched = fetch().catch((cause: unknown) => {
      const { reason, message } = policyFailure(cause);
      throw this.#error(reason, message, cause);
    });
    return this.#wait(fetched, (time) => `the hostKeys policy gave no key types within ${time}`);
  }

  async #reach(): Promise<Duplex> {
    const { hostname, port, lookup, jump, via } = this.#settings;
    if (jump) {
      this.#enter('connect');
      return this.#reachThrough(await this.#openJump(jump), `jump host ${jump.name}`);
    }
    if (via) {
      this.#enter('connect');
      return this.#reachThrough(via, 'via');
    }

    this.#enter('resolve');
    const addresses = await this.#wait(
      resolveName(hostname, lookup, this.#signal).catch(this.#unreachable),
      (time) => `could not resolve ${hostname}: no DNS answer within ${time}`,
    );
    this.#complete(addresses.join(', '));

    this.#enter('connect');
    const socket = await this.#wait(
      connectTcp(addresses, port, this.#signal).catch(this.#unreachable),
      (time) =>
        `no answer to the TCP connect within ${time}. Is the host down, or does a firewall drop the port?`,
    );
    this.#complete(`from port ${socket.localPort ?? 'unknown'}`);
    return socket;
  }

  /** A jump host has phases and deadlines of its own. */
  async #openJump(jump: HostSettings): Promise<Dialer> {
    const resources = resourcesForJumps(this.#options.resources);
    try {
      this.#jump = await openTunnel(jump, { resources, signal: this.#signal, phasesMs: {} });
    } catch (error) {
      if (this.#signal.aborted || !(error instanceof TunnelError)) throw error;
      const { reason, phase, code, retryable } = error;
      throw hostError(this.#settings, reason, `jump host ${error.message}`, {
        phase,
        code,
        retryable,
        cause: error,
      });
    }
    return remoteOf(this.#jump);
  }

  async #reachThrough(dialer: Dialer, way: string): Promise<Duplex> {
    const { hostname: host, port } = this.#settings;
    // The deadline is ours, by the signal, and not the dialer's default.
    const dialed = dialScoped(
      dialer,
      { host, port },
      { signal: this.#signal, timeoutMs: MAX_TIMER_MS },
    ).catch((cause: unknown) => {
      const final = cause instanceof TunnelError && !cause.retryable;
      const message = `could not connect through ${way}: ${messageOf(cause)}`;
      throw this.#error(final ? cause.reason : 'unreachable', message, cause);
    });
    const stream = await this.#wait(dialed, (time) => `could not connect through ${way} within ${time}`);
    this.#carrier = stream as { diagnostics?: unknown };
    this.#complete(`through ${way}`);
    return stream;
  }

  async #logIn(login: LoginExchange): Promise<void> {
    this.#login = login;
    const exchange = login.run();
    for (let answers: unknown; ;) {
      const step = await this.#wait(
        exchange.next(answers),
        (time) => `the login did not finish within ${time}`,
      );
      if (step.done && step.value) return;
      if (step.done)
        throw this.#error('auth', `login as ${this.#settings.username} refused. ${login.summary}`);
      const asked = Promise.resolve()
        .then(step.value)
        .catch((cause: unknown) => {
          throw this.#error('auth', `keyboardInteractive failed: ${messageOf(cause)}`, cause);
        });
      answers = await this.#wait(
        asked,
        (time) => `the login's prompt got no answer within ${time}`,
        'promptMs',
      );
    }
  }

  #enter(phase: AttemptPhase): void {
    this.#signal.throwIfAborted();
    this.#phase = phase;
    this.#phaseStartedAt = performance.now();
    log(`${this.#settings.label}: ${phase} begins`);
  }

  #complete(detail: string): void {
    const ms = performance.now() - this.#phaseStartedAt;
    this.#options.phasesMs[this.#phase] = ms;
    log(`${this.#settings.label}: ${this.#phase} done in ${formatMs(ms)}: ${detail}`);
  }

  #wait<T>(step: Promise<T>, late: (time: string) => string, deadline?: 'promptMs'): Promise<T> {
    const ms = this.#settings.deadlines[deadline ?? PHASES[this.#phase][0]];
    return within(ms, this.#signal, step, () => this.#error('timeout', late(formatMs(ms))));
  }

  readonly #unreachable = (cause: unknown): never => {
    const cure = codeOf(cause) === 'ECONNREFUSED' ? '. Is sshd running, and on this port?' : '';
    throw this.#error('unreachable', `${PHASES[this.#phase][1]} failed: ${messageOf(cause)}${cure}`, cause);
  };

  #explain({ kind, message, description = '', cause }: Failure): TunnelError {
    // A host that has heard enough wrong credentials hangs up: OpenSSH with a word, and Dropbear without.
    const login = kind === 'hangup' ? this.#login : undefined;
    if (login && (/too many|no supported auth/i.test(description) || login.refusals >= MANY_REFUSALS)) {
      return this.#error('auth', `login as ${this.#settings.username} refused: ${message}. ${login.summary}`);
    }
    const reason = kind === 'hangup' ? 'unreachable' : 'protocol';
    return this.#error(reason, `${PHASES[this.#phase][1]} failed: ${message}`, cause);
  }

  #error(reason: Reason, message: string, cause?: unknown): TunnelError {
    const said = reason === 'timeout' || reason === 'protocol' ? this.#carrier?.diagnostics : undefined;
    if (typeof said === 'string') message += ` (${said})`;
    const code = reason === 'unreachable' ? codeOf(cause) : undefined;
    return hostError(this.#settings, reason, message, { phase: this.#phase, cause, code });
  }
}
