// One host of four logs the client in and answers its pings, but does not carry its dials.
import { startCrampedSshd, startMuteHost } from '../../../test/fixtures/sick-hosts.js';
import type { Sshd } from '../../../test/fixtures/sshd.js';
import type { Stage } from './stage.js';
import { allServed } from './trial.js';
import type { Trial } from './trial.js';

const DIALS = 200;
const EVERY_MS = 10;

interface SickHost {
  port: number;
  /** Whether it has failed a dial. */
  hasFailed(): boolean;
}

function complaining(sshd: Sshd, complaint: RegExp): SickHost {
  return { port: sshd.port, hasFailed: () => complaint.test(sshd.log()) };
}

function oneOfFour(how: string, start: (stage: Stage) => Promise<SickHost>): Trial {
  return {
    title: `one host of four ${how}`,
    target: 'no dial fails; the slowest under 1.5 s',
    async run(stage) {
      const sick = await start(stage);
      const healthy = await Promise.all([stage.sshd(), stage.sshd(), stage.sshd()]);
      await stage.open(stage.route(sick), ...healthy.map((sshd) => stage.route(sshd)));
      const { cutoffMs, quick } = stage.setting;
      const batches = stage.scaled(DIALS);
      stage.onlyWaitsAfter(batches * EVERY_MS + stage.scaled(1500));
      const dials = await stage.worker.call('dials', { batches, size: 1, everyMs: EVERY_MS, cutoffMs });
      if (!quick && !sick.hasFailed())
        throw new Error('the sick host failed no dial, so this run shows nothing');
      return allServed(dials, 1500);
    },
  };
}

export const refusingHost: Trial = oneOfFour('refuses to forward', async (stage) =>
  complaining(await stage.sshd({ config: ['AllowTcpForwarding no'] }), /refused local port forward/),
);

export const fullHost: Trial = oneOfFour('runs out of descriptors', async (stage) =>
  complaining(await stage.own(startCrampedSshd()), /Too many open files/),
);

export const muteHost: Trial = oneOfFour('answers pings and no open', async (stage) => {
  const host = await stage.own(startMuteHost(stage.setting.server.sshd));
  return { port: host.port, hasFailed: () => host.opens() > 0 };
});
