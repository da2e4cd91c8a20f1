// Many tenants, a tenth of them broken, through the few places of one on-demand pool.
import { makeKey } from '../../test/fixtures/keys.js';
import { until } from '../../test/fixtures/waits.js';
import { bcryptKey } from '../../test/trust/keys/costly-keys.js';
import { duration, figure, median, whole } from '../report/statistics.js';
import type { Verdict } from '../report/tables.js';
import { sleep } from '../rig/time.js';
import { MIB } from '../rig/usage.js';
import type { Scenario, Stage } from './stage.js';
import type { Account, Call, Served, TenantsWorker } from './tenants-worker.js';

/** `idleMs` is cut from 5 minutes, which only shortens the wait at the end: a full pool lets no host idle that long. */
const FULL = { count: 10_000, warmUp: 1000, maxHosts: 200, callers: 250, idleMs: 10_000 };
const QUICK = { count: 40, warmUp: 4, maxHosts: 4, callers: 8, idleMs: 200 };
/** For the tenants that would hold a caller for 30 s, in the warm-up and in a quick run. */
const SHORT_DEADLINES = { versionMs: 300, handshakeMs: 300, authMs: 300, dialMs: 1500 };
/** The most that the library accepts. */
const COSTLY_ROUNDS = 1024;
/** The pool remembers a refused login for 5 s, also after its host has left. */
const REFUSAL_MS = 5000;

type Failure = NonNullable<Call['failure']>;

/** Whether a failure is the one that each fault should cause. */
const FAULTS = {
  'wrong key': ({ reason }) => reason === 'auth',
  'stuck host': ({ reason, phase }) => reason === 'timeout' && (phase === 'version' || phase === 'handshake'),
  // No passphrase opens it, which only those find out whose decryption ends in time.
  'costly key': ({ reason, phase, option }) =>
    (reason === 'timeout' && phase === 'auth') || (reason === 'config' && option === 'auth.passphrase'),
  'changed host key': ({ reason }) => reason === 'host-key-changed',
} satisfies Record<string, (failure: Failure) => boolean>;

type Fault = keyof typeof FAULTS;
const FAULT_NAMES = Object.keys(FAULTS) as Fault[];

const faultOf = (tenant: number): Fault | undefined =>
  tenant % 10 === 0 ? FAULT_NAMES[(tenant / 10) % FAULT_NAMES.length] : undefined;

/** These healthy tenants need the thread that the costly keys keep busy. */
const hasPassphrase = (tenant: number): boolean => tenant % 100 === 25;

/** Gives a function that lists the accounts of so many tenants. `deadlines` are for the stuck and the costly. */
async function prepareAccounts(
  stage: Stage,
): Promise<(count: number, deadlines?: Account['deadlines']) => Account[]> {
  const { sshd, login } = stage.server;
  const { host, port, username, userKey } = sshd;
  const passphrase = 'a passphrase';
  const [encrypted, stranger] = [makeKey({ passphrase }), makeKey()];
  sshd.authorize(encrypted.publicKey);
  const costly = { privateKey: bcryptKey(COSTLY_ROUNDS), passphrase };
  const stuck = await stage.stuckHosts(2);
  const sound = { host, port, username, auth: { privateKey: userKey.privateKey }, hostKey: login.hostKey };

  return (count, deadlines) => {
    let stuckSoFar = 0;
    return Array.from({ length: count }, (_, tenant): Account => {
      switch (faultOf(tenant)) {
        case 'wrong key':
          return { ...sound, auth: { privateKey: stranger.privateKey } };
        case 'stuck host':
          return { ...sound, ...stuck[stuckSoFar++ % stuck.length], deadlines };
        case 'costly key':
          return { ...sound, auth: costly, deadlines };
        case 'changed host key':
          return { ...sound, hostKey: stranger.publicKey };
        case undefined:
          return hasPassphrase(tenant)
            ? { ...sound, auth: { privateKey: encrypted.privateKey, passphrase } }
            : sound;
      }
    });
  };
}

/** Such as "3 `timeout` in auth, 1 served". */
function endings(calls: Call[]): string {
  const counts = new Map<string, number>();
  for (const { failure } of calls) {
    const { reason = 'other', phase } = failure ?? {};
    const ending = failure ? `\`${reason}\`${reason === 'timeout' ? ` in ${String(phase)}` : ''}` : 'served';
    counts.set(ending, (counts.get(ending) ?? 0) + 1);
  }
  return [...counts].map(([ending, count]) => `${whole(count)} ${ending}`).join(', ');
}

