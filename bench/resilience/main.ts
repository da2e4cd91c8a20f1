// npm run bench:resilience, which takes about 8 minutes.
import { publish } from '../report/publish.js';
import { duration } from '../report/statistics.js';
import { measuredOutline, verdictTable } from '../report/tables.js';
import type { Verdict } from '../report/tables.js';
import { command } from '../rig/command.js';
import { startServer } from '../rig/server.js';
import { now, within } from '../rig/time.js';
import { pauses } from './pauses.js';
import { leaks, manyDials, manyHosts } from './scale.js';
import { behindStuckHosts, oneOfTwoSilent, onlyTunnelSilent } from './silence.js';
import { Stage } from './stage.js';
import { manyTenants } from './tenants.js';

const SCENARIOS = {
  'one-silent': oneOfTwoSilent,
  'only-silent': onlyTunnelSilent,
  stuck: behindStuckHosts,
  pauses,
  hosts: manyHosts,
  dials: manyDials,
  leaks,
  tenants: manyTenants,
};
const NAMES = Object.keys(SCENARIOS) as (keyof typeof SCENARIOS)[];

/** Ten thousand logins take minutes of CPU, here and in sshd. */
const limitMsOf = (name: keyof typeof SCENARIOS): number => (name === 'tenants' ? 1_800_000 : 300_000);

const USAGE = {
  'scenarios LIST': NAMES.join(','),
  quick: 'small counts and short waits, which only shows that the scenarios run',
  save: 'put the results in docs/faults.md',
};

await command(USAGE, async (flags) => {
  const names = flags.list('scenarios', NAMES);
  const server = await startServer();
  const verdicts: Verdict[] = [];
  let failures = 0;
  for (const name of names) {
    const stage = new Stage(server, flags.has('quick'));
    const startedAt = now();
    try {
      verdicts.push(...(await within(limitMsOf(name), name, SCENARIOS[name](stage))));
      console.error(`${name.padEnd(12)}ran for ${duration(now() - startedAt)}`);
    } catch (error) {
      failures++;
      console.error(name, 'FAILED', error);
    }
    await stage.close();
  }
  await publish({
    script: 'bench:resilience',
    programs: [server.version],
    markdown: measuredOutline(verdicts),
    judged: verdictTable(verdicts),
    data: verdicts,
    saveTo: flags.has('save') && failures === 0 ? 'docs/faults.md' : undefined,
  });
  if (failures) console.error(`${failures} scenarios failed, so nothing was saved to docs/.`);
  return failures === 0;
});
