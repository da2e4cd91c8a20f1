// A serverless function that calls an API behind a bastion. The pool is made outside the handler, and is never closed.
// If the tunnel dies while the function is frozen, the next dial opens another. build.ts bundles this into one file.
import { createPool, pinnedHostKeys } from 'tunnelpool';
import { createDispatcher } from 'tunnelpool/undici';
import { request } from 'undici';

const { SSH_HOST = '', SSH_PRIVATE_KEY = '', SSH_HOST_KEY = '', API_URL = '' } = process.env;
const pool = createPool({
  hosts: [SSH_HOST], // user@host:port
  auth: { privateKey: SSH_PRIVATE_KEY },
  hostKeys: pinnedHostKeys([SSH_HOST_KEY]), // the line in the host's ssh_host_ed25519_key.pub
  deadlines: { dialMs: 5000 }, // less than the function's own time limit
});
const dispatcher = createDispatcher(pool);

export async function handler(): Promise<{ statusCode: number; body: string }> {
  const { statusCode, body } = await request(API_URL, { dispatcher });
  return { statusCode, body: await body.text() };
}
