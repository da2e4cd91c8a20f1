// The process of one cell: a caller with no deadline of its own, using one client.
import type { Client, Open, Route } from '../clients/client.js';
import { autossh } from '../clients/openssh.js';
import { openSsh2, tunnelSsh } from '../clients/ssh2.js';
import { openTunnelpool } from '../clients/tunnelpool.js';
import { dialAndRequest, request } from '../rig/requests.js';
import { serve } from '../rig/serve.js';
import { sleep } from '../rig/time.js';
import type { ClientName, Seen } from './outcome.js';

const DOWNLOAD_BYTES = 4 * 2 ** 20;
const RETRY_MS = 250;

function opener(name: ClientName, hostIsUp: boolean): Open {
  return {
    tunnelpool: openTunnelpool,
    ssh2: openSsh2,
    'tunnel-ssh': tunnelSsh({ reconnectOnError: true }),
    autossh: autossh({ waits: hostIsUp }),
  }[name];
}

function failed(error: unknown): Seen {
  const { reason, code, message } = error as { reason?: unknown; code?: unknown; message: string };
  if (code === 'EOF') return { kind: 'error', text: 'EOF, no reply' };
  const name = [reason, code].find((each) => typeof each === 'string');
  return { kind: 'error', text: name ? `\`${name}\`` : `"${message}"`, detail: message };
}

const served = (work: Promise<unknown>): Promise<Seen> =>
  work.then(() => ({ kind: 'ok', text: 'served' }), failed);

let opened: Client | undefined;
let download: Promise<Seen> | undefined;

function client(): Client {
  if (!opened) throw new Error('no tunnel is open');
  return opened;
}

const api = {
  ready: (): void => undefined,

  async open(name: ClientName, route: Route): Promise<void> {
    opened = await opener(name, true)(route);
  },

  openAndRequest: (name: ClientName, route: Route): Promise<Seen> =>
    served(opener(name, false)(route).then(({ dial }) => dialAndRequest(dial))),

  request: (): Promise<Seen> => served(dialAndRequest(client().dial)),

  /** Starts a request every `RETRY_MS`, whatever became of the earlier ones, until one is served. */
  async requestUntilServed(): Promise<Seen> {
    const requests: Promise<Seen>[] = [];
    let failures = 0;
    for (;;) {
      requests.push(
        dialAndRequest(client().dial).then(
          () => ({ kind: 'ok', text: failures ? `${failures} failed, then served` : 'served' }),
          () => new Promise(() => failures++),
        ),
      );
      const seen = await Promise.race([...requests, sleep(RETRY_MS)]);
      if (seen) return seen;
    }
  },

  /** Returns when the first bytes of a long download have come. */
  async startDownload(): Promise<void> {
    const socket = await client().dial();
    let bytes = 0;
    download = new Promise((resolve) => {
      socket.on('data', (chunk: Buffer) => (bytes += chunk.length));
      socket.on('error', (error) => resolve(failed(error)));
      socket.on('end', () =>
        resolve(
          bytes < DOWNLOAD_BYTES ? { kind: 'wrong', text: 'clean EOF' } : { kind: 'ok', text: 'whole' },
        ),
      );
      socket.on('close', () => resolve({ kind: 'error', text: 'closed, no error' }));
    });
    socket.write(request('paced', DOWNLOAD_BYTES, 60_000));
    await new Promise((resolve) => socket.once('data', resolve));
  },

  finishDownload: (): Promise<Seen> => download ?? Promise.reject(new Error('no download has begun')),

  close: (): Promise<Seen> =>
    client()
      .close()
      .then(() => ({ kind: 'ok', text: 'closed' }), failed),
};

export type Worker = typeof api;
serve(api);
