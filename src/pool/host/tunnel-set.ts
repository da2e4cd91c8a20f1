import { detached } from '../../core/context.js';
import { afterRunTime, backgroundTimer, type Cancel } from '../../core/time/clock.js';
import { allowsSeveralConnections } from '../../ssh/quirks.js';
import type { SshTunnel } from '../../ssh/tunnel.js';
import type { TunnelError } from '../../core/errors.js';
import type { PoolSettings } from '../options.js';
import { type Limits, needOf } from './connect-policy.js';

/** The default of `tunnels.max`, on a server that is known to allow several connections. */
const DEFAULT_MAX_TUNNELS = 4;
/** A dial that comes this soon after the end of a transfer is taken for the next one. */
const SUCCESSOR_MS = 250;
/** While a tunnel is overdue, one more host is pinged this often. */
const WITNESS_MS = 250;

/** Best first. A doubted tunnel comes after a silent one, so that the host takes no dial until that has answered. */
const STANDINGS = ['quiet', 'bulk', 'full', 'worn', 'overloaded', 'silent', 'doubted'] as const;
type Standing = (typeof STANDINGS)[number];

export interface TunnelSetEvents {
  /** Which tunnel is best, or whether it is usable, may have changed. */
  changed(): void;
  /** A tunnel has first answered a ping or a dial, is full, or carries bulk traffic. The last two come again while they last. */
  needChanged(): void;
  /** The host's distance, or `delivering`, may have changed. */
  loadChanged(): void;
  /** Asks for a tunnel that seems to work, of any host. */
  witness(): SshTunnel | undefined;
  /** A tunnel has begun to wait for a carrier, or goes on. */
  pauseChanged(tunnel: SshTunnel): void;
  /** A tunnel that took dials has ended, and has left the set. */
  lost(tunnel: SshTunnel, error: TunnelError, livedMs: number): void;
}

interface Member {
  tunnel: SshTunnel;
  joinedAt: number;
  wasSilent: boolean;
  wasPaused: boolean;
  /** Another has fallen silent, and this one has not answered since. A NAT forgets them all at once. */
  doubted: boolean;
  /** A newer one has joined in its place, and has yet to answer. */
  superseded: boolean;
  /** Each is called when it no longer takes dials. */
  onLeave: Set<() => void>;
  /** Set while it is overdue: cancels the next ping of a witness, or the wait after one has answered. */
  cancelInquiry?: Cancel;
}

function standingOf({ tunnel, doubted }: Member): Standing {
  if (tunnel.silent) return 'silent';
  if (doubted) return 'doubted';
  if (tunnel.needsReplacement) return tunnel.usable ? 'worn' : 'overloaded';
  if (tunnel.full) return 'full';
  return tunnel.bulk ? 'bulk' : 'quiet';
}

/**
 * A host's tunnels, and all that one of them says about another. Its members take dials. One that is idle or has been
 * replaced is retired: it keeps its sockets, and closes with the last. It opens none.
 */
export class TunnelSet {
  readonly #settings: PoolSettings;
  readonly #events: TunnelSetEvents;
  /** Members, retired tunnels, and those that drain. */
  readonly #unclosed = new Set<SshTunnel>();
  /** Oldest first. */
  #members: Member[] = [];
  /** Transfers that have just ended, and that no dial has followed yet. */
  #ended = { count: 0, at: 0 };
  #cancelIdleCheck: Cancel | undefined;

  constructor(settings: PoolSettings, events: TunnelSetEvents) {
    this.#settings = settings;
    this.#events = events;
  }

  /** Oldest first. */
  get members(): SshTunnel[] {
    return this.#members.map(({ tunnel }) => tunnel);
  }

