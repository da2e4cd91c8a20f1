// The metrics of one registry. No label of ours holds a host or a target, so the number of series is fixed.
import { Counter, Gauge, Histogram, type Metric } from 'prom-client';
import { type HostState, KINDS, LOGIN_PHASES, type Reason, TunnelError } from '../core/errors.js';
import { type Counters, countersOf } from '../pool/counters.js';
import type { OnDemandPool, PoolEvents, TunnelPool } from '../pool/types.js';

const STATES: readonly HostState[] = ['connecting', 'ready', 'backoff', 'draining', 'closed'];
const OUTCOMES = ['ok', 'aborted', ...Object.keys(KINDS)];
/** The common ones. A tunnel also ends when a new policy refuses its host's key. */
const LOSSES: readonly Reason[] = ['lost', 'protocol', 'unhealthy'];

/** Each label of ours, and the values that start at zero: a rate needs a series that exists before its first event. */
const VALUES = {
  state: STATES,
  phase: LOGIN_PHASES,
  outcome: OUTCOMES,
  reason: LOSSES,
  direction: ['read', 'written'],
};
export const OWN_LABELS = [...Object.keys(VALUES), 'le'];

/** From a dial on a LAN to the default deadline of a dial. */
const BUCKETS_SECONDS = [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30];

type AnyPool = TunnelPool | OnDemandPool;
export type Labels = Record<string, string>;

/** A pool under one set of labels. */
interface Source {
  pool: AnyPool;
  labels: Labels;
  /** Equal for equal labels. */
  key: string;
  /** Its totals as last counted. */
  counted: Counters;
  uses: number;
  unlisten(): void;
}

/** Only a signal's reason is ever another kind of error. */
function outcomeOf(error: Error | undefined): string {
  if (!error) return 'ok';
  return error instanceof TunnelError ? error.reason : 'aborted';
}

export class PoolMetrics {
  /** By name, because prom-client renames a counter when it writes OpenMetrics. */
  readonly all = new Map<string, Metric>();
  /** Of the caller's labels, sorted. */
  readonly labelNames: string[];
  readonly #ownLabelOf = new Map<Counter | Gauge | Histogram, keyof typeof VALUES | undefined>();
  readonly #sources = new Set<Source>();
  readonly #metrics;

