/** The value that a share of the others do not exceed, between two neighbours where need be. */
export function quantile(values: readonly number[], share: number): number {
  const sorted = values.toSorted((a, b) => a - b);
  const rank = (sorted.length - 1) * share;
  const [below = NaN, above = NaN] = [sorted[Math.floor(rank)], sorted[Math.ceil(rank)]];
  return below + (above - below) * (rank % 1);
}

export const median = (values: readonly number[]): number => quantile(values, 0.5);

export const whole = (count: number): string => count.toLocaleString('en-US');

/** Three significant digits, or the whole number if that has more. */
export function figure(value: number): string {
  const digits = Math.abs(value) >= 100 ? 0 : Math.abs(value) >= 10 ? 1 : 2;
  return value.toLocaleString('en-US', { minimumFractionDigits: digits, maximumFractionDigits: digits });
}

export function duration(ms: number): string {
  return ms >= 1000 ? `${figure(ms / 1000)} s` : `${ms.toFixed(ms < 10 ? 1 : 0)} ms`;
}