  get unclosed(): SshTunnel[] {
    return [...this.#unclosed];
  }

  /** Those that wait for a carrier, whether or not they take dials. */
  get paused(): SshTunnel[] {
    return this.unclosed.filter((tunnel) => tunnel.paused);
  }

  /** A tunnel and the one that is to replace it count as one. */
  get count(): number {
    return this.#members.filter(({ superseded }) => !superseded).length || Math.min(1, this.#members.length);
  }

  /** Its round trip is known best. */
  get oldest(): SshTunnel | undefined {
    return this.#members[0]?.tunnel;
  }

  /** The one with the best standing, and of equals the one with the fewest sockets. */
  get best(): SshTunnel | undefined {
    if (this.#members.length <= 1) return this.oldest;
    let [best, bestRank] = [undefined as SshTunnel | undefined, Infinity];
    for (const member of this.#members) {
      const rank = STANDINGS.indexOf(standingOf(member));
      const fewer = rank === bestRank && member.tunnel.sockets < (best?.sockets ?? 0);
      if (rank < bestRank || fewer) [best, bestRank] = [member.tunnel, rank];
    }
    return best;
  }

  /** A tunnel that has forwarded before. Used to retry a dial that an unproven one refused. */
  get proven(): SshTunnel | undefined {
    const hasRoom = (member: Member): boolean => ['quiet', 'bulk'].includes(standingOf(member));
    return this.#members.find((member) => member.tunnel.hasForwarded && hasRoom(member))?.tunnel;
  }

  /** Whether the last bytes of a closed socket are still on their way. */
  get delivering(): boolean {
    return this.unclosed.some((tunnel) => tunnel.delivering);
  }

  /** Some servers end a user's connection when a second logs in, so an unknown one gets no more than `min`. */
  get limits(): Limits['tunnels'] {
    const { min, max } = this.#settings.tunnels;
    const mayGrow = allowsSeveralConnections(this.oldest?.info.serverVersion ?? '');
    return { min, max: max ?? (mayGrow ? Math.max(min, DEFAULT_MAX_TUNNELS) : min) };
  }

  /** It takes dials at once. Those that need replacing are retired when it has answered. */
  add(tunnel: SshTunnel): void {
    for (const each of this.#members) each.superseded ||= each.tunnel.needsReplacement;
    const member: Member = {
      tunnel,
      joinedAt: performance.now(),
      wasSilent: false,
      wasPaused: false,
      doubted: false,
      superseded: false,
      onLeave: new Set([tunnel.onStop((error) => this.#lose(member, error))]),
    };
    this.#members = [...this.#members, member];
    this.#track(tunnel);
    tunnel.onStop(() => member.cancelInquiry?.());
    tunnel.watch({
      hedgeMs: this.#settings.hedgeMs,
      pingsAfterTraffic: true,
      changed: () => this.#onChange(member),
      needChanged: () => this.#events.needChanged(),
      loadChanged: () => this.#events.loadChanged(),
      transferEnded: () => (this.#ended = { count: this.#justEnded + 1, at: performance.now() }),
      expectsTransfer: () => this.#takeSuccessor(),
    });
    for (const each of this.members) each.offerCommandsAgain();
    void tunnel.answered.then((answered) => {
      if (!answered) return;
      this.#retireReplaced(member);
      for (const other of this.unclosed) loseIfOverdue(other);
      this.#events.needChanged();
    });
    this.#planIdleCheck();
  }

  /** Closes one that has logged in and is not wanted. */
  discard(tunnel: SshTunnel): Promise<void> {
    this.#track(tunnel);
    return tunnel.close();
  }

  /** It takes no more dials, and closes with its last socket. */
  retire(tunnel: SshTunnel): void {
    this.dismiss([tunnel]);
    tunnel.retire();
  }

  /** These take no more dials, and their end is no loss. The caller closes them. */
  dismiss(tunnels: SshTunnel[]): void {
    for (const member of this.#members) if (tunnels.includes(member.tunnel)) this.#remove(member);
  }

  /** Calls back when the tunnel no longer takes dials. */
  onLeave(tunnel: SshTunnel, left: () => void): Cancel {
    const member = this.#members.find((each) => each.tunnel === tunnel);
    member?.onLeave.add(left);
    return () => member?.onLeave.delete(left);
  }

  #track(tunnel: SshTunnel): void {
    this.#unclosed.add(tunnel);
    void tunnel.closed.then(() => this.#unclosed.delete(tunnel));
  }

  #remove(member: Member): void {
    this.#members = this.#members.filter((each) => each !== member);
    for (const callback of member.onLeave) callback();
    this.#planIdleCheck();
  }

  #lose(member: Member, error: TunnelError): void {
    this.#remove(member);
    if (member.superseded && this.#members.length > 0) this.#events.changed();
    else this.#events.lost(member.tunnel, error, performance.now() - member.joinedAt);
  }

  #onChange(member: Member): void {
    const { tunnel, wasSilent } = member;
    member.wasSilent = tunnel.silent;
    if (member.wasPaused !== !!tunnel.paused && !tunnel.ended) {
      member.wasPaused = !member.wasPaused;
      this.#events.pauseChanged(tunnel);
    }
    // A tunnel that speaks again may make its replacement needless. One that falls silent casts doubt on the others.
    if (wasSilent && !tunnel.silent) this.#retireReplaced(member);
    if (!wasSilent && tunnel.silent && this.#members.includes(member)) this.#doubtOthers();
    this.#events.changed();
    // An overdue tunnel is given up once another answers: one of this host, or a witness.
    if (!tunnel.overdue) return;
    for (const other of this.members)
      if (other !== tunnel && !other.liveness.pingless) this.#loseIfOtherAnswers(tunnel, other);
    // Until its first answer, a host may only be slow to start a session. No other host can tell.
    if (tunnel.hasAnswered && !member.cancelInquiry) this.#askWitnesses(member, performance.now());
  }

  /** A witness is not found silent for missing this ping. Otherwise our own outage would make every idle host log in anew. */
  #askWitnesses(member: Member, since: number): void {
    member.cancelInquiry = undefined;
    if (!member.tunnel.overdue) return;
    const witness = this.#events.witness()?.liveness;
    if (witness && !witness.pingless) witness.ping(() => this.#onWitness(member, since));
    member.cancelInquiry = backgroundTimer(WITNESS_MS, () => this.#askWitnesses(member, since));
  }

  /**
   * If it took a while for a witness to answer, our own network may only just be back. So the tunnel has that long again
   * to answer, up to `replacedMs` and a round trip.
   */
  #onWitness(member: Member, since: number): void {
    const { tunnel } = member;
    if (!tunnel.overdue) return;
    const { replacedMs } = tunnel.settings.keepalive;
    const graceMs = Math.min(performance.now() - since, replacedMs + tunnel.liveness.baseRttMs);
    const decide = (): void => {
      member.cancelInquiry = undefined;
      loseIfOverdue(tunnel);
    };
    member.cancelInquiry?.();
    member.cancelInquiry = detached(() => afterRunTime(graceMs, decide));
  }

  /** Of a tunnel and its replacements, the first that answers stays. */
  #retireReplaced(winner: Member): void {
    if (!this.#members.includes(winner) || winner.tunnel.needsReplacement) return;
    const others = this.#members.filter((each) => each !== winner);
    // A winner that was itself superseded has recovered, so the replacements that have yet to answer go too.
    const surplus = others.filter(
      (each) => each.superseded || (winner.superseded && !each.tunnel.hasAnswered),
    );
    winner.superseded = false;
    for (const { tunnel } of surplus) this.retire(tunnel);
    if (surplus.length > 0) this.#events.changed();
  }

  #doubtOthers(): void {
    for (const member of this.#members) {
      if (member.doubted || member.tunnel.silent) continue;
      member.doubted = true;
      void member.tunnel.test().then(() => {
        member.doubted = false;
        this.#events.changed();
      });
    }
  }

  /** Only a prompt answer to a fresh ping counts. After a late one it asks again, since the whole link may have been down. */
  #loseIfOtherAnswers(overdue: SshTunnel, other: SshTunnel): void {
    const { replacedMs } = overdue.settings.keepalive;
    other.testPing((rttMs) => {
      if (rttMs <= Math.max(replacedMs, this.#settings.hedgeMs)) loseIfOverdue(overdue);
      else if (overdue.overdue) this.#loseIfOtherAnswers(overdue, other);
    });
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

  /** No tunnel that is in use now can be due sooner than `idleMs` from now. */
  #planIdleCheck(): void {
    const { min, idleMs } = this.#settings.tunnels;
    this.#cancelIdleCheck?.();
    if (this.#members.length <= min) return;
    const waitsMs = this.members.map((tunnel) => idleMs - tunnel.idleMs).filter((ms) => ms > 0);
    this.#cancelIdleCheck = backgroundTimer(Math.min(idleMs, ...waitsMs), () => this.#retireIdle());
  }

  /** One that would be opened again at once stays, such as the spare beside a download. */
  #retireIdle(): void {
    for (const tunnel of this.members.toReversed()) {
      if (tunnel.idleMs < this.#settings.tunnels.idleMs) continue;
      const rest = this.members.filter((other) => other !== tunnel);
      if (!needOf(rest, this.limits)) this.retire(tunnel);
    }
    this.#planIdleCheck();
    this.#events.changed();
  }
}

/** For when another tunnel has just answered. That shows that the network works, and this one is gone. */
function loseIfOverdue(tunnel: SshTunnel): void {
  if (!tunnel.overdue) return;
  tunnel.giveUp('it left a ping unanswered, while another tunnel works (keepalive.replacedMs)');
}
