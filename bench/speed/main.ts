// npm run bench
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { publish, versionOf, writeResult } from '../report/publish.js';
import { figure } from '../report/statistics.js';
import { verdictTable } from '../report/tables.js';
import { command } from '../rig/command.js';
import { ROOT } from '../rig/paths.js';
import { startNetwork } from '../rig/network.js';
import type { Network } from '../rig/network.js';
import { RELEASES } from '../rig/server.js';
import type { Release, Server } from '../rig/server.js';
import { chart } from './chart.js';
import { CLIENT_NAMES, MEASURE_NAMES, MEASURES, OURS } from './measures.js';
import type { ClientName, MeasureName } from './measures.js';
import { hottest } from './profile.js';
import type { Profile } from './profile.js';
import { resultTable, summarize } from './results.js';
import type { Result } from './results.js';
import { Sampler } from './sampler.js';
import { judge } from './targets.js';

/** On a link the network sets the figure. On loopback the CPU does, and that varies much more. */
const ROUNDS = { loopback: 7, link: 1 };

const USAGE = {
  'measures LIST': MEASURE_NAMES.join(','),
  'clients LIST': CLIENT_NAMES.join(','),
  'servers LIST': `${RELEASES.join(',')}; the first takes every measure, the others only download-raised`,
  'rounds N': `samples of each measure (${ROUNDS.loopback} on loopback, and ${ROUNDS.link} on a link)`,
  'scale X': "multiplies each sample's time (1)",
  'heap-mib N': "live heap that each client's process holds beside its work, as an application would (0)",
  profile: "write and sum up a CPU profile of each of tunnelpool's samples",
  save: 'put the tables and the chart in docs/performance.md',
};

interface Step {
  round: number;
  measure: MeasureName;
  release: Release;
  client: ClientName;
}

/** Every client takes its turn at a measure before any repeats it, and each round starts with another client. */
function* plan(
  rounds: typeof ROUNDS,
  measures: MeasureName[],
  releases: Release[],
  all: ClientName[],
): Iterable<Step> {
  for (let round = 1; round <= Math.max(rounds.loopback, rounds.link); round++)
    for (const measure of measures) {
      const { memory, link, onEveryServer, clients: takers } = MEASURES[measure];
      if (round > (memory ? 1 : rounds[link ? 'link' : 'loopback'])) continue;
      const clients = all.filter((client) => takers.includes(client));
      const first = (round - 1) % clients.length;
      for (const release of onEveryServer ? releases : releases.slice(0, 1))
        for (const client of [...clients.slice(first), ...clients.slice(0, first)])
          yield { round, measure, release, client };
    }
}

async function networkIfAllowed(): Promise<Network | undefined> {
  try {
    return await startNetwork();
  } catch (error) {
    const why = (error as Error).message.split('\n').at(-1) ?? '';
    console.error(
      `The long links need network namespaces, and so root (${why}). Only the loopback rows run.`,
    );
    return undefined;
  }
}

await command(USAGE, async (flags) => {
  const wanted = flags.list('measures', MEASURE_NAMES);
  const clients = flags.list('clients', CLIENT_NAMES);
  const roundsOf = (kind: keyof typeof ROUNDS): number =>
    flags.number('rounds', ROUNDS[kind], 'whole number');
  const rounds = { loopback: roundsOf('loopback'), link: roundsOf('link') };
  const scale = flags.number('scale', 1);
  const releases = flags.list('servers', RELEASES);
  const heapMib = flags.has('heap-mib') ? flags.number('heap-mib', 1) : 0;
  const network = wanted.some((name) => MEASURES[name].link) ? await networkIfAllowed() : undefined;
  const measures = wanted.filter((name) => network ?? !MEASURES[name].link);

  const sampler = new Sampler(scale, heapMib, network);
  const servers: Server[] = [];
  for (const release of releases) servers.push(await sampler.server(release));
  const results: Result[] = [];
  let failures = 0;
  for (const { round, measure, release, client } of plan(rounds, measures, releases, clients)) {
    const server = await sampler.server(release);
    const label = `round ${round}  ${measure.padEnd(18)}${server.release.padEnd(5)}${client.padEnd(11)}`;
    const profiles: Profile[] = [];
    const profiled = flags.has('profile') && OURS.includes(client);
    try {
      const onProfile = profiled ? (profile: Profile) => void profiles.push(profile) : undefined;
      const figures = await sampler.sample({ release, client, measure: MEASURES[measure], onProfile });
      results.push({ measure, server: server.release, client, figures });
      const shown = Object.entries(figures).map(([name, value]) => `${name} ${figure(value)} `);
      console.error(label, ...shown);
    } catch (error) {
      failures++;
      console.error(label, 'FAILED', error);
    }
    for (const profile of profiles) {
      const file = writeResult(`${client}-${measure}-${server.release}.cpuprofile`, JSON.stringify(profile));
      console.error(`${hottest(profile)}\nWrote ${file}`);
    }
  }

  const lines = summarize(results);
  const verdicts = judge(lines);
  const saves = flags.has('save') && failures === 0 && measures.length === wanted.length;
  const ciphers = [...sampler.ciphers].map(
    ([release, cipher]) => `\`${cipher}\` on ${servers[releases.indexOf(release)]?.release}`,
  );
  const notes =
    `Medians, ± half their range, of ${rounds.loopback} samples on loopback and ${rounds.link} on a link. ` +
    `The server is OpenSSH ${servers[0]?.release ?? ''} unless a row names another.` +
    (network ? ` The links were made with ${network.method}.` : '') +
    (ciphers.length ? ` The fastest cipher of \`ssh -L\` was ${ciphers.join(' and ')}.` : '');
  const picture = saves ? ['![The table below, as bar charts](performance.svg)'] : [];
  await publish({
    script: 'bench',
    programs: [versionOf('tunnel-ssh'), ...servers.map(({ version }) => version)],
    markdown: [...picture, resultTable(lines), notes].join('\n\n'),
    data: { lines, verdicts, results },
    saveTo: saves ? 'docs/performance.md' : undefined,
  });
  console.log(`\n${verdictTable(verdicts)}\n`);
  console.log(`Wrote ${writeResult('bench.svg', chart(lines))}`);
  if (saves) writeFileSync(join(ROOT, 'docs', 'performance.svg'), chart(lines));
  if (failures) console.error(`${failures} samples failed, so nothing was saved to docs/.`);
  return failures === 0;
});
