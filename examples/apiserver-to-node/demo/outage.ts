import dns from 'node:dns';
import { setTimeout as sleep } from 'node:timers/promises';
import { pinnedHostKeys, type HostState, type TunnelPool } from 'tunnelpool';
import { Apiserver } from './apiserver.js';
import { DemoNode, KUBELET_PORT, makeKey } from './node.js';
import { print, printEvents } from './timeline.js';
import { sendTraffic, type Tally } from './traffic.js';

const STORY_MS = 12_000;

/** Three nodes: one is healthy, one dies and comes back, and one hangs. Requests to all three go on. */
export async function showOutage(kubeletUrl = `http://{host}:${KUBELET_PORT}/healthz`): Promise<Tally> {
  const userKey = makeKey();
  const nodes: DemoNode[] = [];
  const [mortal, hung] = [new DemoNode('node-2', userKey, nodes), new DemoNode('node-3', userKey, nodes)];
  nodes.push(new DemoNode('node-1', userKey, nodes), mortal, hung);
  hung.hung = true;
  try {
    await Promise.all(nodes.map((node) => node.start()));
    await using apiserver = await Apiserver.start(kubeletUrl, {
      hosts: nodes.map(({ name, sshPort, hostKey }) => ({
        name,
        host: name,
        port: sshPort,
        hostKeys: pinnedHostKeys([hostKey.line]),
      })),
      // Every node's name stands for this machine.
      lookup: (_name, options, callback) => dns.lookup('127.0.0.1', options, callback),
      username: 'apiserver',
      auth: { privateKey: userKey.pem },
      // Shorter than the defaults, to fit the story into a few seconds.
      deadlines: { versionMs: 2000 },
      backoff: { maxMs: 1000 },
    });
    printEvents(apiserver.pool);
    const over = new AbortController();
    const story = tellStory(apiserver.pool, mortal, hung).finally(() => over.abort());
    const [tally] = await Promise.all([sendTraffic(apiserver, over.signal), story]);
    return tally;
  } finally {
    for (const node of nodes) node.stop();
  }
}

async function tellStory(pool: TunnelPool, mortal: DemoNode, hung: DemoNode): Promise<void> {
  const signal = AbortSignal.timeout(STORY_MS);
  const reaches = (node: DemoNode, state: HostState): Promise<void> =>
    new Promise((resolve, reject) => {
      const check = (): void => {
        if (pool.status().some((host) => host.name === node.name && host.state === state)) resolve();
      };
      pool.on('state', check);
      check();
      signal.addEventListener('abort', () => reject(new Error(`${node.name} never reached "${state}"`)));
    });

  const dieAndReturn = async (): Promise<void> => {
    await reaches(mortal, 'ready');
    await sleep(1000);
    print(mortal.name, '* sshd dies');
    mortal.killSshd();
    await sleep(2000);
    print(mortal.name, '* sshd is back');
    await mortal.startSshd();
    await reaches(mortal, 'ready');
  };

  print(hung.name, '* sshd hangs: it accepts connections and says nothing');
  await Promise.all([reaches(hung, 'backoff'), dieAndReturn()]);
}
