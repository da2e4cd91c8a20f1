/** A Markdown table, padded so that it reads in a terminal too. */
export function table(header: string[], rows: string[][]): string {
  const widths = header.map((_, at) => Math.max(3, ...[header, ...rows].map((row) => row[at]?.length ?? 0)));
  const line = (cells: string[]): string =>
    `| ${widths.map((width, at) => (cells[at] ?? '').padEnd(width)).join(' | ')} |`;
  return [header, widths.map((width) => '-'.repeat(width)), ...rows].map(line).join('\n');
}

export interface Verdict {
  what: string;
  measured: string;
  /** Both are absent for a figure that has no target. */
  target?: string;
  met?: boolean;
}

export const resultOf = (met: boolean | undefined): string =>
  met === undefined ? '' : met ? 'met' : '**missed**';

export function measuredTable(verdicts: Verdict[]): string {
  return table(
    ['what', 'measured'],
    verdicts.map(({ what, measured }) => [what, measured]),
  );
}

export function verdictTable(verdicts: Verdict[]): string {
  return table(
    ['what', 'measured', 'target', 'result'],
    verdicts.map(({ what, measured, target, met }) => [what, measured, target ?? '', resultOf(met)]),
  );
}
