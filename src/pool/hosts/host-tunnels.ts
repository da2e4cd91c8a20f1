import { ignore } from '../../core/callback.js';
import { detached } from '../../core/context.js';
import { TunnelError } from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { PoolSettings } from '../options.js';
import type { ExtraAttempts } from './extra-attempts.js';
import { type HealthRecord, untilUnhealthy } from './health-check.js';

const log = logger('pool');

/** Why a host should have one more tunnel. All but a replacement are extra: the host can do without. */
type Need = 'replacement' | 'minimum' | 'load';

const WHY: Record<Need, string> = {
  replacement: 'no tunnel answers',
  minimum: 'it has fewer than tunnels.min',
  load: 'each tunnel is full or carries bulk traffic',
};

/** A dial that comes this soon after the end of a transfer is taken for the next one. */
const SUCCESSOR_MS = 250;

export interface HostTunnelsContext {
  settings: PoolSettings;
  extraAttempts: ExtraAttempts;
  /** Rejects only if the signal aborts. */
  attempt(signal: AbortSignal, extra: boolean): Promise<SshTunnel | TunnelError>;
  /** A replacement has failed this many times in a row. Resolves when the next may be tried. */
  backOff(failures: number, cause: TunnelError, signal: AbortSignal): Promise<void>;
  /** One tunnel was lost, and others remain. */
  lostOne(error: TunnelError): void;
  /** The health check has failed. Returns whether the host is evicted. */
  condemn(error: TunnelError, minReady: number): boolean;
  /** `best` or `opening` may have changed. */
  changed(): void;
  /** The host's distance may have changed. */
  measured(): void;
}

interface Member {
  tunnel: SshTunnel;
  joinedAt: number;
  wasSilent: boolean;
  /** Another has fallen silent, and this one has not answered since. A NAT forgets them all at once. */
  doubted: boolean;
  unwatch: Cancel;
}

/** Lower is better. A silent tunnel comes before a doubted one, so that the host takes no dial until that has answered. */
function rankOf({ tunnel, doubted }: Member): number {
  if (tunnel.silent) return 5;
  if (doubted) return 6;
  if (tunnel.needsReplacement) return tunnel.usable ? 3 : 4;
  return tunnel.full ? 2 : Number(tunnel.bulk);
}

const isBusy = (tunnel: SshTunnel): boolean => tunnel.full || tunnel.bulk;

/**
 * The tunnels that take a host's dials, from when it becomes ready until it has none. It opens one at a time, and
 * retires those that are idle or have been replaced. A retired tunnel keeps its sockets, and closes with the last.
 */
export class HostTunnels {
  readonly #context: HostTunnelsContext;
  readonly #life = new AbortController();
  readonly #health: HealthRecord = { cutOff: 0 };
  /** Oldest first. */
  #members: Member[] = [];
  #work: 'none' | 'opening' | 'backoff' = 'none';
  #failedReplacements = 0;
  /** Transfers that have just ended, and that no dial has followed yet. */
  #ended = { count: 0, at: 0 };
  #probed: { tunnel: SshTunnel; stop: AbortController } | undefined;
  #cancelWait: Cancel | undefined;
  #cancelIdleCheck: Cancel | undefined;
  #end: (cause: TunnelError) => void = ignore;

  constructor(context: HostTunnelsContext) {
    this.#context = context;
  }

  get all(): SshTunnel[] {
    return this.#members.map(({ tunnel }) => tunnel);
  }

  /** Its round trip is known best. */
  get oldest(): SshTunnel | undefined {
    return this.#members[0]?.tunnel;
  }

