import { ignore } from '../../core/callback.js';
import { detached } from '../../core/context.js';
import type { TunnelError } from '../../core/errors.js';
import { afterWallTime, type Cancel } from '../../core/time/clock.js';
import { boundedWait } from '../../core/time/deadline.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import { type Patient, untilUnhealthy } from './health-check.js';
import { type OpenerContext, TunnelOpener } from './tunnel-opener.js';

/** A dial that comes this soon after the end of a transfer is taken for the next one. */
const SUCCESSOR_MS = 250;

export interface HostTunnelsContext extends OpenerContext {
  /** The host's tunnels, which after a reconnect are those of another `HostTunnels`. */
  serving(): SshTunnel[];
  /** A fresh tunnel has logged in, and takes dials. */
  joined(tunnel: SshTunnel): void;
  /** One tunnel was lost, and others remain. */
  lostOne(error: TunnelError): void;
  /** The health check has failed. Returns whether the host is evicted. */
  condemn(error: TunnelError, minReady: number): boolean;
  /** `best` or `opener.opening` may have changed. */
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
  /** Each is called when it no longer takes dials. */
  onLeave: Set<() => void>;
}

/** Lower is better. A silent tunnel comes before a doubted one, so that the host takes no dial until that has answered. */
function rankOf({ tunnel, doubted }: Member): number {
  if (tunnel.silent) return 5;
  if (doubted) return 6;
  if (tunnel.needsReplacement) return tunnel.usable ? 3 : 4;
  return tunnel.full ? 2 : Number(tunnel.bulk);
}

/**
 * The tunnels that take a host's dials, from when it becomes ready until it has none. It retires
 * those that are idle or have been replaced. A retired tunnel keeps its sockets, and closes with the last.
 */
export class HostTunnels {
  readonly opener: TunnelOpener;
  readonly #context: HostTunnelsContext;
  readonly #life = new AbortController();
  /** Oldest first. */
  #members: Member[] = [];
  /** Transfers that have just ended, and that no dial has followed yet. */
  #ended = { count: 0, at: 0 };
  #cancelIdleCheck: Cancel | undefined;
  #end: (cause: TunnelError) => void = ignore;

  constructor(context: HostTunnelsContext) {
    this.#context = context;
    const holder = {
      all: () => this.all,
      add: (tunnel: SshTunnel) => this.#add(tunnel),
      changed: () => this.#changed(),
    };
    this.opener = new TunnelOpener(context, holder, this.#life.signal);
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

  /** For a dial that a tunnel has failed which has never reached any target. */
  get proven(): SshTunnel | undefined {
    return this.#members.find((member) => member.tunnel.hasForwarded && rankOf(member) <= 1)?.tunnel;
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
        this.#checkHealth();
        return () => {
          this.#life.abort();
          this.#cancelIdleCheck?.();
        };
      },
    });
  }

  /** It has reached no target, and failed one that another tunnel then reached. A host may admit logins that it does not serve. */
  reject(tunnel: SshTunnel): void {
    const member = this.#members.find((each) => each.tunnel === tunnel);
    if (!member || tunnel.hasForwarded || tunnel.full || this.#members.length === 1) return;
    this.#context.extraAttempts.failed();
    this.#remove(member);
    this.#changed();
    tunnel.retire();
  }

  /** These take no more dials, and their end is no loss. The caller closes them. */
  dismiss(tunnels: SshTunnel[]): void {
    for (const member of this.#members) if (tunnels.includes(member.tunnel)) this.#remove(member);
    this.#changed();
  }

  #add(tunnel: SshTunnel): void {
    const replaced = this.#members.filter((member) => member.tunnel.needsReplacement);
    const onLeave = new Set([tunnel.onStop((error) => this.#lose(member, error))]);
    const member: Member = { tunnel, joinedAt: performance.now(), wasSilent: false, doubted: false, onLeave };
    this.#members = [...this.#members, member];
    tunnel.watch({
      hedgeMs: this.#context.settings.hedgeMs,
      changed: () => this.#onChange(member),
      busy: () => this.opener.review(),
      transferEnded: () => (this.#ended = { count: this.#justEnded + 1, at: performance.now() }),
      expectsTransfer: () => this.#takeSuccessor(),
      measured: () => this.#context.measured(),
      serving: () => this.#context.serving(),
    });
    for (const each of replaced) this.#remove(each);
    this.#context.joined(tunnel);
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
    this.#members = this.#members.filter((each) => each !== member);
    for (const callback of member.onLeave) callback();
  }

  #lose(member: Member, error: TunnelError): void {
    this.#remove(member);
    if (!this.#life.signal.aborted) {
      this.opener.noteLoss(member.tunnel, error, performance.now() - member.joinedAt);
      if (this.#members.length === 0) this.#end(error);
      else this.#context.lostOne(error);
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
      this.opener.review();
      if (!this.#cancelIdleCheck) this.#planIdleCheck();
    }
    this.#context.changed();
  }

  #checkHealth(): void {
    const { healthCheck } = this.#context.settings;
    if (!healthCheck) return;
    const isFit = (tunnel: SshTunnel): boolean => !tunnel.needsReplacement && !tunnel.full;
    const patient: Patient = {
      // The oldest if it can, so that probes keep no extra tunnel open.
      pick: () => this.all.find(isFit) ?? this.best,
      onLeave: (tunnel, left) => {
        const member = this.#members.find((each) => each.tunnel === tunnel);
        member?.onLeave.add(left);
        return () => member?.onLeave.delete(left);
      },
      hasBetterThan: (tunnel) =>
        !isFit(tunnel) && (this.all.some(isFit) || (tunnel.full && this.opener.opening)),
      condemn: (error) => this.#context.condemn(error, healthCheck.minReady),
    };
    void detached(() => untilUnhealthy(patient, healthCheck, this.#life.signal).then(this.#end, ignore));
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
      if (this.opener.needWith(this.all.filter((other) => other !== tunnel))) continue;
      this.#remove(member);
      tunnel.retire();
    }
  }
}
