import { randomBytes } from 'node:crypto';
import { ignore } from '../core/callback.js';
import { detached } from '../core/context.js';
import { detailsOf, hostError, TunnelError } from '../core/errors.js';
import type { HostKey } from '../core/host-key.js';
import { formatMs } from '../core/text.js';
import { backgroundTimer, type Cancel } from '../core/time/clock.js';
import { waitAtMost } from '../core/time/deadline.js';
import type { AttemptOptions, OpenTunnel } from '../ssh/attempt/attempt.js';
import type { Channel } from '../ssh/channels/channel.js';
import { resourcesForJumps } from '../ssh/resources.js';
import type { HostSettings } from '../ssh/settings.js';
import type { SshTunnel, Underlay } from '../ssh/tunnel.js';
import { type Answer, openSession, runKeeper } from './keeper-command.js';
import { ResumableStream } from './stream.js';

const MAX_HEARTBEAT_MS = 15_000;
/** The time that is left for the last carrier before `forMs` is up. */
const LAST_LOGIN_MS = 2000;
/** How long the keeper has, beside a round trip, to go when its tunnel closes. */
const GOODBYE_MS = 1000;
/** A load balancer may lead to several machines, so a carrier that reaches another is tried again. */
const MAX_WRONG_MACHINES = 6;

/**
 * What a resumable tunnel runs on: a stream to the host's keeper, and the carrier that the stream has now. It opens no
 * carrier itself. While it is `paused`, its host brings one when its limit on attempts allows.
 *
 * - The stream reads the link of `#carrier` and no other, and that only until the next carrier's command is sent.
 * - `#cancelDeadline` is set from a pause until bytes of the tunnel come again, so a keeper cannot keep it waiting for ever.
 */
class Resumption implements Underlay {
  readonly stream = new ResumableStream();
  readonly jumpKeys: readonly HostKey[];
  readonly loginNeededPerson: boolean;
  paused: TunnelError | undefined;
  lastChanceAt = Infinity;
  readonly #settings: HostSettings;
  readonly #forMs: number;
  readonly #heartbeatMs: number;
  readonly #hedgeMs: number;
  readonly #name = randomBytes(12).toString('hex');
  #carrier: { tunnel: SshTunnel; channel: Channel } | undefined;
  #carriers = 0;
  #keeper: Answer | undefined;
  /** The address that led to the keeper first, and those of the host's name that have led to another machine. */
  readonly #address: string | undefined;
  readonly #wrongAddresses = new Set<string>();
  #wrongMachines = 0;
  /** Missing until its tunnel has logged in. Before that, a carrier's loss fails the attempt. */
  #changed: (() => void) | undefined;
  #cancelDeadline: Cancel | undefined;
  #heartbeat: NodeJS.Timeout | undefined;
  readonly #closing = new Set<Promise<void>>();

  constructor(first: SshTunnel, forMs: number, hedgeMs: number) {
    this.#settings = first.settings;
    this.#address = first.address;
    this.jumpKeys = first.hostKeys.slice(1);
    this.loginNeededPerson = first.loginNeededPerson;
    this.#forMs = forMs;
    this.#heartbeatMs = Math.min(MAX_HEARTBEAT_MS, forMs / 4);
    this.#hedgeMs = hedgeMs;
    this.stream.on('error', ignore);
  }

  watch(changed: () => void): void {
    this.#changed = changed;
    this.stream.askToStay();
  }

