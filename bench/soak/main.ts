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
import { within } from '../rig/time.js';
import { MIB } from '../rig/usage.js';
import { FAULT_NAMES, harass, pauseNowAndThen } from './chaos.js';
import type { Victim } from './chaos.js';
import { startWebTarget } from './kept-sockets.js';
import { Random } from './random.js';
import { answer } from './streams.js';
import type { Ending } from './streams.js';
import type { Tally, UseTally } from './tally.js';
import type { Worker } from './worker.js';

const USAGE = {
  'minutes N': 'how long the load runs (10)',
  'seed N': 'picks the faults and the streams (1)',
  'faults LIST': FAULT_NAMES.join(','),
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

await command(USAGE, async (flags) => {
  const minutes = flags.number('minutes', 10);
  const seed = flags.number('seed', 1, 'whole number');
  const names = flags.list('faults', FAULT_NAMES);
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
      ...victims.map((victim) => harass(victim, names, signal, onFault)),
    ]);
    return worker.call('settle', victims.length);
  }

  const before = await worker.call('usage');
  await worker.call('start', servers[0].login, [...listed], ports, seed);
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

  const note = `The load ran for ${minutes} min with seed ${seed}, and the pool's process did not crash.`;
  await publish({
    script: 'bench:soak',
    programs: [...new Set(servers.map(({ version }) => version))],
    markdown: `${measuredTable(verdicts)}\n\n${note}`,
    judged: `${verdictTable(verdicts)}\n\n${note}`,
    data: { minutes, seed, tally, faults, rests, verdicts },
    saveTo: flags.has('save') ? 'docs/faults.md' : undefined,
  });
  for (const offence of tally.offences) console.error(offence);
  return verdicts.every(({ met }) => met !== false);
});
