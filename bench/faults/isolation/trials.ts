// The second part: what one sick tunnel, host or key costs the rest, against tunnelpool's targets.
import { merged, outline, resultOf } from '../../report/tables.js';
import { Crash } from '../../rig/child.js';
import { within } from '../../rig/time.js';
import type { ClientName } from '../outcome.js';
import type { Setting } from '../setting.js';
import { deadBastion, removedBastion, resetBastion, rotatedBastion } from './bastions.js';
import { costlyOpenssh, costlyPkcs8, crowd, groupExchange } from './event-loop.js';
import { busyAgent, impatientQuery, query, quietAgent } from './kept-sockets.js';
import { longOutage } from './outage.js';
import { fullHost, muteHost, refusingHost } from './sick-hosts.js';
import { Stage } from './stage.js';
import type { Result, Trial } from './trial.js';

// The rows that wait come first.
const TRIALS = {
  outage: longOutage,
  'agent-quiet': quietAgent,
  'agent-busy': busyAgent,
  query,
  'query-replaced': impatientQuery,
  'bastion-dead': deadBastion,
  'bastion-reset': resetBastion,
  'bastion-removed': removedBastion,
  'bastion-rotated': rotatedBastion,
  'host-refuses': refusingHost,
  'host-full': fullHost,
  'host-mute': muteHost,
  'group-exchange': groupExchange,
  'pkcs8-key': costlyPkcs8,
  'openssh-key': costlyOpenssh,
  route: crowd,
} satisfies Record<string, Trial>;

export type TrialName = keyof typeof TRIALS;
export const TRIAL_NAMES = Object.keys(TRIALS) as TrialName[];

export interface TrialCell extends Partial<Result> {
  fault: TrialName;
  client: ClientName;
  text: string;
}

export async function runTrial(
  setting: Setting,
  fault: TrialName,
  client: ClientName,
  endTurn: () => void,
): Promise<TrialCell> {
  const reason = TRIALS[fault].notFor?.[client];
  if (reason) return { fault, client, text: `n/a: ${reason}` };
  const stage = new Stage(setting, client, endTurn);
  try {
    await stage.worker.call('ready');
    const result = await within(setting.cutoffMs + 150_000, 'the trial', TRIALS[fault].run(stage)).catch(
      (error: unknown): Result => {
        if (!(error instanceof Crash)) throw error;
        return { kind: 'crashed', text: '**process crashed**', detail: error.message, met: false };
      },
    );
    console.error(`${fault.padEnd(16)}${client.padEnd(12)}${result.text}`);
    return { fault, client, ...result };
  } catch (cause) {
    throw new Error(`could not run ${fault} with ${client}`, { cause });
  } finally {
    await stage.close();
  }
}

function rowOf(cells: TrialCell[], trial: TrialName, clients: ClientName[]): TrialCell[] {
  return clients.flatMap((client) => cells.filter((cell) => cell.fault === trial && cell.client === client));
}

/** With `judged`, tunnelpool's line also has its target, and whether it met it. */
export function trialResults(
  cells: TrialCell[],
  trials: TrialName[],
  clients: ClientName[],
  judged: boolean,
): string {
  const lineOf = ({ fault, client, text, met }: TrialCell): [string, string] => [
    client,
    judged && client === 'tunnelpool' ? `${text} (target: ${TRIALS[fault].target}) ${resultOf(met)}` : text,
  ];
  return outline(
    trials.map((trial) => [TRIALS[trial].title, merged(rowOf(cells, trial, clients).map(lineOf))]),
  );
}
