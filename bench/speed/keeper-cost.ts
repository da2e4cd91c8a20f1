// What an idle resumable tunnel costs its host: a keeper, and the command that leads to it.
import type { KeeperHost } from '../../test/fixtures/keepers.js';
import { now, sleep } from '../rig/time.js';
import { MIB, otherCpuMs, residentBytes } from '../rig/usage.js';
import type { Figures } from './workloads/index.js';

export async function keeperCost(host: KeeperHost, ms: number): Promise<Figures> {
  const processes = host.processes();
  const [keeper, command] = [true, false].map((wanted) =>
    processes.find(({ detached }) => detached === wanted),
  );
  if (!keeper || !command || processes.length > 2)
    throw new Error(`the host should have a keeper and its command, but has ${JSON.stringify(processes)}`);
  const pids = [keeper.pid, command.pid];
  const [startedAt, before] = [now(), otherCpuMs(pids)];
  await sleep(ms);
  return {
    mib: residentBytes(keeper.pid, 'VmRSS') / MIB,
    commandMib: residentBytes(command.pid, 'RssAnon') / MIB,
    cpu: ((otherCpuMs(pids) - before) * 100) / (now() - startedAt),
  };
}
