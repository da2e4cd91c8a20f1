// The process of one client.
import { Session } from 'node:inspector/promises';
import { createRequire } from 'node:module';
import type { Duplex } from 'node:stream';
import type { Client, Open, Route } from '../clients/client.js';
import { openGo } from '../clients/go.js';
import { openSsh } from '../clients/openssh.js';
import { openSsh2, tunnelSsh } from '../clients/ssh2.js';
import { openTunnelpool, resuming } from '../clients/tunnelpool.js';
import { serve } from '../rig/serve.js';
import { connectTo, ignore } from '../rig/sockets.js';
import type { ClientName } from './measures.js';
import type { Profile } from './profile.js';
import { WORKLOADS } from './workloads/index.js';
import type { Figures } from './workloads/index.js';

const OPEN: Record<ClientName, Open> = {
  tunnelpool: openTunnelpool,
  'no-binding': openTunnelpool,
  resume: resuming(true),
  ssh2: openSsh2,
  'tunnel-ssh': tunnelSsh({ reconnectOnError: false }),
  ssh: openSsh,
  go: openGo,
  direct: (route) =>
    Promise.resolve({
      dial: () => connectTo(route.targetPort, route.host),
      close: () => Promise.resolve(),
      pids: [],
    }),
};

export interface Job {
  client: ClientName;
  route: Route;
  workload: keyof typeof WORKLOADS;
  warmUpMs: number;
  ms: number;
}

const clients: Client[] = [];
const sockets = new Set<Duplex>();
const inspector = new Session();

const held: object[] = [];

const api = {
  /** V8 starts no background collection of a heap under 8 MiB, which only a process with no application has. */
  holdHeap(mib: number): void {
    const bytesEach = 40;
    for (let index = 0; index < (mib * 2 ** 20) / bytesEach; index++) held.push({ index });
  },

  sample({ client, route, workload, warmUpMs, ms }: Job): Promise<Figures> {
    // The workloads that count dials close their own sockets, and should not pay for this bookkeeping.
    const tracks = !['serial', 'parallel', 'eof'].includes(workload);
    async function open(): Promise<Client> {
      const opened = await OPEN[client](route);
      clients.push(opened);
      const dial = async (): Promise<Duplex> => {
        const socket = await opened.dial();
        sockets.add(socket.on('error', ignore).on('close', () => sockets.delete(socket)));
        return socket;
      };
      return tracks ? { ...opened, dial } : opened;
    }
    return WORKLOADS[workload]({ open, warmUpMs, ms });
  },

  async closeAll(): Promise<void> {
    for (const socket of sockets) socket.destroy();
    sockets.clear();
    await Promise.all(clients.splice(0).map((client) => client.close()));
  },

  hasBinding: (): boolean =>
    (createRequire(import.meta.url)('ssh2/lib/protocol/crypto.js') as { bindingAvailable: boolean })
      .bindingAvailable,

  async startProfile(): Promise<void> {
    inspector.connect();
    await inspector.post('Profiler.enable');
    await inspector.post('Profiler.setSamplingInterval', { interval: 500 });
    await inspector.post('Profiler.start');
  },

  async stopProfile(): Promise<Profile> {
    const { profile } = await inspector.post('Profiler.stop');
    inspector.disconnect();
    return profile;
  },
};

export type Worker = typeof api;
serve(api);
