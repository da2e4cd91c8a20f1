// The rows of the matrix. Each sets its scene, causes its fault, and hands `watch` what the caller does next.
import type { Link, Relay } from '../../test/fixtures/relay.js';
import type { Sshd } from '../../test/fixtures/sshd.js';
import type { Route } from '../clients/client.js';
import type { Child } from '../rig/child.js';
import { sleep } from '../rig/time.js';
import { RESUME_FOR_MS } from './outcome.js';
import type { ClientName, Outcome, Seen } from './outcome.js';
import type { Worker } from './worker.js';

export interface Scene {
  client: ClientName;
  /** Leads through `relay` to `sshd`. */
  route: Route;
  relay: Relay;
  sshd: Sshd;
  /** A port that drops every SYN. */
  deafPort: number;
  quick: boolean;
  worker: Child<Worker>;
  watch: (seen: Promise<Seen>, withoutAnswer?: string) => Promise<Outcome>;
}

export interface Fault {
  title: string;
  needsOwnSshd?: boolean;
  /** With `resume`, the socket must outlive this fault. The target is that it goes on this soon. */
  resumesWithinMs?: number;
  run(scene: Scene): Promise<Outcome>;
}

const RESTART_MS = 2000;
const OUTAGE_MS = 30_000;

/** Opens the tunnel and proves that it works, so that the fault is the only thing wrong. */
async function establish({ worker, client, route }: Scene): Promise<void> {
  await worker.call('open', client, route);
  const { kind, text } = await worker.call('request');
  if (kind !== 'ok') throw new Error(`a request before the fault gave ${text}`);
  await sleep(200);
}

function stall(title: string, stallAt: Link['stallAt']): Fault {
  return {
    title,
    run({ relay, worker, client, route, watch }) {
      relay.link.stallAt = stallAt;
      return watch(worker.call('openAndRequest', client, route));
    },
  };
}

function midDownload(
  title: string,
  fault: 'blackHole' | 'reset' | 'forget',
  resumesWithinMs?: number,
): Fault {
  return {
    title,
    resumesWithinMs,
    async run(scene) {
      await establish(scene);
      await scene.worker.call('startDownload');
      scene.relay[fault]();
      return scene.watch(scene.worker.call('finishDownload'));
    },
  };
}

function onOpenSocket(title: string, resumesWithinMs: number, cause: (scene: Scene) => void): Fault {
  return {
    title,
    resumesWithinMs,
    async run(scene) {
      await establish(scene);
      await scene.worker.call('keepSocket');
      cause(scene);
      return scene.watch(scene.worker.call('requestOnSocket'));
    },
  };
}

const faults = {
  connect: {
    title: 'stall in the TCP connect',
    run: ({ worker, client, route, deafPort, watch }) =>
      watch(worker.call('openAndRequest', client, { ...route, port: deafPort })),
  },
  version: stall('stall before the version line', 'version'),
  handshake: stall('stall in the key exchange', 'handshake'),
  auth: stall('stall in the login', 'auth'),
  open: {
    title: 'unanswered open',
    async run({ worker, client, route, deafPort, watch }) {
      await worker.call('open', client, { ...route, targetPort: deafPort });
      return watch(worker.call('request'));
    },
  },
  'hole-idle': {
    title: 'black hole when idle',
    async run(scene) {
      await establish(scene);
      scene.relay.blackHole();
      return scene.watch(scene.worker.call('request'));
    },
  },
  'hole-download': midDownload('black hole in mid-download', 'blackHole'),
  'reset-download': midDownload('reset in mid-download', 'reset', 2000),
  'nat-download': midDownload('forgotten NAT entry in mid-download', 'forget', 2000),
  'reset-socket': onOpenSocket('reset, then a request on an open socket', 1500, ({ relay }) => relay.reset()),
  'nat-socket': onOpenSocket('forgotten NAT entry, then the same', 1500, ({ relay }) => relay.forget()),
  'outage-socket': onOpenSocket(
    `the same as an outage of ${OUTAGE_MS / 1000} s begins`,
    RESUME_FOR_MS,
    ({ relay, quick }) => {
      relay.blackHole();
      setTimeout(() => relay.resume(), quick ? 200 : OUTAGE_MS);
    },
  ),
  restart: {
    title: `sshd restart, down for ${RESTART_MS / 1000} s`,
    needsOwnSshd: true,
    async run(scene) {
      await establish(scene);
      await scene.sshd.stop();
      const [outcome] = await Promise.all([
        scene.watch(scene.worker.call('requestUntilServed'), 'never served'),
        sleep(RESTART_MS).then(() => scene.sshd.start()),
      ]);
      return outcome;
    },
  },
  nat: {
    title: 'forgotten NAT entry',
    async run(scene) {
      await establish(scene);
      scene.relay.forget();
      return scene.watch(scene.worker.call('requestUntilServed'), 'never served');
    },
  },
  close: {
    title: 'close on a black hole',
    async run(scene) {
      await establish(scene);
      scene.relay.blackHole();
      return scene.watch(scene.worker.call('close'));
    },
  },
} satisfies Record<string, Fault>;

export type FaultName = keyof typeof faults;
export const FAULTS: Record<FaultName, Fault> = faults;
export const FAULT_NAMES = Object.keys(FAULTS) as FaultName[];
