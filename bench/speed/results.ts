import { figure, median } from '../report/statistics.js';
import { table } from '../report/tables.js';
import { CLIENT_NAMES, CLIENTS, MEASURE_NAMES, MEASURES } from './measures.js';
import type { ClientName, MeasureName, Row } from './measures.js';
import type { Figures } from './workloads/index.js';

export interface Result {
  measure: MeasureName;
  server: string;
  client: ClientName;
  figures: Figures;
}

export interface Spread {
  median: number;
  least: number;
  most: number;
}

export interface Line extends Row {
  measure: MeasureName;
  server: string;
  clients: Partial<Record<ClientName, Spread>>;
}

/** Folds the rounds into one line for each row of each measure on each server. */
export function summarize(results: Result[]): Line[] {
  return MEASURE_NAMES.flatMap((measure) => {
    const own = results.filter((result) => result.measure === measure);
    return [...new Set(own.map(({ server }) => server))].flatMap((server) =>
      MEASURES[measure].rows.map((row) => {
        const clients: Line['clients'] = {};
        for (const client of CLIENT_NAMES) {
          const values = own
            .filter((result) => result.server === server && result.client === client)
            .map(({ figures }) => figures[row.figure] ?? NaN);
          if (values.length)
            clients[client] = {
              median: median(values),
              least: Math.min(...values),
              most: Math.max(...values),
            };
        }
        const title = MEASURES[measure].onEveryServer ? `${row.title}, OpenSSH ${server}` : row.title;
        return { ...row, title, measure, server, clients };
      }),
    );
  });
}

export function resultTable(lines: Line[]): string {
  const clients = CLIENT_NAMES.filter((client) => lines.some((line) => line.clients[client]));
  const cell = (spread?: Spread): string => {
    if (!spread) return '';
    const { median: middle, least, most } = spread;
    return figure(middle) + (most > least ? ` ±${Math.round(((most - least) * 50) / middle)}%` : '');
  };
  return table(
    ['measure', 'unit', ...clients.map((client) => CLIENTS[client])],
    lines.map((line) => [line.title, line.unit, ...clients.map((client) => cell(line.clients[client]))]),
  );
}
