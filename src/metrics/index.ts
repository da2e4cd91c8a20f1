import { register as defaultRegistry, type Registry } from 'prom-client';
import { checkObject, checkString, configError, optionError, wrongValue } from '../core/check.js';
import { clip } from '../core/text.js';
import { countersOf } from '../pool/counters.js';
import type { OnDemandPool, TunnelPool } from '../pool/types.js';
import { type Labels, OWN_LABELS, PoolMetrics } from './pool-metrics.js';

/** As much as both kinds of registry, Prometheus and OpenMetrics, have in common. */
export type AnyRegistry = Pick<Registry, 'registerMetric' | 'getSingleMetric' | 'removeSingleMetric'>;

const metricsByRegistry = new WeakMap<AnyRegistry, PoolMetrics>();

/** Its owner may have cleared the registry since we last saw it. */
function namesStillIn(registry: AnyRegistry, metrics: PoolMetrics): string[] {
  return [...metrics.all]
    .filter(([name, metric]) => registry.getSingleMetric(name) === metric)
    .map(([name]) => name);
}

function checkLabels(value: unknown = {}): Labels {
  const given = checkObject('labels', value, Object.keys(Object(value) as object));
  const entries = Object.keys(given)
    .sort()
    .map((name): [string, string] => {
      if (!/^(?!__)[a-z_]\w*$/i.test(name))
        throw optionError('labels', `has "${clip(name)}", which Prometheus does not take as a label's name`);
      if (OWN_LABELS.includes(name))
        throw optionError('labels', `has "${name}", which the metrics use already`);
      return [name, checkString(`labels.${name}`, given[name])];
    });
  return Object.fromEntries(entries);
}

function metricsIn(registry: AnyRegistry, labelNames: string[]): PoolMetrics {
  const known = metricsByRegistry.get(registry);
  if (known && namesStillIn(registry, known).length > 0) {
    if (known.labelNames.join() === labelNames.join()) return known;
    const names = known.labelNames.join(', ') || 'none';
    throw optionError('labels', `must have the same names as for the registry's other pools: ${names}`);
  }
  const metrics = new PoolMetrics(labelNames);
  const taken = [...metrics.all.keys()].find((name) => registry.getSingleMetric(name));
  if (taken)
    throw configError(`the registry already has a metric ${taken} from elsewhere. Use another registry`);
  for (const metric of metrics.all.values()) registry.registerMetric(metric);
  metricsByRegistry.set(registry, metrics);
  return metrics;
}

/**
 * Adds the `tunnelpool_*` metrics to a prom-client registry, and returns the undo. Pools that share a registry
 * are summed, unless the values of their `labels` differ.
 */
export function registerMetrics(
  pool: TunnelPool | OnDemandPool,
  registry: AnyRegistry = defaultRegistry,
  options?: { labels?: Record<string, string> },
): () => void {
  // This throws for what is no pool, before the registry is touched.
  countersOf(pool);
  if (!('registerMetric' in Object(registry)))
    throw wrongValue('registry', 'a prom-client Registry', registry);
  const labels = checkLabels(checkObject('the options of registerMetrics', options, ['labels']).labels);
  const metrics = metricsIn(registry, Object.keys(labels));
  const remove = metrics.add(pool, labels);

  let undone = false;
  return () => {
    if (undone) return;
    undone = true;
    remove();
    if (!metrics.isUnused) return;
    for (const name of namesStillIn(registry, metrics)) registry.removeSingleMetric(name);
  };
}