  choose(addresses: string[]): string[] {
    const hopeful = addresses.filter((address) => !this.#wrongAddresses.has(address));
    if (hopeful.length === 0) return addresses;
    return hopeful.sort((a, b) => Number(b === this.#address) - Number(a === this.#address));
  }

  test(): Promise<boolean> {
    return this.#carrier?.tunnel.test() ?? Promise.resolve(false);
  }

  /** Takes the carrier over, and closes it unless it now carries the stream. */
  async resume(tunnel: SshTunnel, signal: AbortSignal | undefined): Promise<void> {
    try {
      await this.#attach(tunnel, signal);
    } finally {
      if (this.#carrier?.tunnel !== tunnel) await tunnel.close();
    }
  }

  async close(): Promise<void> {
    this.stream.destroy();
    this.#cancelDeadline?.();
    clearInterval(this.#heartbeat);
    const carrier = this.#carrier;
    if (carrier && !carrier.tunnel.silent) {
      // The command ends when the keeper has gone.
      const ended = new Promise((resolve) => carrier.channel.onEnd(resolve));
      await waitAtMost(GOODBYE_MS + carrier.tunnel.liveness.baseRttMs, ended);
    }
    this.#dropCarrier();
    await Promise.all(this.#closing);
  }

  async #attach(tunnel: SshTunnel, signal: AbortSignal | undefined): Promise<void> {
    const { stream } = this;
    const isCurrent = (): boolean => this.#carrier?.tunnel === tunnel;
    tunnel.watch({
      hedgeMs: this.#hedgeMs,
      changed: () =>
        isCurrent() && this.#setPaused(tunnel.silent ? this.#error('this one has gone silent') : undefined),
      needChanged: ignore,
      loadChanged: ignore,
      transferEnded: ignore,
      expectsTransfer: () => false,
    });
    const channel = await openSession(tunnel, signal);
    // The old one may have spoken again meanwhile.
    if (stream.destroyed || (this.#carrier && !this.paused)) return;
    this.#dropCarrier();
    const orders = {
      name: this.#name,
      number: ++this.#carriers,
      received: stream.received,
      forMs: this.#forMs,
      heartbeatMs: this.#heartbeatMs,
      first: this.#keeper,
    };
    const answer = await runKeeper(tunnel, channel, orders, signal, () => this.#carry(tunnel, channel));
    this.#keeper ??= answer;
    if (answer.found) return;
    if (answer.machine !== this.#keeper.machine) {
      const { address } = tunnel;
      const isNews = address !== undefined && address !== this.#address && !this.#wrongAddresses.has(address);
      if (isNews) this.#wrongAddresses.add(address);
      if (isNews || ++this.#wrongMachines < MAX_WRONG_MACHINES)
        throw this.#error('a new one has reached another machine than the one with the keeper');
    }
    stream.destroy(new Error('its keeper on the host is gone'));
  }

  /** Returns what takes the link's bytes. */
  #carry(tunnel: SshTunnel, channel: Channel): (chunk: Buffer) => void {
    const { stream } = this;
    const take = stream.attach(channel);
    // It was closed while the command was on its way. The keeper hears of that now.
    if (stream.destroyed) {
      stream.acknowledge();
      return ignore;
    }
    this.#carrier = { tunnel, channel };
    this.#wrongMachines = 0;
    this.#heartbeat ??= detached(() => setInterval(() => stream.acknowledge(), this.#heartbeatMs));
    channel.onEnd((cause) => {
      if (this.#carrier?.tunnel !== tunnel) return;
      this.#dropCarrier();
      const error = this.#error(
        cause
          ? cause.message.replace(`${this.#settings.label}: the tunnel was lost: `, '')
          : 'the host has ended the command that leads to the keeper',
        cause,
      );
      if (this.#changed) this.#setPaused(error);
      else stream.destroy(error);
    });
    this.#setPaused(undefined);
    return (chunk) => {
      const before = stream.received;
      take(chunk);
      if (stream.received === before || this.paused) return;
      this.#cancelDeadline?.();
      this.#cancelDeadline = undefined;
    };
  }

  #dropCarrier(): void {
    const carrier = this.#carrier;
    if (!carrier) return;
    this.#carrier = undefined;
    this.stream.detach();
    const closed = carrier.tunnel.close().finally(() => this.#closing.delete(closed));
    this.#closing.add(closed);
  }

  #setPaused(cause: TunnelError | undefined): void {
    if (this.stream.destroyed || !cause === !this.paused) return;
    this.paused = cause;
    if (cause && !this.#cancelDeadline) {
      this.lastChanceAt = performance.now() + this.#forMs - Math.min(LAST_LOGIN_MS, this.#forMs / 4);
      const message = `it could not be resumed within ${formatMs(this.#forMs)} (resume.forMs)`;
      this.#cancelDeadline = backgroundTimer(this.#forMs, () =>
        this.stream.destroy(new Error(message, { cause })),
      );
    }
    this.#changed?.();
  }

  #error(what: string, cause?: TunnelError): TunnelError {
    return hostError(this.#settings, 'lost', `the tunnel needs a new connection: ${what}`, {
      phase: 'stream',
      cause,
    });
  }
}

/** With `resume`, it logs in twice: for a carrier that starts the keeper, and then through the keeper for the tunnel. */
export async function openResumable(
  open: OpenTunnel,
  settings: HostSettings,
  options: AttemptOptions,
  hedgeMs: number,
): Promise<SshTunnel> {
  if (!settings.resume) return open(settings, options);
  const carrier = await openCarrier(open, settings, options);
  const underlay = new Resumption(carrier, settings.resume.forMs, hedgeMs);
  let secondLogin = false;
  try {
    await underlay.resume(carrier, options.signal);
    secondLogin = true;
    return await open(settings, { ...options, phasesMs: {}, underlay });
  } catch (error) {
    await underlay.close();
    if (!secondLogin || options.signal?.aborted || !(error instanceof TunnelError)) throw error;
    const cure =
      error.reason === 'auth'
        ? ". It comes from the host's own address: allow that in from=, AllowUsers or Match"
        : '';
    const what = error.message.replace(`${settings.label}: `, '');
    throw hostError(
      settings,
      error.reason,
      `the second login, which resume needs, failed: ${what}${cure}`,
      detailsOf(error),
    );
  }
}

/** An ordinary login. Its bytes are the tunnel's once more, and must not count twice. */
export function openCarrier(
  open: OpenTunnel,
  settings: HostSettings,
  options: AttemptOptions,
): Promise<SshTunnel> {
  return open(settings, { ...options, resources: resourcesForJumps(options.resources) });
}
