// Work that could hold the event loop, and what it costs an echo on a healthy tunnel in the same process.
import { groupExchangeOnly } from '../../../test/fixtures/costly-hosts.js';
import { freePort } from '../../../test/fixtures/listen.js';
import type { Route } from '../../clients/client.js';
import { duration } from '../../report/statistics.js';
import { ignore } from '../../rig/sockets.js';
import { Overdue, within } from '../../rig/time.js';
import { opensshKey, pkcs8Key } from './costly-keys.js';
import type { Stage } from './stage.js';
import type { Result, Trial } from './trial.js';

const LIMIT_MS = 250;
const target = `a healthy tunnel's slowest echo under ${LIMIT_MS} ms`;
/** A frozen process keeps a core busy, so it is ended sooner than a hung one. */
const FROZEN_MS = 10_000;

/** Rejects with `Overdue` if the process leaves a call unanswered for `FROZEN_MS` before `work` is over. */
async function watchForFreeze({ worker }: Stage, work: Promise<unknown>): Promise<void> {
  const isOver = (): Promise<boolean> =>
    within(250, 'the work', work.catch(ignore)).then(
      () => true,
      () => false,
    );
  while (!(await isOver())) await within(FROZEN_MS, 'a call', worker.call('ready'));
}

async function judge(stage: Stage, slowestEcho: Promise<number>): Promise<Result> {
  try {
    await watchForFreeze(stage, slowestEcho);
  } catch (error) {
    if (!(error instanceof Overdue)) throw error;
    return { kind: 'hung', text: `**frozen for over ${FROZEN_MS / 1000} s**`, met: false };
  }
  const ms = await slowestEcho;
  return { kind: 'ok', text: `slowest healthy echo ${duration(ms)}`, met: ms < LIMIT_MS };
}

function besideHost(title: string, costlyHost: (stage: Stage) => Promise<Route>): Trial {
  return {
    title,
    target,
    async run(stage) {
      const costly = await costlyHost(stage);
      await stage.open(stage.route());
      await stage.worker.call('keepSocket');
      return judge(stage, stage.worker.call('echoBesideHost', costly));
    },
  };
}

export const groupExchange: Trial = besideHost(
  'a host with only group exchange and AES-256 connects',
  async (stage) =>
    stage.route(await stage.sshd({ config: [...groupExchangeOnly(8192), 'Ciphers aes256-ctr'] })),
);

export const costlyPkcs8: Trial = {
  ...besideHost('a PKCS#8 key of 1 million iterations is decrypted', async (stage) => {
    const sshd = await stage.sshd();
    return stage.route(sshd, await pkcs8Key(sshd, stage.scaled(1_000_000)));
  }),
  notFor: { ssh2: 'reads no PKCS#8', 'tunnel-ssh': 'reads no PKCS#8' },
};

export const costlyOpenssh: Trial = besideHost('an OpenSSH key of 64 rounds is decrypted', async (stage) => {
  const sshd = await stage.sshd();
  return stage.route(sshd, await opensshKey(sshd, stage.scaled(64)));
});

export const crowd: Trial = {
  title: 'with `route`, 200 hosts are down and 1,000 dials wait',
  target,
  notFor: { ssh2: 'no routing', 'tunnel-ssh': 'no routing', autossh: 'no routing' },
  async run(stage) {
    // In 10 s each host makes six attempts.
    const sizes = { hosts: stage.scaled(200), dials: stage.scaled(1000), forMs: stage.scaled(10_000) };
    const closedPort = await freePort();
    return judge(stage, stage.worker.call('echoBesideCrowd', stage.route(), { ...sizes, closedPort }));
  },
};