  constructor(labelNames: string[]) {
    this.labelNames = labelNames;
    const make = this.#make.bind(this);
    const gauge = { collect: () => this.#readGauges() };
    const total = { collect: () => this.#readTotals() };
    const seconds = { buckets: BUCKETS_SECONDS };
    this.#metrics = {
      hosts: make(Gauge, 'hosts', 'Hosts, by state', 'state', gauge),
      sockets: make(Gauge, 'open_sockets', 'Sockets that are open', undefined, gauge),
      waiting: make(Gauge, 'waiting_dials', 'Dials and commands that wait for a host', undefined, gauge),
      attempts: make(Counter, 'attempts_total', 'Attempts to open a tunnel, by outcome', 'outcome'),
      dials: make(Counter, 'dials_total', 'Dials, by outcome', 'outcome'),
      lost: make(Counter, 'tunnels_lost_total', 'Tunnels that were lost, by reason', 'reason'),
      cut: make(Counter, 'sockets_cut_total', 'Sockets and commands that a lost or drained tunnel cut'),
      resumes: make(Counter, 'resumes_total', 'Tunnels that went on after a pause'),
      races: make(Counter, 'races_total', 'Dials that were raced on another tunnel', undefined, total),
      bytes: make(Counter, 'bytes_total', 'Bytes that sockets carried, by direction', 'direction', total),
      phases: make(Histogram, 'phase_duration_seconds', 'Time in each phase of an attempt', 'phase', seconds),
      dialTimes: make(
        Histogram,
        'dial_duration_seconds',
        'Time from a dial to its outcome',
        undefined,
        seconds,
      ),
    };
  }

  get isUnused(): boolean {
    return this.#sources.size === 0;
  }

  /** Returns what removes it. A pool that is added twice with the same labels counts once, until both are removed. */
  add(pool: AnyPool, labels: Labels): () => void {
    const key = JSON.stringify(labels);
    const alike = this.#sourcesOf(key);
    const source = alike.find((each) => each.pool === pool) ?? {
      pool,
      labels,
      key,
      counted: countersOf(pool),
      uses: 0,
      unlisten: this.#listen(pool, labels),
    };
    source.uses++;
    this.#sources.add(source);
    if (alike.length === 0) {
      for (const [metric, series] of this.#seriesOf(labels, VALUES)) {
        if (metric instanceof Histogram) metric.zero(series);
        else metric.inc(series, 0);
      }
    }
    return () => this.#remove(source);
  }

  #remove(source: Source): void {
    if (--source.uses > 0) return;
    this.#readTotals();
    source.unlisten();
    this.#sources.delete(source);
    if (this.#sourcesOf(source.key).length > 0) return;
    for (const [metric, series] of this.#seriesOf(source.labels, { ...VALUES, reason: OUTCOMES }))
      metric.remove(series);
  }

  #sourcesOf(key: string): Source[] {
    return [...this.#sources].filter((source) => source.key === key);
  }

  *#seriesOf(
    labels: Labels,
    values: Record<keyof typeof VALUES, readonly string[]>,
  ): Generator<[Counter | Gauge | Histogram, Labels]> {
    for (const [metric, own] of this.#ownLabelOf) {
      if (own) for (const value of values[own]) yield [metric, { ...labels, [own]: value }];
      else yield [metric, labels];
    }
  }

  #make<T extends Counter | Gauge | Histogram>(
    Kind: new (options: { name: string; help: string; registers: []; labelNames: string[] }) => T,
    shortName: string,
    help: string,
    ownLabel?: keyof typeof VALUES,
    options?: { buckets?: number[]; collect?: () => void },
  ): T {
    const name = `tunnelpool_${shortName}`;
    const labelNames = [...this.labelNames, ...(ownLabel ? [ownLabel] : [])];
    const metric = new Kind({ name, help, registers: [], labelNames, ...options });
    this.all.set(name, metric);
    this.#ownLabelOf.set(metric, ownLabel);
    return metric;
  }

  #listen(pool: AnyPool, labels: Labels): () => void {
    const { attempts, phases, dials, dialTimes, lost, cut, resumes } = this.#metrics;
    const on = <Name extends keyof PoolEvents>(name: Name, listener: (event: PoolEvents[Name]) => void) => {
      pool.on(name, listener);
      return () => pool.off(name, listener);
    };
    const undos = [
      on('attempt', ({ phasesMs, error }) => {
        attempts.inc({ ...labels, outcome: outcomeOf(error) });
        for (const [phase, ms] of Object.entries(phasesMs)) phases.observe({ ...labels, phase }, ms / 1000);
      }),
      on('dial', ({ ms, error }) => {
        dials.inc({ ...labels, outcome: outcomeOf(error) });
        dialTimes.observe(labels, ms / 1000);
      }),
      on('tunnel', ({ error, sockets }) => {
        if (error && error.reason !== 'closed') lost.inc({ ...labels, reason: error.reason });
        cut.inc(labels, sockets);
      }),
      on('pause', ({ paused }) => resumes.inc(labels, paused ? 0 : 1)),
    ];
    return () => undos.forEach((undo) => undo());
  }

  #readGauges(): void {
    const { hosts, sockets, waiting } = this.#metrics;
    for (const gauge of [hosts, sockets, waiting]) gauge.reset();
    for (const { pool, labels } of this.#sources) {
      const all = pool.status();
      for (const state of STATES)
        hosts.inc({ ...labels, state }, all.filter((host) => host.state === state).length);
      sockets.inc(
        labels,
        all.reduce((sum, host) => sum + host.sockets, 0),
      );
      waiting.inc(labels, countersOf(pool).waitingDials);
    }
  }

  /** Adds what is new, so that no counter falls when one of several pools is removed. */
  #readTotals(): void {
    const { races, bytes } = this.#metrics;
    for (const source of this.#sources) {
      const { labels, counted: before } = source;
      const now = (source.counted = countersOf(source.pool));
      races.inc(labels, now.races - before.races);
      bytes.inc({ ...labels, direction: 'read' }, now.bytesRead - before.bytesRead);
      bytes.inc({ ...labels, direction: 'written' }, now.bytesWritten - before.bytesWritten);
    }
  }
}
