// npm run bench:faults
import { spawnSync } from 'node:child_process';
import { debian } from '../../test/fixtures/programs.js';
import { startRelay } from '../../test/fixtures/relay.js';
import { startSynDropper } from '../../test/fixtures/stalls.js';
import { publish, versionOf } from '../report/publish.js';
import { table } from '../report/tables.js';
import { Crash, startChild } from '../rig/child.js';
import { command } from '../rig/command.js';
import { startServer } from '../rig/server.js';
import type { Target } from '../rig/target.js';
import { now, Overdue, within } from '../rig/time.js';
import { FAULT_NAMES, FAULTS } from './faults.js';
import type { FaultName } from './faults.js';
import { CLIENTS, describe, isBetter } from './outcome.js';
import type { ClientName, Outcome, Seen } from './outcome.js';
import type { Worker } from './worker.js';

const USAGE = {
  'faults LIST': FAULT_NAMES.join(','),
  'clients LIST': CLIENTS.join(','),
  'cutoff SECONDS': 'a caller that waits this long has hung (60)',
  save: 'put the matrix in docs/faults.md',
};

/** A cell has the machine to itself until its outcome, or for this long after its fault. Later it only waits. */
const TURN_MS = 1000;

interface Cell extends Outcome {
  fault: FaultName;
  client: ClientName;
}

async function observe(seen: Promise<Seen>, cutoffMs: number, withoutAnswer = 'hung'): Promise<Outcome> {
  const startedAt = now();
  const outcome = await within(cutoffMs, 'the caller', seen).catch((error: unknown): Seen => {
    if (error instanceof Overdue) return { kind: 'hung', text: withoutAnswer };
    if (error instanceof Crash) return { kind: 'crashed', text: 'process crashed', detail: error.message };
    throw error;
  });
  return { ...outcome, ms: now() - startedAt };
}

function matrix(cells: Cell[], faults: FaultName[], clients: ClientName[]): string {
  const rows = faults.map((fault) => {
    const row = clients.flatMap((client) =>
      cells.filter((cell) => cell.fault === fault && cell.client === client),
    );
    const ours = row.find(({ client }) => client === 'tunnelpool');
    const winners = row.filter((cell) => ours && isBetter(cell, ours)).map(({ client }) => client);
    return [FAULTS[fault].title, ...row.map(describe), winners.join(', ')];
  });
  return table(['fault', ...clients, 'tunnelpool loses to'], rows);
}

await command(USAGE, async (flags) => {
  const faults = flags.list('faults', FAULT_NAMES);
  const clients = flags.list('clients', CLIENTS);
  const cutoffMs = flags.number('cutoff', 60) * 1000;
  const shared = await startServer();
  // Debian's bin/autossh is a wrapper that names the installed path of this program.
  const autossh = (await debian('autossh')).lib('autossh/autossh');
  const targetPort = await startChild<Target>('rig/target.ts').call('listen');
  const { port: deafPort } = await startSynDropper();

  async function runCell(fault: FaultName, client: ClientName, endTurn: () => void): Promise<Cell> {
    const { sshd, login, ssh } = FAULTS[fault].needsOwnSshd ? await startServer() : shared;
    const relay = await startRelay(sshd);
    const worker = startChild<Worker>('faults/worker.ts');
    const route = { ...login, port: relay.port, targetPort, ssh: { program: ssh, autossh } };
    const watch = (seen: Promise<Seen>, withoutAnswer?: string): Promise<Outcome> => {
      setTimeout(endTurn, Math.min(TURN_MS, cutoffMs / 10));
      return observe(seen, cutoffMs, withoutAnswer);
    };
    try {
      await worker.call('ready');
      const running = FAULTS[fault].run({ client, route, relay, sshd, deafPort, worker, watch });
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

  const running: Promise<Cell>[] = [];
  for (const fault of faults)
    for (const client of clients)
      await new Promise<void>((endTurn, reject) => {
        const cell = runCell(fault, client, endTurn);
        running.push(cell);
        cell.then(() => endTurn(), reject);
      });
  const cells = await Promise.all(running);

  await publish({
    script: 'bench:faults',
    programs: [versionOf('tunnel-ssh'), spawnSync(autossh, ['-V']).stdout.toString().trim(), shared.version],
    markdown:
      `${matrix(cells, faults, clients)}\n\n` +
      `"Hung" and "never served" mean that the caller still waited ${cutoffMs / 1000} s after the fault.`,
    data: cells,
    saveTo: flags.has('save') ? 'docs/faults.md' : undefined,
  });
  const broken = cells.filter(
    ({ client, kind }) => client === 'tunnelpool' && ['wrong', 'crashed'].includes(kind),
  );
  for (const { fault, text, detail = '' } of broken)
    console.error(`tunnelpool, ${fault}: ${text}\n${detail}`);
  return broken.length === 0;
});
