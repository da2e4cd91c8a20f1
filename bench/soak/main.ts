// npm run bench:soak
import { startMuteHost } from '../../test/fixtures/sick-hosts.js';
import { startRelay } from '../../test/fixtures/relay.js';
import { startTarget } from '../../test/fixtures/targets.js';
import { publish } from '../report/publish.js';
import { duration, figure } from '../report/statistics.js';
import { measuredTable, verdictTable } from '../report/tables.js';
import type { Verdict } from '../report/tables.js';
import { startChild } from '../rig/child.js';
import { command } from '../rig/command.js';
import { startServer } from '../rig/server.js';
import type { Server } from '../rig/server.js';
import { now, sleep, within } from '../rig/time.js';
import { MIB } from '../rig/usage.js';
import { FAULT_NAMES, harass, pauseNowAndThen } from './chaos.js';
import type { Episode, Victim } from './chaos.js';
import { excuseFor, EXCUSES } from './cuts.js';
import { startWebTarget } from './kept-sockets.js';
import { Random } from './random.js';
import { answer } from './streams.js';
import type { Ending } from './streams.js';
import { RESUME_FOR_MS } from './tally.js';
import type { Tally, UseTally } from './tally.js';
import type { Worker } from './worker.js';

const USAGE = {
  'minutes N': 'how long the load runs (10)',
  'seed N': 'picks the faults and the streams (1)',
  'faults LIST': FAULT_NAMES.join(','),
  resume: 'turn `resume` on, and fail if a socket is cut by a fault that it should outlive',
  verbose: 'print each fault',
  save: 'put the table in docs/faults.md',
};

/** The heap is compared at rest, between these stretches of load, when no stream holds a buffer. */
const STRETCHES = 5;

interface Usage {
  bytes: number;
  descriptors: number;
}

const count = (value: number): string => value.toLocaleString('en-US');

function none(what: string, value: number): Verdict {
  return { what, measured: count(value), target: 'none', met: value <= 0 };
}

function judgeUse(what: string, { endings, wholeBytes }: UseTally): Verdict {
  const others = (['cut with an error', 'abandoned'] as const).filter((ending) => endings[ending]);
  return {
    what,
    measured: [
      `${count(endings.whole)} whole (${figure(wholeBytes / MIB)} MiB)`,
      ...others.map((ending) => `${count(endings[ending])} ${ending}`),
    ].join(', '),
    target: 'some whole',
    met: endings.whole > 0,
  };
}

function judge(tally: Tally, faults: number, rests: Usage[], leaked: number): Verdict[] {
  const { uses, failedDials } = tally;
  const total = (ending: Ending): number =>
    Object.values(uses).reduce((sum, { endings }) => sum + endings[ending], 0);
  const heaps = rests.map(({ bytes }) => bytes / MIB);
  const failed = Object.entries(failedDials).map(([reason, times]) => `${count(times)} \`${reason}\``);
  return [
    { what: 'faults', measured: count(faults) },
    {
      what: 'most tunnels to one host',
      measured: count(tally.mostTunnels),
      target: '2 to 4',
      met: tally.mostTunnels >= 2 && tally.mostTunnels <= 4,
    },
    judgeUse('streams', uses.stream),
    judgeUse('exchanges on kept sockets', uses.exchange),
    judgeUse('requests of a keep-alive agent', uses.request),
    { what: 'failed dials', measured: failed.join(', ') || '0' },
    { what: 'slowest dial that succeeded', measured: duration(tally.slowestDialMs) },
    none('wrong bytes, in any of these', total('wrong')),
    none('silently short', total('silently short')),
    none('hung', total('hung')),
    none('sockets that the pool counts at rest', tally.strandedSockets),
    {
      what: 'heap at each rest',
      measured: `${heaps.map(figure).join(', ')} MiB`,
      target: 'last within 3 MiB of first',
      met: (heaps.at(-1) ?? NaN) - (heaps[0] ?? NaN) < 3,
    },
    { what: 'descriptors at each rest', measured: rests.map(({ descriptors }) => descriptors).join(', ') },
    none('descriptors left after `close()`', leaked),
  ];
}

