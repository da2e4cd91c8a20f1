// What all cells of a run share.
import { debian } from '../../test/fixtures/programs.js';
import { startSynDropper } from '../../test/fixtures/stalls.js';
import { startChild } from '../rig/child.js';
import { startServer } from '../rig/server.js';
import type { Server } from '../rig/server.js';
import type { Target } from '../rig/target.js';

export interface Patience {
  /** A caller that waits this long has hung. */
  cutoffMs: number;
  /** Whether waits and costs are cut down, which only shows that the rows run. */
  quick: boolean;
}

export interface Setting extends Patience {
  server: Server;
  /** The path of the program. */
  autossh: string;
  targetPort: number;
  /** A port that drops every SYN. */
  deafPort: number;
}

export async function startSetting(patience: Patience): Promise<Setting> {
  return {
    ...patience,
    server: await startServer(),
    // Debian's bin/autossh is a wrapper that names the installed path of this program.
    autossh: (await debian('autossh')).lib('autossh/autossh'),
    targetPort: await startChild<Target>('rig/target.ts').call('listen'),
    deafPort: (await startSynDropper()).port,
  };
}
