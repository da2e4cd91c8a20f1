import { readFile } from 'node:fs/promises';
import { setTimeout as sleep } from 'node:timers/promises';
import { publicKeyOf } from 'tunnelpool';
import { serveEgress } from './egress.js';
import { log } from './log.js';
import { NodeApi } from './node-api.js';
import { NodeWatch } from './node-watch.js';
import { parseOptions, USAGE, type Options } from './options.js';
import { serveStatus } from './status.js';
import { Tunnels } from './tunnels.js';

async function serve(options: Options): Promise<void> {
  const stopping = new AbortController();
  for (const name of ['SIGTERM', 'SIGINT']) process.once(name, () => stopping.abort());

  // A bad key should stop the start, not fail every login.
  await publicKeyOf(await readFile(options.sshKeyFile));
  const api = new NodeApi(options.kubeconfig);
  const tunnels = new Tunnels(options);
  const watch = new NodeWatch(api, (nodes) => tunnels.follow(nodes));
  const egress = await serveEgress(tunnels.pool, options);
  const status = await serveStatus(options.status, tunnels, watch, stopping.signal);
  log('listening', { egress: egress.address, status: status.address() });

  await watch.run(stopping.signal);

  // A load balancer sends new connections until it has seen /readyz fail.
  log('stopping');
  await sleep(options.lingerMs);
  log('draining');
  // No other replica is behind a unix socket, so a drain would refuse new connections for as long as it lasted.
  await egress.close(options.listen.startsWith('/') ? 0 : options.drainMs);
  await tunnels.close();
  status.close().closeAllConnections();
  log('stopped');
}

const args = process.argv.slice(2);
try {
  if (args.includes('--help') || args.includes('-h')) console.log(USAGE);
  else await serve(parseOptions(args));
} catch (error) {
  console.error(`${(error as Error).message}\nSee --help for the options.`);
  process.exit(2);
}
