// How time and memory grow with hosts and dials, and what is left afterwards.
import { until } from '../../test/fixtures/waits.js';
import { duration, figure, median, whole } from '../report/statistics.js';
import type { Verdict } from '../report/tables.js';
import { sleep } from '../rig/time.js';
import { MIB } from '../rig/usage.js';
import type { Scenario, Stage } from './stage.js';

interface Load {
  count: number;
  ms: number;
  cpuMs: number;
  bytes: number;
}

const mib = (bytes: number): string => `${figure(bytes / MIB)} MiB`;

function growth(
  what: string,
  from: number,
  to: number,
  show: (value: number) => string,
  limit = 10,
): Verdict {
  const measured = `${show(from)} to ${show(to)}, ${figure(to / from)}x`;
  return { what, measured, target: `at most ${limit}x`, met: from > 0 && to / from <= limit };
}

function tenfold(noun: string, few: Load, many: Load): Verdict[] {
  const what = `${whole(few.count)} to ${whole(many.count)} ${noun}`;
  return [
    growth(`${what}: time`, few.ms, many.ms, duration),
    growth(`${what}: CPU`, few.cpuMs, many.cpuMs, duration),
    growth(`${what}: memory`, few.bytes, many.bytes, mib),
  ];
}

interface HostLoad extends Load {
  longestDelayMs: number;
  p99DelayMs: number;
  dialCpuMs: number;
  idleShare: number;
}

async function loadHosts(stage: Stage, count: number): Promise<HostLoad> {
  const worker = await stage.worker();
  const setup = await stage.setup(await stage.hosts(count));
  const before = await worker.call('usage');
  const start = await worker.call('startAll', setup);
  const bytes = (await worker.call('usage')).bytes - before.bytes;

  const dials = stage.count(1000);
  const batches: number[] = [];
  for (let batch = 0; batch < 5; batch++)
    batches.push((await worker.call('requestMany', dials, 8)).cpuMs / dials);
  // One keepalive interval and a little more, so that every tunnel pings once.
  const idle = await worker.call('idle', stage.quick ? 200 : 16_000);
  await worker.call('close');
  return { ...start, count, bytes, dialCpuMs: median(batches.slice(2)), idleShare: idle.cpuMs / idle.ms };
}

export const manyHosts: Scenario = async (stage) => {
  const few = await loadHosts(stage, stage.count(100));
  const many = await loadHosts(stage, stage.count(1000));
  const hosts = `${whole(many.count)} hosts`;
  const microseconds = (ms: number): string => `${(ms * 1000).toFixed(0)} µs`;
  return [
    ...tenfold('hosts, until all are ready', few, many),
    {
      what: `event-loop delay while ${hosts} start: longest (and p99)`,
      measured: `${duration(many.longestDelayMs)} (${duration(many.p99DelayMs)})`,
      target: 'under 250 ms',
      met: many.longestDelayMs < 250,
    },
    growth(
      `${few.count} to ${hosts}: CPU per dial and request`,
      few.dialCpuMs,
      many.dialCpuMs,
      microseconds,
      1.25,
    ),
    ...[few, many].map(({ count, idleShare }) => ({
      what: `an idle pool of ${whole(count)} hosts: CPU`,
      measured: `${figure(idleShare * 100)}% of a core`,
      target: 'under 1%',
      met: idleShare < 0.01,
    })),
    { what: `per tunnel, at ${hosts}: memory`, measured: `${figure(many.bytes / many.count / 1024)} KiB` },
    { what: `per tunnel, at ${hosts}: CPU to open`, measured: duration(many.cpuMs / many.count) },
  ];
};

async function loadDials(stage: Stage, count: number): Promise<Load> {
  const worker = await stage.worker();
  await worker.call('startAll', await stage.setup(await stage.hosts(10)));
  const before = await worker.call('usage');
  const spent = await worker.call('holdMany', count);
  const bytes = (await worker.call('usage')).bytes - before.bytes;
  await worker.call('close');
  return { ...spent, count, bytes };
}

export const manyDials: Scenario = async (stage) =>
  tenfold(
    'dials at once',
    await loadDials(stage, stage.count(1000)),
    await loadDials(stage, stage.count(10_000)),
  );

export const leaks: Scenario = async (stage) => {
  const [attempts, dials] = [stage.count(5000), stage.count(20_000)];
  const good = await stage.hosts(1);
  const deadlines = stage.quick ? { versionMs: 200, handshakeMs: 200 } : undefined;
  const stuck = (await stage.stuckHosts(attempts / 2)).map((host) => ({ ...host, deadlines }));
  const worker = await stage.worker();
  await worker.call('start', await stage.setup(good));
  await worker.call('requestMany', stage.count(500), 16);
  const before = await worker.call('usage');

  await worker.call('update', [...good, ...stuck]);
  await until(
    async () => (await worker.call('timedOutAttempts')) >= attempts,
    'attempts to time out',
    120_000,
  );
  await worker.call('update', good);
  await worker.call('requestMany', dials, 16);
  await sleep(500);

  const after = await worker.call('usage');
  const [leaked, grown] = [after.descriptors - before.descriptors, after.bytes - before.bytes];
  const what = `after ${whole(attempts)} timed-out attempts and ${whole(dials)} dials`;
  return [
    { what: `${what}: descriptors leaked`, measured: String(leaked), target: 'none', met: leaked <= 0 },
    { what: `${what}: heap growth`, measured: mib(grown), target: 'under 3 MiB', met: grown < 3 * MIB },
  ];
};
