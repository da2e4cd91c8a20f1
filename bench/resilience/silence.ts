// What a silent or stuck host costs a caller.
import { duration } from '../report/statistics.js';
import type { Verdict } from '../report/tables.js';
import { now, sleep } from '../rig/time.js';
import type { Scenario } from './stage.js';
import type { Dialled } from './worker.js';

function inTime(what: string, dials: Dialled[], limitMs: number): Verdict {
  const error = dials.find((dial) => dial.error)?.error;
  const slowest = Math.max(...dials.map(({ ms }) => ms));
  const met = dials.length > 0 && !error && slowest < limitMs;
  return { what, measured: error ?? duration(slowest), target: `under ${duration(limitMs)}`, met };
}

export const oneOfTwoSilent: Scenario = async (stage) => {
  const [first, second] = [await stage.host(), await stage.host()];
  const worker = await stage.worker();
  await worker.call('start', await stage.setup([first.address, second.address]));
  await worker.call('ready', 2);
  // The fault must hit the host that the dials would use.
  const calm = await worker.call('dialSteadily', 100, 500);
  const busier = calm.filter(({ via }) => via === first.address).length * 2 >= calm.length ? first : second;

  const dialling = worker.call('dialSteadily', 100, stage.quick ? 2000 : 4000);
  await sleep(500);
  busier.blackHole();
  const silentAt = now();
  const dials = await dialling;
  const failed = dials.filter(({ error }) => error).length;
  const later = dials.filter(({ startedAt }) => startedAt > silentAt + 1000);
  const what = 'one of two hosts goes silent at 100 dials/s';
  return [
    { what: `${what}: failed dials`, measured: `${failed} of ${dials.length}`, target: 'none', met: !failed },
    inTime(`${what}: slowest dial`, dials, 1000),
    inTime(`${what}: slowest that starts 1 s or more later`, later, 50),
  ];
};

export const onlyTunnelSilent: Scenario = async (stage) => {
  const relay = await stage.host();
  const worker = await stage.worker();
  await worker.call('start', await stage.setup([relay.address]));
  await worker.call('request');
  await sleep(200);
  relay.forget();
  return [inTime('the only tunnel goes silent: the next dial', [await worker.call('timedDial')], 1500)];
};

export const behindStuckHosts: Scenario = async (stage) => {
  const stuck = await stage.stuckHosts(stage.count(1000));
  const setup = await stage.setup([...stuck, (await stage.host()).address]);
  const dial = await (await stage.worker()).call('startAndDial', setup);
  const what = `one good host listed behind ${stuck.length.toLocaleString('en-US')} stuck ones: first socket`;
  return [inTime(what, [dial], 3000)];
};