  /** The quietest, and of equals the one with the fewest sockets. It is silent if none is known to answer. */
  get best(): SshTunnel | undefined {
    if (this.#members.length <= 1) return this.oldest;
    let [best, bestRank] = [undefined as SshTunnel | undefined, Infinity];
    for (const member of this.#members) {
      const rank = rankOf(member);
      const fewer = rank === bestRank && member.tunnel.sockets < (best?.sockets ?? 0);
      if (rank < bestRank || fewer) [best, bestRank] = [member.tunnel, rank];
    }
    return best;
  }

  /** Whether an attempt for another tunnel is under way. */
  get opening(): boolean {
    return this.#work === 'opening';
  }

  /** Resolves with the cause when the last tunnel is lost, or the health check evicts the host. It closes none. */
  serve(first: SshTunnel, signal: AbortSignal): Promise<TunnelError> {
    return boundedWait({
      signal,
      start: (resolve) => {
        this.#end = resolve;
        this.#context.extraAttempts.forgive();
        if (first.stopped) resolve(first.stopped);
        else this.#add(first);
        return () => {
          this.#life.abort();
          this.#probed?.stop.abort();
          this.#cancelWait?.();
          this.#cancelIdleCheck?.();
        };
      },
    });
  }

  /** Opens another tunnel if one is needed and due. */
  review(): void {
    const need = this.#work === 'none' && !this.#life.signal.aborted ? this.#need() : undefined;
    if (need !== 'replacement' && this.#work === 'none') this.#failedReplacements = 0;
    if (!need) return;
    const { dueAt, dueForLoadAt } = this.#context.extraAttempts;
    const waitMs = { replacement: 0, minimum: dueAt, load: dueForLoadAt }[need] - performance.now();
    this.#cancelWait?.();
    if (waitMs <= 0) detached(() => this.#open(need)).catch(ignore);
    // Load that lasts asks again by itself.
    else if (need === 'minimum')
      this.#cancelWait = detached(() => afterWallTime(Math.ceil(waitMs), () => this.review()));
  }

  get #sound(): SshTunnel[] {
    return this.all.filter((tunnel) => !tunnel.needsReplacement);
  }

  #need(sound = this.#sound): Need | undefined {
    const { min, max } = this.#context.settings.tunnels;
    if (sound.length < min) return sound.length === 0 ? 'replacement' : 'minimum';
    const mayGrow = sound.length < max && !sound.some((tunnel) => tunnel.loginNeededPerson);
    return mayGrow && sound.every(isBusy) ? 'load' : undefined;
  }

  /** An attempt that has begun is finished even if the need passes, since sshd penalises one that is dropped. */
  async #open(need: Need): Promise<void> {
    const { signal } = this.#life;
    const { extraAttempts, settings } = this.#context;
    log(`${this.oldest?.settings.label}: ${WHY[need]}, so another is opened`);
    this.#work = 'opening';
    const result = await this.#context.attempt(signal, need !== 'replacement');
    this.#work = 'none';
    if (result instanceof TunnelError) {
      signal.throwIfAborted();
      if (need === 'replacement') await this.#backOff(result);
      else extraAttempts.failed();
    } else {
      if (need === 'replacement') extraAttempts.forgive();
      else extraAttempts.succeeded();
      const wanted = need === 'load' ? this.#sound.length < settings.tunnels.max : this.#need() !== undefined;
      if (result.stopped) await this.#lostAtOnce(need, result.stopped);
      else if (wanted && !signal.aborted) this.#add(result);
      else void result.close(0);
    }
    this.#changed();
  }

