// The process of one cell: a caller with no deadline of its own, using one client.
import type { Duplex } from 'node:stream';
import type { Client, Route } from '../clients/client.js';
import { dialAndRequest, ECHO, exchange, request } from '../rig/requests.js';
import { serve } from '../rig/serve.js';
import { now } from '../rig/time.js';
import { failed, opener, requestUntilServed, served } from './caller.js';
import type { ClientName, Seen } from './outcome.js';

const DOWNLOAD_BYTES = 4 * 2 ** 20;
const DOWNLOAD_MS = 4000;

let opened: Client | undefined;
let kept: { socket: Duplex; ended: Promise<Seen> } | undefined;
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

  requestUntilServed: (): Promise<Seen> => requestUntilServed(client().dial),

  async keepSocket(): Promise<void> {
    const socket = await client().dial();
    await exchange(socket, ECHO);
    const ended = new Promise<Seen>((resolve) => {
      socket.on('error', (error) => resolve(failed(error)));
      for (const event of ['end', 'close'])
        socket.on(event, () => resolve({ kind: 'error', text: 'EOF, no reply' }));
    });
    kept = { socket: socket.resume(), ended };
  },

  /** The socket may have ended before the request. */
  requestOnSocket(): Promise<Seen> {
    if (!kept) throw new Error('no socket is open');
    return Promise.race([kept.ended, served(exchange(kept.socket, ECHO))]);
  },

  /** Returns when the first bytes of a steady download have come. */
  async startDownload(): Promise<void> {
    const socket = await client().dial();
    let [bytes, lastAt, longestMs] = [0, Infinity, 0];
    download = new Promise((resolve) => {
      socket.on('data', (chunk: Buffer) => {
        bytes += chunk.length;
        longestMs = Math.max(longestMs, now() - lastAt);
        lastAt = now();
      });
      socket.on('error', (error) => resolve(failed(error)));
      socket.on('end', () =>
        resolve(
          bytes < DOWNLOAD_BYTES
            ? { kind: 'wrong', text: 'clean EOF' }
            : { kind: 'ok', text: 'whole, after a pause', ms: longestMs },
        ),
      );
      socket.on('close', () => resolve({ kind: 'error', text: 'closed, no error' }));
    });
    socket.write(request('paced', DOWNLOAD_BYTES, DOWNLOAD_MS));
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
