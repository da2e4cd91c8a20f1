import { onAbort } from '../../core/abort.js';
import { ignore } from '../../core/callback.js';
import { detached } from '../../core/context.js';
import { TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { PoolSettings } from '../options.js';
import type { ExtraAttempts } from './extra-attempts.js';

const log = logger('pool');

/** Why a host should have one more tunnel. The last two are extra: the host can do without. */
type Need = 'replacement' | 'reconnect' | 'minimum' | 'load';

const WHY: Record<Need, string> = {
  replacement: 'no tunnel answers',
  reconnect: 'reconnect was called',
  minimum: 'it has fewer than tunnels.min',
  load: 'each tunnel is full or carries bulk traffic',
};

/** A host that hangs up on a tunnel this soon after another's login may allow only the newest. */
const DISPLACED_MS = 2000;

export interface OpenerContext {
  settings: PoolSettings;
  extraAttempts: ExtraAttempts;
  /** Rejects only if the signal aborts. */
  attempt(signal: AbortSignal, extra: boolean): Promise<SshTunnel | TunnelError>;
  /** A replacement has failed this many times in a row. Resolves when the next may be tried. */
  backOff(failures: number, cause: TunnelError, signal: AbortSignal): Promise<void>;
  /** Whether `update` has brought other credentials since the latest attempt began. */
  hasNewCredentials(): boolean;
  /** Whether a call of `reconnect` waits for a new tunnel. */
  mustReconnect(): boolean;
  /** False while nobody wants a host that connects on demand. */
  isWanted(): boolean;
}

/** Whoever keeps the tunnels. */
interface Holder {
  all(): SshTunnel[];
  add(tunnel: SshTunnel): void;
  /** `opening` has changed. */
  changed(): void;
}

const soundOf = (tunnels: SshTunnel[]): SshTunnel[] => tunnels.filter((tunnel) => !tunnel.needsReplacement);

/**
 * Opens further tunnels to a host that is ready, one at a time, until the signal aborts. An attempt that has begun is
 * finished even if the need passes, since sshd penalises one that is dropped.
 */
export class TunnelOpener {
  readonly #context: OpenerContext;
  readonly #holder: Holder;
  readonly #signal: AbortSignal;
  #work: 'none' | 'opening' | 'backoff' = 'none';
  /** Ends the extra attempt that is under way. */
  #extra: AbortController | undefined;
  #lastExtra: { tunnel: WeakRef<SshTunnel>; joinedAt: number } | undefined;
  #failedReplacements = 0;
  #cancelWait: Cancel | undefined;

  constructor(context: OpenerContext, holder: Holder, signal: AbortSignal) {
    this.#context = context;
    this.#holder = holder;
    this.#signal = signal;
    onAbort(signal, () => {
      this.#extra?.abort();
      this.#cancelWait?.();
    });
  }

  get opening(): boolean {
    return this.#work === 'opening';
  }

  /** Why a host that has these tunnels would need another. */
  needWith(tunnels: SshTunnel[]): Need | undefined {
    const { min, max } = this.#context.settings.tunnels;
    const sound = soundOf(tunnels);
    if (sound.length < min) return sound.length === 0 ? 'replacement' : 'minimum';
    const mayGrow = sound.length < max && !sound.some((tunnel) => tunnel.loginNeededPerson);
    return mayGrow && sound.every((tunnel) => tunnel.full || tunnel.bulk) ? 'load' : undefined;
  }

  /** Opens another tunnel if one is needed and due. */
  review(): void {
    const need = this.#signal.aborted ? undefined : this.#need();
    // Whatever silenced the tunnels may hold an extra attempt too, and dials would wait for its deadline.
    if (need === 'replacement') this.#extra?.abort();
    if (this.#work !== 'none') return;
    if (need !== 'replacement') this.#failedReplacements = 0;
    if (!need) return;
    const { dueAt, dueForLoadAt } = this.#context.extraAttempts;
    if (need === 'minimum' && dueAt > 0 && !this.#context.isWanted()) return;
    const waitMs =
      { replacement: 0, reconnect: 0, minimum: dueAt, load: dueForLoadAt }[need] - performance.now();
    this.#cancelWait?.();
    if (waitMs <= 0) detached(() => this.#open(need)).catch(ignore);
    // Load that lasts asks again by itself.
    else if (need === 'minimum')
      this.#cancelWait = detached(() => afterWallTime(Math.ceil(waitMs), () => this.review()));
  }

  /** Call it once the holder no longer has the tunnel. */
  noteLoss(tunnel: SshTunnel, error: TunnelError, livedMs: number): void {
    const { extraAttempts } = this.#context;
    const newer = this.#lastExtra;
    const newerJustJoined =
      newer && newer.tunnel.deref() !== tunnel && performance.now() - newer.joinedAt < DISPLACED_MS;
    if (error.phase !== 'keepalive' && (this.#extra ?? newerJustJoined)) extraAttempts.displaced();
    else if (this.#holder.all().length > 0) extraAttempts.lost(livedMs);
  }

  #need(): Need | undefined {
    const need = this.needWith(this.#holder.all());
    return need !== 'replacement' && this.#context.mustReconnect() ? 'reconnect' : need;
  }

  async #open(need: Need): Promise<void> {
    log(`${this.#holder.all()[0]?.settings.label}: ${WHY[need]}, so another is opened`);
    this.#work = 'opening';
    if (need === 'replacement') await this.#replace();
    else if (need === 'reconnect') await this.#reconnect();
    else await this.#addExtra(need);
    this.#work = 'none';
    this.#holder.changed();
  }

  async #replace(): Promise<void> {
    const result = await this.#context.attempt(this.#signal, false);
    if (result instanceof TunnelError) await this.#backOff(result);
    else if (result.stopped) await this.#backOff(result.stopped);
    else {
      this.#context.extraAttempts.forgive();
      this.#addIf(this.#need() !== undefined, result);
    }
  }

  /** Whoever called `reconnect` hears of a failure, and the host goes on as it was. */
  async #reconnect(): Promise<void> {
    const result = await this.#context.attempt(this.#signal, true);
    if (!(result instanceof TunnelError) && !result.stopped) this.#addIf(true, result);
  }

  async #backOff(cause: TunnelError): Promise<void> {
    this.#signal.throwIfAborted();
    this.#work = 'backoff';
    this.#holder.changed();
    await this.#context.backOff(++this.#failedReplacements, cause, this.#signal);
  }

  async #addExtra(need: Need): Promise<void> {
    const { extraAttempts, settings } = this.#context;
    this.#extra = new AbortController();
    const result = await this.#context.attempt(this.#extra.signal, true).catch(() => undefined);
    this.#extra = undefined;
    if (result instanceof TunnelError) {
      if (!this.#context.hasNewCredentials()) extraAttempts.failed();
    } else if (result?.stopped) {
      extraAttempts.lost(0);
    } else if (result) {
      const all = this.#holder.all();
      this.#lastExtra = { tunnel: new WeakRef(result), joinedAt: performance.now() };
      this.#addIf(
        need === 'load' ? soundOf(all).length < settings.tunnels.max : this.needWith(all) !== undefined,
        result,
      );
    }
  }

  #addIf(wanted: boolean, tunnel: SshTunnel): void {
    if (wanted && !this.#signal.aborted) this.#holder.add(tunnel);
    else void tunnel.close();
  }
}
