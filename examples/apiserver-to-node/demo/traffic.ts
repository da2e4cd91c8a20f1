import { setTimeout as sleep } from 'node:timers/promises';
import type { Apiserver } from './apiserver.js';
import { print } from './timeline.js';

const PAUSE_MS = 50;

export interface Tally {
  succeeded: number;
  failed: number;
}

/** Asks the apiserver about every node until `signal` aborts, and prints each change in the outcome. */
export async function sendTraffic(apiserver: Apiserver, signal: AbortSignal): Promise<Tally> {
  const tally = { succeeded: 0, failed: 0 };
  const ask = async (node: string): Promise<string> => {
    const response = await fetch(apiserver.urlOf(node));
    const body = await response.text();
    tally[response.ok ? 'succeeded' : 'failed']++;
    if (!response.ok) return `request FAILED with ${response.status}: ${JSON.stringify(body.slice(0, 500))}`;
    const via = decodeURIComponent(response.headers.get('X-Via') ?? '');
    return `kubelet answers through ${via === node ? 'its own' : "another node's"} tunnel`;
  };
  await Promise.all(
    apiserver.nodes.map(async (node) => {
      let last = '';
      // The request after the signal shows the state that the run ended in.
      for (let isLast = false; !isLast;) {
        isLast = signal.aborted;
        const outcome = await ask(node);
        if (outcome !== last) print(node, outcome);
        last = outcome;
        await sleep(PAUSE_MS);
      }
    }),
  );
  return tally;
}
