// The metrics of one registry, summed over its pools. No label holds a host or a target, so their number is fixed.
import { Counter, Gauge, Histogram, type Metric } from 'prom-client';
import { type HostState, KINDS, type Phase, TunnelError } from '../core/errors.js';
import { countersOf } from '../pool/counters.js';
import type { OnDemandPool, PoolEvents, TunnelPool } from '../pool/types.js';

const STATES: readonly HostState[] = ['connecting', 'ready', 'backoff', 'draining', 'closed'];
const ATTEMPT_PHASES: readonly Phase[] = ['resolve', 'connect', 'version', 'handshake', 'auth'];
const OUTCOMES = ['ok', 'aborted', ...Object.keys(KINDS)];

/** From a dial on a LAN to the default deadline of a dial. */
const BUCKETS_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30];

type AnyPool = TunnelPool | OnDemandPool;
type Totals = ReturnType<typeof countersOf>;

/** Only a signal's reason is ever another kind of error. */
function outcomeOf(error: Error | undefined): string {
  if (!error) return 'ok';
  return error instanceof TunnelError ? error.reason : 'aborted';
}

export class PoolMetrics {
  /** By name, because prom-client renames a counter when it writes OpenMetrics. */
  readonly all = new Map<string, Metric>();
  /** Each pool, with its totals as last counted. */
  readonly #pools = new Map<AnyPool, { counted: Totals; uses: number }>();

  readonly #hosts = this.#make(Gauge, 'hosts', 'Hosts, by state', {
    labelNames: ['state'],
    collect: () => this.#countHosts(),
  });
  readonly #sockets = this.#make(Gauge, 'open_sockets', 'Sockets that are open', {
    collect: () => this.#countHosts(),
  });
  readonly #attempts = this.#make(Counter, 'attempts_total', 'Attempts to open a tunnel, by outcome', {
    labelNames: ['outcome'],
  });
  readonly #dials = this.#make(Counter, 'dials_total', 'Dials, by outcome', { labelNames: ['outcome'] });
  readonly #races = this.#make(Counter, 'races_total', 'Dials that were raced on another tunnel', {
    collect: () => this.#countTotals(),
  });
  readonly #bytes = this.#make(Counter, 'bytes_total', 'Bytes that sockets carried, by direction', {
    labelNames: ['direction'],
    collect: () => this.#countTotals(),
  });
  readonly #phases = this.#make(Histogram, 'phase_duration_seconds', 'Time in each phase of an attempt', {
    labelNames: ['phase'],
    buckets: BUCKETS_SECONDS,
  });
  readonly #dialTimes = this.#make(Histogram, 'dial_duration_seconds', 'Time from a dial to its outcome', {
    buckets: BUCKETS_SECONDS,
  });

  constructor() {
    // A rate needs a series that exists before its first event.
    for (const outcome of OUTCOMES) {
      this.#attempts.inc({ outcome }, 0);
      this.#dials.inc({ outcome }, 0);
    }
    for (const phase of ATTEMPT_PHASES) this.#phases.zero({ phase });
  }

  get isUnused(): boolean {
    return this.#pools.size === 0;
  }

  /** A pool that is added twice counts once, until it has been removed twice. */
  add(pool: AnyPool): void {
    const entry = this.#pools.get(pool) ?? { counted: countersOf(pool), uses: 0 };
    this.#pools.set(pool, entry);
    if (entry.uses++ > 0) return;
    pool.on('attempt', this.#onAttempt);
    pool.on('dial', this.#onDial);
  }

  remove(pool: AnyPool): void {
    const entry = this.#pools.get(pool);
    if (!entry || --entry.uses > 0) return;
    this.#countTotals();
    pool.off('attempt', this.#onAttempt);
    pool.off('dial', this.#onDial);
    this.#pools.delete(pool);
  }

  #make<T extends Metric>(
    Kind: new (options: { name: string; help: string; registers: [] }) => T,
    shortName: string,
    help: string,
    options: { labelNames?: string[]; buckets?: number[]; collect?: () => void },
  ): T {
    const name = `tunnelpool_${shortName}`;
    const metric = new Kind({ name, help, registers: [], ...options });
    this.all.set(name, metric);
    return metric;
  }

  readonly #onAttempt = ({ phasesMs, error }: PoolEvents['attempt']): void => {
    this.#attempts.inc({ outcome: outcomeOf(error) });
    for (const [phase, ms] of Object.entries(phasesMs)) this.#phases.observe({ phase }, ms / 1000);
  };

  readonly #onDial = ({ ms, error }: PoolEvents['dial']): void => {
    this.#dials.inc({ outcome: outcomeOf(error) });
    this.#dialTimes.observe(ms / 1000);
  };

  #countHosts(): void {
    const hosts = [...this.#pools.keys()].flatMap((pool) => pool.status());
    for (const state of STATES)
      this.#hosts.set({ state }, hosts.filter((host) => host.state === state).length);
    this.#sockets.set(hosts.reduce((sum, host) => sum + host.sockets, 0));
  }

  /** Adds what is new, so that no counter falls when one of several pools is removed. */
  #countTotals(): void {
    for (const [pool, entry] of this.#pools) {
      const [before, now] = [entry.counted, countersOf(pool)];
      entry.counted = now;
      this.#races.inc(now.races - before.races);
      this.#bytes.inc({ direction: 'read' }, now.bytesRead - before.bytesRead);
      this.#bytes.inc({ direction: 'written' }, now.bytesWritten - before.bytesWritten);
    }
  }
}
