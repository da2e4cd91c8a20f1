// The project's targets for speed. Each is judged within one run, and left out if the run lacks one of its sides.
import { figure } from '../report/statistics.js';
import type { Verdict } from '../report/tables.js';
import { CLIENTS, MEASURES, PEERS } from './measures.js';
import type { ClientName, MeasureName } from './measures.js';
import type { Line } from './results.js';

const EVEN_WITH_PEERS: MeasureName[] = ['serial', 'parallel', 'download', 'upload'];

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

function addedByResume(line: Line, limit?: number): Verdict[] {
  const added = (line.clients.resume?.median ?? NaN) - (line.clients.tunnelpool?.median ?? NaN);
  if (Number.isNaN(added)) return [];
  const verdict = { what: `${line.title}, resume`, measured: `${figure(added)} ${line.unit} more` };
  return [
    limit === undefined
      ? verdict
      : { ...verdict, target: `under ${limit} ${line.unit} more`, met: added < limit },
  ];
}

function under(line: Line, limit: number, client: ClientName = 'tunnelpool'): Verdict[] {
  const own = line.clients[client]?.median;
  if (own === undefined) return [];
  const [measured, target] = [`${figure(own)} ${line.unit}`, `under ${limit} ${line.unit}`];
  return [{ what: line.title, measured, target, met: own < limit }];
}

export function judge(lines: Line[]): Verdict[] {
  const rows = (...measures: MeasureName[]): Line[] =>
    lines.filter(
      ({ measure, figure }) => measures.includes(measure) && figure === MEASURES[measure].rows[0].figure,
    );
  const against = (measure: MeasureName, rivals: ClientName[], atLeast: number): Verdict[] =>
    rows(measure).flatMap((line) => beats(line, 'tunnelpool', rivals, atLeast));
  const resumed = (measure: MeasureName, atLeast: number): Verdict[] =>
    rows(measure).flatMap((line) => beats(line, 'resume', ['tunnelpool'], atLeast, ', resume'));

  const even = rows(...EVEN_WITH_PEERS);
  return [
    ...against('fetch-50', PEERS, 2.5),
    ...against('fetch-50-early', ['ssh'], 2.8),
    ...against('downloads-50', PEERS, 3),
    ...against('uploads-50', PEERS, 2.5),
    ...against('downloads-50-min8', ['direct'], 0.8),
    ...against('download-50', PEERS, 1.3),
    ...against('fetch-lossy', PEERS, 2.5),
    ...against('beside-download', ['ssh'], 3),
    ...against('beside-upload', ['ssh'], 2.5),
    ...against('callers-beside', ['ssh'], 3),
    ...against('upload-no-delay', ['ssh'], 1.8),
    ...against('requests-no-delay', ['ssh'], 1.7),
    ...EVEN_WITH_PEERS.flatMap((measure) => against(measure, PEERS, measure === 'upload' ? 0.9 : 1.1)),
    ...rows('idle-readers').flatMap((line) => under(line, 400)),
    ...rows('slow-uploads').flatMap((line) => under(line, 8)),
    ...against('eof', PEERS, 20),
    ...against('cold-50', ['ssh2'], 1.15),
    ...against('latency-100mbit', ['ssh'], 1),
    ...resumed('download-50', 0.9),
    ...resumed('upload-50', 0.9),
    ...resumed('upload-no-delay', 0.9),
    ...resumed('fetch-50', 0.75),
    ...resumed('download', 0.4),
    ...rows('requests-no-delay').flatMap((line) => addedByResume(line, 5)),
    ...rows('cold-50', 'cold').flatMap((line) => addedByResume(line)),
    ...rows('idle-keeper').flatMap((line) => under(line, 20, 'resume')),
    ...lines
      .filter(({ measure, figure }) => measure === 'idle-keeper' && figure === 'cpu')
      .flatMap((line) => under({ ...line, title: "an idle keeper's CPU" }, 0.5, 'resume')),
    ...even.flatMap((line) => beats(line, 'no-binding', ['tunnelpool'], 0.7, ', no binding')),
    ...even.flatMap((line) =>
      beats({ ...line, title: `the rig's headroom, ${line.title}` }, 'direct', ['tunnelpool', ...PEERS], 1.5),
    ),
  ];
}
