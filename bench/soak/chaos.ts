// The soak's faults. Each host has its own seeded schedule, so at times all of them are down at once.
import type { Relay, RelayConnection } from '../../test/fixtures/relay.js';
import type { Sshd } from '../../test/fixtures/sshd.js';
import { ignore } from '../rig/sockets.js';
import { sleep } from '../rig/time.js';
import type { Random } from './random.js';

interface Address {
  host: string;
  port: number;
}

export interface Victim {
  sshd: Sshd;
  /** Where the relay takes new connections: to `sshd`, unless a fault has put a stand-in there. */
  backend: Address;
  /** Hosts with the same keys that log in and answer pings, but refuse every open, or answer none. */
  standIns: Record<'refusing' | 'mute', Address>;
  relay: Relay;
  random: Random;
  setListed: (listed: boolean) => Promise<void>;
}

/** Causes a fault, keeps it up for as long as `lasting` takes, and mends it. */
type Fault = (victim: Victim, lasting: () => Promise<void>) => Promise<void>;

function onLink(cause: (relay: Relay, random: Random) => void): Fault {
  return async ({ relay, random }, lasting) => {
    cause(relay, random);
    await lasting();
    relay.link.delayMs = relay.link.bytesPerSecond = undefined;
    relay.resume();
  };
}

function replacedBy(standIn: keyof Victim['standIns']): Fault {
  return async ({ sshd, backend, standIns, relay }, lasting) => {
    const moveTo = ({ host, port }: Address): void => {
      Object.assign(backend, { host, port });
      relay.reset();
    };
    moveTo(standIns[standIn]);
    await lasting();
    moveTo(sshd);
  };
}

function oneTunnel(relay: Relay, random: Random): RelayConnection | undefined {
  const open = relay.connections.filter(({ isClientClosed }) => !isClientClosed);
  return open[Math.floor(random.next() * open.length)];
}

const FAULTS = {
  reset: ({ relay }) => {
    relay.reset();
    return Promise.resolve();
  },
  'black-hole': onLink((relay) => relay.blackHole()),
  nat: onLink((relay) => relay.forget()),
  'reset-one': ({ relay, random }) => {
    oneTunnel(relay, random)?.reset();
    return Promise.resolve();
  },
  'nat-one': onLink((relay, random) => oneTunnel(relay, random)?.hold()),
  stall: onLink((relay, random) => {
    relay.link.stallAt = random.pick(['version', 'handshake', 'auth']);
    relay.reset();
  }),
  'slow-link': onLink((relay, random) => {
    relay.link.delayMs = random.between(5, 150);
    relay.link.bytesPerSecond = random.between(500_000, 10_000_000);
  }),
  'corrupt-packet': ({ relay }) => {
    // Enough to fill any packet that a false length announces.
    relay.connections.findLast(({ isClientClosed }) => !isClientClosed)?.inject(Buffer.alloc(2 ** 16, 0xa5));
    return Promise.resolve();
  },
  restart: async ({ sshd }, lasting) => {
    await sshd.stop();
    await lasting();
    await sshd.start();
  },
  freeze: async ({ sshd }, lasting) => {
    sshd.freeze();
    await lasting();
    sshd.thaw();
  },
  removal: async ({ setListed }, lasting) => {
    await setListed(false);
    await lasting();
    await setListed(true);
  },
  'host-refuses': replacedBy('refusing'),
  'host-mute': replacedBy('mute'),
  'dead-uplink': onLink((relay) => relay.connections.forEach(({ up }) => up.hold())),
} satisfies Record<string, Fault>;

export type FaultName = keyof typeof FAULTS;
export const FAULT_NAMES = Object.keys(FAULTS) as FaultName[];

/** One fault of one host. The times are those of `Date.now()`, which the pool's process shares. */
export interface Episode {
  name: FaultName;
  host: string;
  from: number;
  to: number;
}

const wait = (ms: number, signal: AbortSignal): Promise<void> =>
  sleep(ms, undefined, { signal }).catch(ignore);

/** Waits out the calm before a fault, and gives false if the time for faults is over. */
async function calm(ms: number, signal: AbortSignal): Promise<boolean> {
  await wait(ms, signal);
  return !signal.aborted;
}

/** Gives the faults that it caused. */
export async function harass(
  victim: Victim,
  names: FaultName[],
  signal: AbortSignal,
  onFault: (name: string) => void,
): Promise<Episode[]> {
  const { random, relay } = victim;
  const episodes: Episode[] = [];
  while (await calm(random.between(500, 10_000), signal)) {
    const name = random.pick(names);
    // Some outlast keepalive, and most end before it.
    const ms = random.between(200, 45_000);
    onFault(`${name} on ${relay.address}`);
    const from = Date.now();
    await FAULTS[name](victim, () => wait(ms, signal));
    episodes.push({ name, host: relay.address, from, to: Date.now() });
    relay.connections = relay.connections.filter(({ isClientClosed }) => !isClientClosed);
  }
  return episodes;
}

export async function pauseNowAndThen(
  pid: number,
  random: Random,
  signal: AbortSignal,
  onFault: (name: string) => void,
): Promise<void> {
  while (await calm(random.between(5000, 60_000), signal)) {
    onFault('SIGSTOP of the pool');
    process.kill(pid, 'SIGSTOP');
    await wait(random.between(100, 5000), signal);
    process.kill(pid, 'SIGCONT');
  }
}
