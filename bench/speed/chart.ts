import { figure } from '../report/statistics.js';
import { CLIENTS, MEASURES, PEERS } from './measures.js';
import type { ClientName } from './measures.js';
import type { Line } from './results.js';

const SHOWN: ClientName[] = ['tunnelpool', ...PEERS];
const [COLUMNS, PANEL_WIDTH, PANEL_HEIGHT, LABEL_WIDTH, BAR_WIDTH, MARGIN] = [2, 460, 152, 72, 300, 16];

const text = (x: number, y: number, content: string, attributes = ''): string =>
  `<text x="${x.toFixed(1)}" y="${y}"${attributes}>${content}</text>`;

function panel(line: Line, index: number): string {
  const bars = SHOWN.flatMap((client) => (line.clients[client] ? [{ client, ...line.clients[client] }] : []));
  const longest = Math.max(Number.MIN_VALUE, ...bars.map(({ most }) => most));
  const length = (value: number): number => (Math.max(0, value) * BAR_WIDTH) / longest;
  const limit = line.clients.direct ? `; no tunnel: ${figure(line.clients.direct.median)}` : '';
  const [left, top] = [(index % COLUMNS) * PANEL_WIDTH, Math.floor(index / COLUMNS) * PANEL_HEIGHT];
  return [
    `<g transform="translate(${left + MARGIN} ${top + MARGIN})">`,
    text(0, 12, line.title.replaceAll('`', ''), ' font-weight="600"'),
    text(0, 28, `${line.unit}, ${line.better} is better${limit}`, ' fill="#59636e"'),
    ...bars.flatMap(({ client, median, least, most }, at) => {
      const y = 38 + at * 19;
      const fill = client === 'tunnelpool' ? '#0969da' : '#afb8c1';
      const [from, to] = [LABEL_WIDTH + length(least), LABEL_WIDTH + length(most)];
      return [
        text(0, y + 11, CLIENTS[client]),
        `<rect x="${LABEL_WIDTH}" y="${y}" width="${length(median).toFixed(1)}" height="14" fill="${fill}"/>`,
        `<path d="M${from.toFixed(1)} ${y + 7}H${to.toFixed(1)}" stroke="#1f2328"/>`,
        text(to + 5, y + 11, figure(median)),
      ];
    }),
    '</g>',
  ].join('\n');
}

/** One panel for each line. A bar is the median, and its whisker runs from the least round to the most. */
export function chart(lines: Line[]): string {
  const shown = lines.filter(
    (line) =>
      line.figure === MEASURES[line.measure].rows[0].figure &&
      SHOWN.every((client) => client === 'tunnel-ssh' || line.clients[client]),
  );
  const width = COLUMNS * PANEL_WIDTH + MARGIN;
  const height = Math.ceil(shown.length / COLUMNS) * PANEL_HEIGHT + MARGIN;
  return [
    `<svg xmlns="http://www.w3.org/2000/svg" width="${width}" height="${height}" viewBox="0 0 ${width} ${height}"`,
    ' role="img" font-family="system-ui, sans-serif" font-size="12" fill="#1f2328">',
    '<title>tunnelpool beside ssh2, tunnel-ssh, ssh -L and Go</title>',
    `<rect width="${width}" height="${height}" fill="#fff"/>`,
    ...shown.map(panel),
    '</svg>\n',
  ].join('\n');
}
