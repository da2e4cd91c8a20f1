// The first part: one tunnel, one fault, and which client serves its caller best.
import { startRelay } from '../../test/fixtures/relay.js';
import { duration } from '../report/statistics.js';
import { merged, outline } from '../report/tables.js';
import type { Verdict } from '../report/tables.js';
import { startChild } from '../rig/child.js';
import { startServer } from '../rig/server.js';
import { within } from '../rig/time.js';
import { FAULTS } from './faults.js';
import type { FaultName } from './faults.js';
import { describe, isBetter, isOurs, observe, titleOf } from './outcome.js';
import type { ClientName, Outcome, Seen } from './outcome.js';
import type { Setting } from './setting.js';
import type { Worker } from './worker.js';

/** A cell has the machine to itself until its outcome, or for this long after its fault. Later it only waits. */
const TURN_MS = 1000;

export interface Cell extends Outcome {
  fault: FaultName;
  client: ClientName;
}

export async function runFault(
  setting: Setting,
  fault: FaultName,
  client: ClientName,
  endTurn: () => void,
): Promise<Cell> {
  const { server, autossh, targetPort, deafPort, cutoffMs, quick } = setting;
  const { sshd, login, ssh } = FAULTS[fault].needsOwnSshd ? await startServer() : server;
  const relay = await startRelay(sshd);
  const worker = startChild<Worker>('faults/worker.ts');
  const route = { ...login, port: relay.port, targetPort, ssh: { program: ssh, autossh } };
  const watch = (seen: Promise<Seen>, withoutAnswer?: string): Promise<Outcome> => {
    setTimeout(endTurn, Math.min(TURN_MS, cutoffMs / 10));
    return observe(seen, cutoffMs, withoutAnswer);
  };
  try {
    await worker.call('ready');
    const running = FAULTS[fault].run({ client, route, relay, sshd, deafPort, quick, worker, watch });
    const outcome = await within(cutoffMs + 60_000, 'setting the scene', running);
    console.error(`${fault.padEnd(16)}${client.padEnd(12)}${describe(outcome)}`);
    return { fault, client, ...outcome };
  } catch (cause) {
    throw new Error(`could not run ${fault} with ${client}`, { cause });
  } finally {
    await worker.stop();
    await relay.close();
  }
}

/** Whether a socket with `resume` ended in a fault that it must outlive. */
export const wasCut = ({ client, fault, kind }: Cell): boolean =>
  client === 'resume' && FAULTS[fault].resumesWithinMs !== undefined && kind === 'error';

export function judgeResume(cells: Cell[]): Verdict[] {
  return cells.flatMap((cell) => {
    const { title, resumesWithinMs: limitMs } = FAULTS[cell.fault];
    if (cell.client !== 'resume' || limitMs === undefined) return [];
    const met = cell.kind === 'ok' && cell.ms < limitMs;
    return [
      {
        what: `resume: ${title}`,
        measured: describe(cell),
        target: `goes on within ${duration(limitMs)}`,
        met,
      },
    ];
  });
}

export function matrix(cells: Cell[], faults: FaultName[], clients: ClientName[]): string {
  return outline(
    faults.map((fault) => {
      const row = clients.flatMap((client) =>
        cells.filter((cell) => cell.fault === fault && cell.client === client),
      );
      const ours = row.find(({ client }) => client === 'tunnelpool');
      const mark = (cell: Cell): string =>
        ours && !isOurs(cell.client) && isBetter(cell, ours) ? ' (wins)' : '';
      return [
        FAULTS[fault].title,
        merged(row.map((cell) => [titleOf(cell.client), describe(cell) + mark(cell)])),
      ];
    }),
  );
}
