// npm run bench:faults, which takes about 7 minutes.
import { spawnSync } from 'node:child_process';
import { publish, versionOf } from '../report/publish.js';
import { verdictTable } from '../report/tables.js';
import { command } from '../rig/command.js';
import { FAULT_NAMES } from './faults.js';
import { runTrial, TRIAL_NAMES, trialResults } from './isolation/trials.js';
import { judgeResume, matrix, runFault, wasCut } from './matrix.js';
import { CLIENTS, isOurs } from './outcome.js';
import type { ClientName } from './outcome.js';
import { startSetting } from './setting.js';

const NAMES = [...FAULT_NAMES, ...TRIAL_NAMES];

const USAGE = {
  'faults LIST': NAMES.join(','),
  'clients LIST': CLIENTS.join(','),
  'cutoff SECONDS': 'a caller that waits this long has hung (60)',
  quick: 'a cutoff of 1 s, short waits, and no peers in the rows with a target; only shows that the rows run',
  save: 'put the results in docs/faults.md',
};

/** Starts each cell when the one before has ended or given up its turn. Gives the cells, which may still be running. */
async function inTurns<Row, Cell>(
  rows: Row[],
  clients: ClientName[],
  run: (row: Row, client: ClientName, endTurn: () => void) => Promise<Cell>,
): Promise<Promise<Cell>[]> {
  const running: Promise<Cell>[] = [];
  for (const row of rows)
    for (const client of clients)
      await new Promise<void>((endTurn, reject) => {
        const cell = run(row, client, endTurn);
        running.push(cell);
        cell.then(() => endTurn(), reject);
      });
  return running;
}

await command(USAGE, async (flags) => {
  const names = flags.list('faults', NAMES);
  const faults = FAULT_NAMES.filter((name) => names.includes(name));
  const trials = TRIAL_NAMES.filter((name) => names.includes(name));
  const quick = flags.has('quick');
  const clients = flags.list('clients', CLIENTS);
  const trialClients = clients.filter((client) => (quick ? client === 'tunnelpool' : client !== 'resume'));
  const cutoffMs = flags.number('cutoff', quick ? 1 : 60) * 1000;
  const setting = await startSetting({ cutoffMs, quick });

  // A peer that waits is not always quiet: once its keepalive gives up, tunnel-ssh reconnects in a storm that fills
  // both cores. So whatever is timed in milliseconds comes before the first long wait of a peer.
  const run = runTrial.bind(undefined, setting);
  const runningTrials = [
    ...(await inTurns(trials, trialClients.filter(isOurs), run)),
    ...(await inTurns(
      trials.toReversed(),
      trialClients.filter((client) => !isOurs(client)),
      run,
    )),
  ];
  const runningFaults = await inTurns(faults, clients, runFault.bind(undefined, setting));
  const [cells, results] = await Promise.all([Promise.all(runningFaults), Promise.all(runningTrials)]);

  const autossh = spawnSync(setting.autossh, ['-V']).stdout.toString().trim();
  const report = (judged: boolean): string =>
    [
      ...(cells.length ? ['### One tunnel', matrix(cells, faults, clients)] : []),
      ...(results.length
        ? ['### Clients, several hosts and costly work', trialResults(results, trials, trialClients, judged)]
        : []),
      `"Hung" and "never served" mean that the caller still waited after ${cutoffMs / 1000} s.`,
    ].join('\n\n');
  await publish({
    script: 'bench:faults',
    programs: [versionOf('tunnel-ssh'), autossh, setting.server.version],
    markdown: report(false),
    judged: `${report(true)}\n\n${verdictTable(judgeResume(cells))}`,
    data: [...cells, ...results],
    saveTo: flags.has('save') ? 'docs/faults.md' : undefined,
  });
  const broken = [
    ...[...cells, ...results].filter(
      ({ client, kind }) => isOurs(client) && (kind === 'wrong' || kind === 'crashed'),
    ),
    ...cells.filter(wasCut),
  ];
  for (const { client, fault, text, detail = '' } of broken)
    console.error(`${client}, ${fault}: ${text}\n${detail}`);
  return broken.length === 0;
});