function judgeCalls({ calls }: Served): Verdict[] {
  const callsWith = (fault: Fault | undefined): Call[] => calls.filter((_, at) => faultOf(at) === fault);
  const healthy = callsWith(undefined);
  const failed = healthy.filter(({ failure }) => failure);
  for (const { failure } of failed.slice(0, 5)) console.error(`A healthy tenant failed: ${failure?.message}`);
  const times = healthy.flatMap(({ dialMs }) => dialMs ?? []);
  return [
    {
      what: 'failed dials and requests of healthy tenants',
      measured: `${whole(failed.length)} of ${whole(healthy.length)}${failed.length ? `: ${endings(failed)}` : ''}`,
      target: 'none',
      met: failed.length === 0,
    },
    {
      what: "a healthy tenant's dial, with its wait and login: median (and slowest)",
      measured: `${duration(median(times))} (${duration(Math.max(...times))})`,
    },
    ...FAULT_NAMES.map((fault) => {
      const broken = callsWith(fault);
      return {
        what: `dials with a ${fault}`,
        measured: endings(broken),
        target: 'each fails for this reason',
        met: broken.length > 0 && broken.every(({ failure }) => failure && FAULTS[fault](failure)),
      };
    }),
  ];
}

function judgeLoad(served: Served, maxHosts: number): Verdict[] {
  const { ms, mostPlaces, lineLengths, longestDelayMs, p99DelayMs } = served;
  const usualLine = Math.round(median(lineLengths));
  return [
    {
      what: 'most hosts that held a place',
      measured: whole(mostPlaces),
      target: `${maxHosts}, and no more`,
      met: mostPlaces === maxHosts,
    },
    {
      what: 'calls in line for a place: median',
      measured: whole(usualLine),
      target: 'some',
      met: usualLine > 0,
    },
    {
      what: 'event-loop delay: longest (and p99)',
      measured: `${duration(longestDelayMs)} (${duration(p99DelayMs)})`,
      target: 'under 250 ms',
      met: longestDelayMs < 250,
    },
    { what: 'time to call them all', measured: duration(ms) },
  ];
}

export const manyTenants: Scenario = async (stage) => {
  const { count, warmUp, maxHosts, callers, idleMs } = stage.quick ? QUICK : FULL;
  const accountsOf = await prepareAccounts(stage);
  const load = { callers, targetPort: await stage.targetPort() };
  // V8 would drop unused code between two readings of the heap, which could hide a leak or pass for the pool's memory.
  const worker = stage.child<TenantsWorker>('resilience/tenants-worker.ts', ['--no-flush-bytecode']);

  // The warm-up has a pool of its own, so that nothing which a pool keeps is part of the start.
  await worker.call('open', { maxHosts, idleMs });
  await worker.call('serveTenants', { ...load, accounts: accountsOf(warmUp, SHORT_DEADLINES) });
  await worker.call('discard');
  const timersBefore = await worker.call('timers');
  await worker.call('open', { maxHosts, idleMs });
  const before = await worker.call('usage');

  const accounts = accountsOf(count, stage.quick ? SHORT_DEADLINES : undefined);
  const served = await worker.call('serveTenants', { ...load, accounts });
  await Promise.all([
    until(async () => (await worker.call('hosts')) === 0, 'the hosts to idle out', idleMs + 30_000),
    sleep(REFUSAL_MS),
  ]);
  const timers = (await worker.call('timers')) - timersBefore;
  const after = await worker.call('usage');
  await worker.call('discard');
  const poolBytes = after.bytes - (await worker.call('usage')).bytes;

  const verdicts: Verdict[] = [
    ...judgeCalls(served),
    ...judgeLoad(served, maxHosts),
    {
      what: 'heap without code at the start, and once all have idled out',
      measured: `${figure(before.bytes / MIB)} to ${figure(after.bytes / MIB)} MiB`,
      target: 'grows under 3 MiB',
      met: after.bytes - before.bytes < 3 * MIB,
    },
    {
      what: 'descriptors at the start, and once all have idled out',
      measured: `${before.descriptors} to ${after.descriptors}`,
      target: 'no more',
      met: after.descriptors <= before.descriptors,
    },
    {
      what: 'timers left once all have idled out',
      measured: String(timers),
      target: 'none',
      met: timers <= 0,
    },
    {
      what: 'memory in the idle pool: for each tenant (and in all)',
      measured: `${figure(poolBytes / count)} bytes (${figure(poolBytes / 1024)} KiB)`,
      // Less than an entry of any Map takes.
      target: 'under 16 bytes',
      met: poolBytes / count < 16,
    },
  ];
  return verdicts.map((verdict) => ({ ...verdict, what: `${whole(count)} tenants: ${verdict.what}` }));
};
