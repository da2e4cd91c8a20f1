// What every caller does the same way: pick its client, and put what it saw into words.
import type { Client, Open } from '../clients/client.js';
import { autossh } from '../clients/openssh.js';
import { openSsh2, tunnelSsh } from '../clients/ssh2.js';
import { openTunnelpool, resuming } from '../clients/tunnelpool.js';
import { dialAndRequest } from '../rig/requests.js';
import { sleep } from '../rig/time.js';
import { RESUME_FOR_MS } from './outcome.js';
import type { ClientName, Seen } from './outcome.js';

const RETRY_MS = 250;

export function opener(name: ClientName, hostIsUp: boolean): Open {
  return {
    tunnelpool: openTunnelpool,
    resume: resuming({ forMs: RESUME_FOR_MS }),
    ssh2: openSsh2,
    'tunnel-ssh': tunnelSsh({ reconnectOnError: true }),
    autossh: autossh({ waits: hostIsUp }),
  }[name];
}

export function failed(error: unknown): Seen {
  const { reason, code, message } = error as { reason?: unknown; code?: unknown; message: string };
  if (code === 'EOF') return { kind: 'error', text: 'EOF, no reply' };
  const name = [reason, code].find((each) => typeof each === 'string');
  return { kind: 'error', text: name ? `\`${name}\`` : `"${message}"`, detail: message };
}

export const served = (work: Promise<unknown>): Promise<Seen> =>
  work.then(() => ({ kind: 'ok', text: 'served' }), failed);

/** Starts a request every `RETRY_MS`, whatever became of the earlier ones, until one is served. */
export async function requestUntilServed(dial: Client['dial']): Promise<Seen & { failures: number }> {
  const requests: Promise<true>[] = [];
  let failures = 0;
  do {
    requests.push(
      dialAndRequest(dial).then(
        () => true,
        () => new Promise(() => failures++),
      ),
    );
  } while (!(await Promise.race([...requests, sleep(RETRY_MS)])));
  return { kind: 'ok', text: failures ? `${failures} failed, then served` : 'served', failures };
}
