import { spawnSync } from 'node:child_process';
import { createHash, type Hash, randomBytes } from 'node:crypto';
import http from 'node:http';
import { createPool, pinnedHostKeys, TunnelError } from 'tunnelpool';
import { httpAgent } from 'tunnelpool/http';
import { DemoNode, type Key, KUBELET_PORT, makeKey } from './node.js';
import { print } from './timeline.js';

/** More than can be on its way at once, so that a cut always leaves some of it unsent. */
const LOG_BYTES = 32 * 2 ** 20;
const PATIENCE_MS = 30_000;

const digestOf = (hash: Hash): string => hash.digest('hex').slice(0, 16);
const mib = (bytes: number): string => `${(bytes / 2 ** 20).toFixed(1)} MiB`;

/** The node is this machine, so the keeper needs this machine's shell and Python. */
function canRunKeeper(): boolean {
  return (
    spawnSync('sh', ['-c', 'python3 -ISc "import sys; sys.exit(sys.version_info < (3, 6))"']).status === 0
  );
}

/** Downloads a log twice, and resets the connection in the middle of each. Gives false if `resume` did not save it. */
export async function showTransfer(): Promise<boolean> {
  if (!canRunKeeper()) {
    console.log(
      '\nSkipped: a download that survives a cut. `resume` needs sh and Python 3.6 or later on the node.',
    );
    return true;
  }
  const userKey = makeKey();
  const nodes: DemoNode[] = [];
  const node = new DemoNode('node-4', userKey, nodes);
  nodes.push(node);
  node.log = randomBytes(LOG_BYTES);
  const expected = digestOf(createHash('sha256').update(node.log));
  console.log(`\nA download of ${mib(LOG_BYTES)}, whose SHA-256 begins with ${expected}:`);
  try {
    await node.start();
    await download(node, userKey, false);
    const isWhole = (await download(node, userKey, true)) === expected;
    console.log(isWhole ? '\nWith resume, the digests match.' : '\nWith resume, the download FAILED.');
    return isWhole;
  } finally {
    node.stop();
  }
}

/** Gives the digest of what came, if the download ended without an error. */
async function download(node: DemoNode, userKey: Key, resume: boolean): Promise<string | undefined> {
  const say = (text: string): void => print(node.name, `resume: ${String(resume).padEnd(5)}  ${text}`);
  await using pool = createPool({
    hosts: [{ name: node.name, host: '127.0.0.1', port: node.sshPort }],
    hostKeys: pinnedHostKeys([node.hostKey.line]),
    username: 'apiserver',
    auth: { privateKey: userKey.pem },
    resume,
  });
  pool.on('pause', ({ paused }) => say(paused ? 'paused' : 'resumed, on a new connection'));
  const hash = createHash('sha256');
  let bytes = 0;
  try {
    const options = {
      agent: httpAgent(pool, { keepAlive: false }),
      signal: AbortSignal.timeout(PATIENCE_MS),
    };
    const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
      http.get(`http://${node.name}:${KUBELET_PORT}/logs`, options, resolve).on('error', reject);
    });
    for await (const chunk of response as AsyncIterable<Buffer>) {
      hash.update(chunk);
      if (bytes < LOG_BYTES / 4 && bytes + chunk.length >= LOG_BYTES / 4) {
        say(`* the connection is reset, after ${mib(bytes)}`);
        node.resetConnections();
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