function judgeCuts({ cuts, resumes }: Tally, episodes: Episode[]): Verdict[] {
  const excuses = cuts.map((cut) => excuseFor(cut, episodes));
  const by = (excuse: string | undefined): number => excuses.filter((each) => each === excuse).length;
  for (const { at, openedAt, message } of cuts.filter((_, index) => !excuses[index]).slice(0, 50))
    console.error(
      `${new Date(at).toISOString()} cut with no excuse, ${duration(at - openedAt)} old: ${message}`,
    );
  return [
    { what: 'pauses that ended in a resume', measured: count(resumes) },
    ...EXCUSES.map((excuse) => ({ what: `sockets cut by ${excuse}`, measured: count(by(excuse)) })),
    none('sockets cut by any other fault', by(undefined)),
  ];
}

/** A keeper that was cut off from the pool waits for `forMs` and a heartbeat, which is a quarter of that. */
async function judgeKeepers(servers: readonly Server[]): Promise<Verdict> {
  const left = (): number => servers.flatMap(({ sshd }) => sshd.processes()).length;
  for (const endsAt = now() + RESUME_FOR_MS * 1.5; left() > 0 && now() < endsAt;) await sleep(250);
  return none('processes left on the hosts', left());
}

await command(USAGE, async (flags) => {
  const minutes = flags.number('minutes', 10);
  const seed = flags.number('seed', 1, 'whole number');
  const names = flags.list('faults', FAULT_NAMES);
  const resume = flags.has('resume');
  const servers = [await startServer(), await startServer(), await startServer('10')] as const;
  const standIns = {
    refusing: (await startServer('system', { config: ['AllowTcpForwarding no'] })).sshd,
    mute: await startMuteHost(servers[0].sshd),
  };
  const ports = { streams: (await startTarget(answer)).port, web: (await startWebTarget()).port };
  const worker = startChild<Worker>('soak/worker.ts');

  const listed = new Set<string>();
  const victims = await Promise.all(
    servers.map(async ({ sshd }, at): Promise<Victim> => {
      const backend = { host: sshd.host, port: sshd.port };
      const relay = await startRelay(backend, { host: `127.0.0.${at + 3}` });
      listed.add(relay.address);
      const setListed = (isListed: boolean): Promise<void> => {
        listed[isListed ? 'add' : 'delete'](relay.address);
        return worker.call('update', [...listed]);
      };
      return { sshd, backend, standIns, relay, random: new Random(seed, `host ${at}`), setListed };
    }),
  );
  const pauses = new Random(seed, 'pauses');
  const episodes: Episode[] = [];
  let faults = 0;
  const onFault = (name: string): void => {
    faults++;
    if (flags.has('verbose')) console.error(new Date().toISOString(), name);
  };

  async function runStretch(ms: number): Promise<Tally> {
    const signal = AbortSignal.timeout(ms);
    await Promise.all([
      worker.call('load', ms),
      pauseNowAndThen(worker.pid, pauses, signal, onFault),
      ...victims.map(async (victim) => episodes.push(...(await harass(victim, names, signal, onFault)))),
    ]);
    return worker.call('settle', victims.length);
  }

  const before = await worker.call('usage');
  await worker.call('start', servers[0].login, [...listed], ports, seed, resume);
  const stretchMs = Math.ceil((minutes * 60_000) / STRETCHES);
  const rests: Usage[] = [];
  let tally: Tally;
  do {
    tally = await within(stretchMs + 300_000, 'a stretch of the soak', runStretch(stretchMs));
    rests.push(await worker.call('usage'));
    console.error(`${rests.length} of ${STRETCHES}: ${faults} faults, ${tally.offences.length} offences`);
  } while (rests.length < STRETCHES);
  await worker.call('close');
  const verdicts = judge(tally, faults, rests, (await worker.call('usage')).descriptors - before.descriptors);
  if (resume) verdicts.push(...judgeCuts(tally, episodes), await judgeKeepers(servers));

  const setting = resume ? ` and a \`forMs\` of ${RESUME_FOR_MS / 1000} s` : '';
  const note = `The load ran for ${minutes} min with seed ${seed}${setting}, and the pool's process did not crash.`;
  await publish({
    script: 'bench:soak',
    variant: resume ? 'resume' : undefined,
    programs: [...new Set(servers.map(({ version }) => version))],
    markdown: `${measuredTable(verdicts)}\n\n${note}`,
    judged: `${verdictTable(verdicts)}\n\n${note}`,
    data: { minutes, seed, tally, faults, episodes, rests, verdicts },
    saveTo: flags.has('save') ? 'docs/faults.md' : undefined,
  });
  for (const offence of tally.offences) console.error(offence);
  return verdicts.every(({ met }) => met !== false);
});
