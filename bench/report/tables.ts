/** A Markdown table, padded so that it reads in a terminal too. */
export function table(header: string[], rows: string[][]): string {
  const widths = header.map((_, at) => Math.max(3, ...[header, ...rows].map((row) => row[at]?.length ?? 0)));
  const line = (cells: string[]): string =>
    `| ${widths.map((width, at) => (cells[at] ?? '').padEnd(width)).join(' | ')} |`;
  return [header, widths.map((width) => '-'.repeat(width)), ...rows].map(line).join('\n');
}

type Line = [label: string, value: string];

/** A nested list, for results whose table would be too wide to read as text. */
export function outline(groups: [title: string, lines: Line[]][]): string {
  return groups
    .flatMap(([title, lines]) => [
      `- **${title}**`,
      ...lines.map(([label, value]) => `  - ${label}: ${value}`),
    ])
    .join('\n');
}

/** Gives each key once, in the order in which it first comes, with its values. */
function grouped<Value>(pairs: [key: string, value: Value][]): [string, Value[]][] {
  const groups = new Map<string, Value[]>();
  for (const [key, value] of pairs) groups.set(key, [...(groups.get(key) ?? []), value]);
  return [...groups];
}

/** Makes one line of those that have the same value. */
export function merged(lines: Line[]): Line[] {
  return grouped(lines.map(([label, value]) => [value, label])).map(([value, labels]) => [
    labels.join(', '),
    value,
  ]);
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

/** Groups verdicts by what comes before the first colon of their `what`. */
export function measuredOutline(verdicts: Verdict[]): string {
  const lines = verdicts.map(({ what, measured }): [string, Line] => {
    const [title = '', ...label] = what.split(': ');
    return [title, [label.join(', '), measured]];
  });
  return outline(grouped(lines));
}

export function verdictTable(verdicts: Verdict[]): string {
  return table(
    ['what', 'measured', 'target', 'result'],
    verdicts.map(({ what, measured, target, met }) => [what, measured, target ?? '', resultOf(met)]),
  );
}
