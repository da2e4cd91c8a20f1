import { readFileSync } from 'node:fs';
import { parseArgs } from 'node:util';
import { knownHosts } from 'tunnelpool';
import { Apiserver } from './demo/apiserver.js';
import { showOutage } from './demo/outage.js';
import { printEvents } from './demo/timeline.js';
import { sendTraffic, type Tally } from './demo/traffic.js';
import { showTransfer } from './demo/transfer.js';

const USAGE = `Usage: npm start                                        an outage and a cut, on nodes in this process
       npm start -- --key FILE [user@]host[:port]...    the same requests, to your own nodes

  --key FILE          the private key to log in with
  --known-hosts FILE  default: OpenSSH's own files
  --seconds N         how long to send requests; default: 10
  --kubelet-url URL   default: http://127.0.0.1:10248/healthz, through each node's own tunnel only.
                      With {host} for the node's address, another node's tunnel can stand in.`;

function report({ succeeded, failed }: Tally): boolean {
  console.log(`\n${succeeded} requests succeeded, ${failed} failed.`);
  return failed === 0;
}

/** Gives whether all went well. */
async function run(): Promise<boolean> {
  const { values, positionals: hosts } = parseArgs({
    allowPositionals: true,
    options: {
      key: { type: 'string' },
      'known-hosts': { type: 'string' },
      seconds: { type: 'string' },
      'kubelet-url': { type: 'string' },
      help: { type: 'boolean', short: 'h' },
    },
  });
  if (values.help) {
    console.log(USAGE);
    return true;
  }
  if (hosts.length === 0) {
    const stray = (['key', 'known-hosts', 'seconds'] as const).find((flag) => values[flag] !== undefined);
    if (stray) throw new Error(`--${stray} needs at least one host`);
    return report(await showOutage(values['kubelet-url'])) && showTransfer();
  }

  if (values.key === undefined) throw new Error('hosts need --key, the private key to log in with');
  const seconds = Number(values.seconds ?? 10);
  if (!(seconds > 0 && seconds <= 86_400)) throw new Error('--seconds must be above 0 and at most 86400');
  await using apiserver = await Apiserver.start(values['kubelet-url'] ?? 'http://127.0.0.1:10248/healthz', {
    hosts,
    auth: { privateKey: readFileSync(values.key) },
    hostKeys: knownHosts(values['known-hosts'] === undefined ? {} : { files: [values['known-hosts']] }),
  });
  printEvents(apiserver.pool);
  return report(await sendTraffic(apiserver, AbortSignal.timeout(Math.ceil(seconds * 1000))));
}

try {
  if (!(await run())) process.exitCode = 1;
} catch (error) {
  console.error(`${(error as Error).message}\nFor the options: npm start -- --help`);
  process.exitCode = 2;
}
