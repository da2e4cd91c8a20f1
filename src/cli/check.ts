import type { Endpoint } from '../core/address.js';
import { LOGIN_PHASES as PHASES } from '../core/errors.js';
import { formatMs, printable } from '../core/text.js';
import type { CheckResult } from '../index.js';
import { checkOwnHost } from '../pool/check.js';
import type { Arguments } from './args/arguments.js';
import { resolveDestinations, type Destination } from './destinations.js';
import { terminal } from './output/terminal.js';
import { promptsByReading } from './prompts.js';

interface Result extends CheckResult {
  /** The failure as a line that names the destination. Only the table shows it. */
  cause?: string;
}

async function tryOnce({ name, host }: Destination, target: Endpoint | undefined): Promise<Result> {
  const { result, error } = await checkOwnHost(name, host, target);
  return {
    ...result,
    cause: error && (error.host === undefined ? `${name}: ${error.message}` : error.message),
  };
}

function tableOf(results: Result[], hasTarget: boolean): string[] {
  const time = (ms: number | undefined): string => (ms === undefined ? '-' : formatMs(ms));
  const rows = [
    ['destination', 'result', ...PHASES, ...(hasTarget ? ['target'] : []), 'server', 'host key'].map(
      (title) => title.toUpperCase(),
    ),
    ...results.map(({ destination, error, phasesMs, target, serverVersion, fingerprint }) => [
      destination,
      error ? `failed: ${error.phase ?? error.reason}` : 'ok',
      ...PHASES.map((phase) => time(phasesMs[phase])),
      ...(hasTarget ? [time(target?.ms)] : []),
      serverVersion ?? '-',
      fingerprint ?? '-',
    ]),
  ].map((row) => row.map(printable));
  const widthOf = (column: number): number => Math.max(...rows.map((row) => row[column]?.length ?? 0));
  const lines = rows.map((row) => row.map((cell, column) => cell.padEnd(widthOf(column))).join('  '));
  const causes = results.flatMap(({ cause }) => cause ?? []);
  return [...lines.map((line) => line.trimEnd()), ...(causes.length > 0 ? ['', ...causes] : [])];
}

/** In ASCII, since a host chooses some of its text. */
function jsonOf(results: Result[]): string {
  const shown = (key: string, value: unknown): unknown =>
    typeof value === 'number'
      ? Math.round(value * 10) / 10
      : ['cause', 'blob'].includes(key)
        ? undefined
        : value;
  const escaped = (unit: string): string => `\\u${unit.charCodeAt(0).toString(16).padStart(4, '0')}`;
  return JSON.stringify(results, shown, 2).replace(/[^\n -~]/g, escaped);
}

export async function check(args: Arguments): Promise<number> {
  // Exiting, unlike dying of the signal, takes the proxy commands along.
  process.once('SIGINT', () => process.exit(130)).once('SIGTERM', () => process.exit(143));
  const failed = new AbortController();
  const prompts = promptsByReading(terminal(), failed.signal, args.background);
  const destinations = await resolveDestinations(args, prompts(), failed.signal).catch((error: unknown) => {
    // Takes down a prompt that another destination has put up.
    failed.abort(error);
    throw error;
  });
  const results = await Promise.all(destinations.map((destination) => tryOnce(destination, args.target)));
  const lines = args.json ? [jsonOf(results)] : tableOf(results, args.target !== undefined).map(printable);
  process.stdout.write(`${lines.join('\n')}\n`);
  return results.every(({ ok }) => ok) ? 0 : 1;
}
