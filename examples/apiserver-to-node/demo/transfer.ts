import { createHash, type Hash, randomBytes } from 'node:crypto';
import http from 'node:http';
import { createPool, TunnelError } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { startTestHost, type TestHost } from 'tunnelpool/testing';
import { KUBELET_PORT, startKubelet } from './node.js';
import { print } from './timeline.js';

/** More than can be on its way at once, so that a cut always leaves some of it unsent. */
const LOG_BYTES = 32 * 2 ** 20;
const PATIENCE_MS = 30_000;
const NODE = 'node-4';

const digestOf = (hash: Hash): string => hash.digest('hex').slice(0, 16);
const mib = (bytes: number): string => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

/** Downloads a log twice, and resets the connection in the middle of each. Gives false if `resume` did not save it. */
export async function showTransfer(): Promise<boolean> {
  const log = randomBytes(LOG_BYTES);
  const expected = digestOf(createHash('sha256').update(log));
  console.log(`\nA download of ${mib(LOG_BYTES)}, whose SHA-256 begins with ${expected}:`);
  using kubelet = await startKubelet(log);
  await using node = await startTestHost({ targets: { [`${NODE}:${KUBELET_PORT}`]: kubelet.address } });
  await download(node, false);
  const isWhole = (await download(node, true)) === expected;
  console.log(isWhole ? '\nWith resume, the digests match.' : '\nWith resume, the download FAILED.');
  return isWhole;
}

/** Gives the digest of what came, if the download ended without an error. */
async function download(node: TestHost, resume: boolean): Promise<string | undefined> {
  const say = (text: string): void => print(NODE, `resume: ${String(resume).padEnd(5)}  ${text}`);
  await using pool = createPool({ hosts: [{ ...node.host, name: NODE }], resume });
  pool.on('pause', ({ paused }) => say(paused ? 'paused' : 'resumed, on a new connection'));
  const hash = createHash('sha256');
  let bytes = 0;
  try {
    const options = {
      agent: httpAgent(pool, { keepAlive: false }),
      signal: AbortSignal.timeout(PATIENCE_MS),
    };
    const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
      http.get(`http://${NODE}:${KUBELET_PORT}/logs`, options, resolve).on('error', reject);
    });
    for await (const chunk of response as AsyncIterable<Buffer>) {
      hash.update(chunk);
      if (bytes < LOG_BYTES / 4 && bytes + chunk.length >= LOG_BYTES / 4) {
        say(`* the connection is reset, after ${mib(bytes)}`);
        node.cut();
      }
      bytes += chunk.length;
    }
  } catch (error) {
    say(
      `failed after ${mib(bytes)}: ${error instanceof TunnelError ? error.reason : (error as Error).message}`,
    );
    return undefined;
  }
  const digest = digestOf(hash);
  say(`got ${mib(bytes)}, whose SHA-256 begins with ${digest}`);
  return digest;
}
