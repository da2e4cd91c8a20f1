import dns from 'node:dns';
import { setTimeout as sleep } from 'node:timers/promises';
import type { HostState, TunnelPool } from 'tunnelpool';
import { startTestHost, type TestHost } from 'tunnelpool/testing';
import { Apiserver } from './apiserver.js';
import { KUBELET_PORT, startHungSshd, startKubelet } from './node.js';
import { print, printEvents } from './timeline.js';
import { sendTraffic, type Tally } from './traffic.js';

const STORY_MS = 12_000;
const NODES = ['node-1', 'node-2', 'node-3'] as const;
const [HEALTHY, MORTAL, HUNG] = NODES;

/** Three nodes: one is healthy, one dies and comes back, and one hangs. Requests to all three go on. */
export async function showOutage(kubeletUrl = `http://{host}:${KUBELET_PORT}/healthz`): Promise<Tally> {
  using kubelet = await startKubelet();
  // Each node reaches the kubelets of all three, for which this one stands.
  const targets = Object.fromEntries(NODES.map((name) => [`${name}:${KUBELET_PORT}`, kubelet.address]));
  await using healthy = await startTestHost({ targets });
  await using mortal = await startTestHost({ targets });
  using hung = await startHungSshd();
  await using apiserver = await Apiserver.start(kubeletUrl, {
    hosts: [
      { ...healthy.host, name: HEALTHY, host: HEALTHY },
      { ...mortal.host, name: MORTAL, host: MORTAL },
      { ...healthy.host, name: HUNG, host: HUNG, port: hung.address.port },
    ],
    // Every node's name stands for this machine.
    lookup: (_name, options, callback) => dns.lookup('127.0.0.1', options, callback),
    // Shorter than the defaults, to fit the story into a few seconds.
    deadlines: { versionMs: 2000 },
    backoff: { maxMs: 1000 },
  });
  printEvents(apiserver.pool);
  const over = new AbortController();
  const story = tellStory(apiserver.pool, mortal).finally(() => over.abort());
  const [tally] = await Promise.all([sendTraffic(apiserver, over.signal), story]);
  return tally;
}

async function tellStory(pool: TunnelPool, mortal: TestHost): Promise<void> {
  const signal = AbortSignal.timeout(STORY_MS);
  const reaches = (node: string, state: HostState): Promise<void> =>
    new Promise((resolve, reject) => {
      const check = (): void => {
        if (pool.status().some((host) => host.name === node && host.state === state)) resolve();
      };
      pool.on('state', check);
      check();
      signal.addEventListener('abort', () => reject(new Error(`${node} never reached "${state}"`)));
    });

  const dieAndReturn = async (): Promise<void> => {
    await reaches(MORTAL, 'ready');
    await sleep(1000);
    print(MORTAL, '* sshd dies');
    await mortal.stop();
    await sleep(2000);
    print(MORTAL, '* sshd is back');
    await mortal.start();
    await reaches(MORTAL, 'ready');
  };

  print(HUNG, '* sshd hangs: it accepts connections and says nothing');
  await Promise.all([reaches(HUNG, 'backoff'), dieAndReturn()]);
}