  async #lostAtOnce(need: Need, cause: TunnelError): Promise<void> {
    if (need === 'replacement') await this.#backOff(cause);
    else this.#context.extraAttempts.lost(0);
  }

  async #backOff(cause: TunnelError): Promise<void> {
    this.#work = 'backoff';
    this.#context.changed();
    await this.#context.backOff(++this.#failedReplacements, cause, this.#life.signal);
    this.#work = 'none';
  }

  #add(tunnel: SshTunnel): void {
    const replaced = this.#members.filter((member) => member.tunnel.needsReplacement);
    const unwatch = tunnel.onStop((error) => this.#lose(member, error));
    const member = { tunnel, joinedAt: performance.now(), wasSilent: false, doubted: false, unwatch };
    this.#members = [...this.#members, member];
    tunnel.watch({
      hedgeMs: this.#context.settings.hedgeMs,
      changed: () => this.#onChange(member),
      busy: () => this.review(),
      transferEnded: () => (this.#ended = { count: this.#justEnded + 1, at: performance.now() }),
      expectsTransfer: () => this.#takeSuccessor(),
      measured: () => this.#context.measured(),
      others: () => this.all.filter((other) => other !== tunnel),
    });
    for (const each of replaced) this.#remove(each);
    this.#changed();
    for (const each of replaced) each.tunnel.retire();
  }

  get #justEnded(): number {
    const { count, at } = this.#ended;
    return count > 0 && performance.now() - at < SUCCESSOR_MS ? count : 0;
  }

  /**
   * Workers that share a tunnel end together, and dial again before any new transfer can show. Unless those dials count
   * as bulk at once, they all move to the same quiet tunnel, time after time.
   */
  #takeSuccessor(): boolean {
    const count = this.#justEnded;
    this.#ended.count = Math.max(0, count - 1);
    return count > 0;
  }

  #remove(member: Member): void {
    member.unwatch();
    this.#members = this.#members.filter((each) => each !== member);
  }

  #lose(member: Member, error: TunnelError): void {
    this.#remove(member);
    if (this.#members.length === 0) this.#end(error);
    else if (!this.#life.signal.aborted) {
      this.#context.extraAttempts.lost(performance.now() - member.joinedAt);
      this.#context.lostOne(error);
    }
    this.#changed();
  }

  #onChange(member: Member): void {
    const { silent } = member.tunnel;
    if (silent && !member.wasSilent && this.#members.includes(member)) this.#doubtOthers();
    member.wasSilent = silent;
    this.#changed();
  }

  #doubtOthers(): void {
    for (const member of this.#members) {
      if (member.doubted || member.tunnel.silent) continue;
      member.doubted = true;
      void member.tunnel.test().then(() => {
        member.doubted = false;
        this.#changed();
      });
    }
  }

  #changed(): void {
    if (!this.#life.signal.aborted) {
      this.review();
      this.#probeOldest();
      if (!this.#cancelIdleCheck) this.#planIdleCheck();
    }
    this.#context.changed();
  }

  /** The check is of the host, so one tunnel stands for all. */
  #probeOldest(): void {
    const { healthCheck } = this.#context.settings;
    const tunnel = this.oldest;
    if (!healthCheck || !tunnel || tunnel === this.#probed?.tunnel) return;
    this.#probed?.stop.abort();
    const { signal } = (this.#probed = { tunnel, stop: new AbortController() }).stop;
    const condemn = (error: TunnelError): boolean => this.#context.condemn(error, healthCheck.minReady);
    void detached(() =>
      untilUnhealthy(tunnel, healthCheck, this.#health, condemn, signal).then(this.#end, ignore),
    );
  }

  /** No tunnel that is in use now can be due sooner than `idleMs` from now. */
  #planIdleCheck(): void {
    const { min, idleMs } = this.#context.settings.tunnels;
    if (this.#members.length <= min) return;
    const waitsMs = this.all.map((tunnel) => idleMs - tunnel.idleMs).filter((ms) => ms > 0);
    const check = (): void => {
      this.#cancelIdleCheck = undefined;
      this.#retireIdle();
      this.#changed();
    };
    this.#cancelIdleCheck = detached(() => afterWallTime(Math.ceil(Math.min(idleMs, ...waitsMs)), check));
  }

  /** One that would be opened again at once stays, such as the spare beside a download. */
  #retireIdle(): void {
    for (const member of this.#members.toReversed()) {
      const { tunnel } = member;
      if (tunnel.idleMs < this.#context.settings.tunnels.idleMs) continue;
      if (this.#need(this.#sound.filter((other) => other !== tunnel))) continue;
      this.#remove(member);
      tunnel.retire();
    }
  }
}
