// The project's targets for speed. Each is judged within one run, and left out if the run lacks one of its sides.
import { figure } from '../report/statistics.js';
import type { Verdict } from '../report/tables.js';
import { CLIENTS, PEERS } from './measures.js';
import type { ClientName, MeasureName } from './measures.js';
import type { Line } from './results.js';

const EVEN_WITH_PEERS: MeasureName[] = ['serial', 'parallel', 'download', 'upload', 'upload-50'];

function best(line: Line, among: ClientName[]): { client: ClientName; value: number } | undefined {
  return among
    .flatMap((client) => (line.clients[client] ? [{ client, value: line.clients[client].median }] : []))
    .sort((a, b) => (line.better === 'higher' ? b.value - a.value : a.value - b.value))[0];
}

/** The ratio is above 1 when `client` does better. */
function beats(line: Line, client: ClientName, rivals: ClientName[], atLeast: number, note = ''): Verdict[] {
  const [own, rival] = [line.clients[client]?.median, best(line, rivals)];
  if (own === undefined || !rival) return [];
  const ratio = line.better === 'higher' ? own / rival.value : rival.value / own;
  const measured = `${figure(ratio)}x ${CLIENTS[rival.client]}`;
  return [{ what: line.title + note, measured, target: `at least ${atLeast}x`, met: ratio >= atLeast }];
}

function under(line: Line, limit: number): Verdict[] {
  const own = line.clients.tunnelpool?.median;
  if (own === undefined) return [];
  const [measured, target] = [`${figure(own)} ${line.unit}`, `under ${limit} ${line.unit}`];
  return [{ what: line.title, measured, target, met: own < limit }];
}

export function judge(lines: Line[]): Verdict[] {
  const rows = (measures: MeasureName[], ...figures: string[]): Line[] =>
    lines.filter((line) => measures.includes(line.measure) && figures.includes(line.figure));

  // The worst second of any round, against the peer's mean.
  function worstSecond(mean: Line): Verdict[] {
    const line = rows(['download-50'], 'worstSecond').find(({ server }) => server === mean.server);
    const least = line?.clients.tunnelpool?.least;
    if (!line || least === undefined) return [];
    const clients = { ...mean.clients, tunnelpool: { median: least, least, most: least } };
    return beats({ ...line, clients }, 'tunnelpool', PEERS, 1);
  }

  const even = rows(EVEN_WITH_PEERS, 'rate', 'speed');
  return [
    ...rows(['download-50'], 'speed').flatMap((line) => [
      ...beats(line, 'tunnelpool', PEERS, parseFloat(line.server) >= 10 ? 5 : 3),
      ...worstSecond(line),
    ]),
    ...rows(['eof'], 'rate').flatMap((line) => beats(line, 'tunnelpool', PEERS, 20)),
    ...even.flatMap((line) => beats(line, 'tunnelpool', PEERS, 0.9)),
    ...even.flatMap((line) => beats(line, 'no-binding', ['tunnelpool'], 0.7, ', no binding')),
    ...rows(['cold-50'], 'ms').flatMap((line) => beats(line, 'tunnelpool', ['ssh2'], 1.15)),
    ...rows(['latency-100mbit'], 'p99').flatMap((line) => beats(line, 'tunnelpool', ['ssh'], 1)),
    ...rows(['idle-readers'], 'mib').flatMap((line) => under(line, 50)),
    ...rows(['slow-uploads'], 'mib').flatMap((line) => under(line, 8)),
    ...rows([...EVEN_WITH_PEERS, 'download-50'], 'rate', 'speed').flatMap((line) =>
      beats({ ...line, title: `the rig's headroom: ${line.title}` }, 'direct', ['tunnelpool', ...PEERS], 1.5),
    ),
  ];
}
