import { register as defaultRegistry, type Registry } from 'prom-client';
import { configError, wrongValue } from '../core/check.js';
import type { OnDemandPool, TunnelPool } from '../pool/types.js';
import { PoolMetrics } from './pool-metrics.js';

/** As much as both kinds of registry, Prometheus and OpenMetrics, have in common. */
export type AnyRegistry = Pick<Registry, 'registerMetric' | 'getSingleMetric' | 'removeSingleMetric'>;

const metricsByRegistry = new WeakMap<AnyRegistry, PoolMetrics>();

/** Its owner may have cleared the registry since we last saw it. */
function namesStillIn(registry: AnyRegistry, metrics: PoolMetrics): string[] {
  return [...metrics.all]
    .filter(([name, metric]) => registry.getSingleMetric(name) === metric)
    .map(([name]) => name);
}

function metricsIn(registry: AnyRegistry): PoolMetrics {
  const known = metricsByRegistry.get(registry);
  if (known && namesStillIn(registry, known).length > 0) return known;
  const metrics = new PoolMetrics();
  const taken = [...metrics.all.keys()].find((name) => registry.getSingleMetric(name));
  if (taken)
    throw configError(`the registry already has a metric ${taken} from elsewhere. Use another registry`);
  for (const metric of metrics.all.values()) registry.registerMetric(metric);
  metricsByRegistry.set(registry, metrics);
  return metrics;
}

/**
 * Adds the `tunnelpool_*` metrics to a prom-client registry, and returns the undo. Pools that share a registry
 * are summed.
 */
export function registerMetrics(
  pool: TunnelPool | OnDemandPool,
  registry: AnyRegistry = defaultRegistry,
): () => void {
  const has = (value: unknown, method: string): boolean => method in Object(value);
  if (!has(pool, 'on')) throw wrongValue('pool', 'what createPool or createOnDemandPool returns', pool);
  if (!has(registry, 'registerMetric')) throw wrongValue('registry', 'a prom-client Registry', registry);
  const metrics = metricsIn(registry);
  metrics.add(pool);

  let undone = false;
  return () => {
    if (undone) return;
    undone = true;
    metrics.remove(pool);
    if (!metrics.isUnused) return;
    for (const name of namesStillIn(registry, metrics)) registry.removeSingleMetric(name);
  };
}
