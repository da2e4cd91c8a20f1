// Two network namespaces of our own, and a link between them that carries real TCP, packet by packet.
// Neither has a route to anything else.
import { type ChildProcess, execFileSync } from 'node:child_process';
import { mkdirSync } from 'node:fs';
import { join } from 'node:path';
import { killTree, spawnOwned } from '../../test/fixtures/processes.js';
import { type Program, program } from '../../test/fixtures/programs.js';
import { CACHE, ROOT } from './paths.js';

export interface Link {
  roundTripMs: number;
  megabits: number;
  /** The share of packets that is lost, each way. */
  loss?: number;
  /** The most that one connection may buffer for sending. Default: the kernel's own 4 MiB. */
  sendBufferMib?: number;
}

/** From the range that RFC 2544 sets aside for benchmarks. */
const ADDRESSES = { near: '198.18.0.1', far: '198.18.0.2' };
const DEVICE = 'bench0';
/** A faster link needs the kernel's 64 KiB packets. On a slower one they would make the queue and the loss coarse. */
const OFFLOAD_FROM_MEGABITS = 1000;
const MTU = 1500;

/** Resolves at the child's first output, and rejects with its complaint if it ends before. */
function started(child: ChildProcess): Promise<ChildProcess> {
  let stderr = '';
  child.stderr?.on('data', (chunk: Buffer) => (stderr += chunk.toString()));
  return new Promise((resolve, reject) => {
    child.stdout?.once('data', () => resolve(child));
    child.on('error', reject).on('close', () => reject(new Error(stderr.trim())));
  });
}

export class Namespace {
  readonly address: string;
  readonly pid: string;
  /** Put it before a command to run that here. */
  readonly prefix: string[];

  private constructor(address: string, pid: string) {
    this.address = address;
    this.pid = pid;
    this.prefix = ['nsenter', `--net=${this.path}`];
  }

  /** It lasts as long as this process. */
  static async create(address: string): Promise<Namespace> {
    const holder = await started(spawnOwned('unshare', ['--net', 'sh', '-c', 'echo && exec cat']));
    return new Namespace(address, String(holder.pid));
  }

  get path(): string {
    return `/proc/${this.pid}/ns/net`;
  }

  run({ path, env }: Program, line: string): void {
    const [nsenter = '', ...flags] = this.prefix;
    execFileSync(nsenter, [...flags, path, ...line.split(' ')], {
      env: { ...process.env, ...env },
      stdio: 'pipe',
    });
  }

  setTcp(name: string, value: string): void {
    const [nsenter = '', ...flags] = this.prefix;
    execFileSync(nsenter, [...flags, 'tee', `/proc/sys/net/ipv4/tcp_${name}`], {
      input: value,
      stdio: 'pipe',
    });
  }
}

export interface Network {
  /** The client's side, and that of sshd and the target. */
  near: Namespace;
  far: Namespace;
  method: 'netem' | 'tun';
  /** Replaces the link, with whatever is on it. */
  shape(link: Link): Promise<void>;
}

function hasNetem(namespace: Namespace, tc: Program): boolean {
  try {
    namespace.run(tc, 'qdisc add dev lo root netem delay 1ms');
  } catch {
    return false;
  }
  namespace.run(tc, 'qdisc del dev lo root');
  return true;
}

function shapeWithNetem(sides: Namespace[], ip: Program, tc: Program): Network['shape'] {
  return ({ roundTripMs, megabits, loss = 0 }) => {
    const segments = megabits >= OFFLOAD_FROM_MEGABITS ? 8 : 1;
    // netem's limit counts the packets that it delays too.
    const limit = Math.ceil((megabits * 125 * roundTripMs * 1.5) / (MTU * segments));
    const shape = `delay ${roundTripMs / 2}ms rate ${megabits}mbit loss ${loss * 100}% limit ${limit}`;
    for (const side of sides) {
      side.run(ip, `link set ${DEVICE} gso_max_segs ${segments}`);
      side.run(tc, `qdisc replace dev ${DEVICE} root netem ${shape}`);
    }
    return Promise.resolve();
  };
}

function shapeWithTun(sides: Namespace[]): Network['shape'] {
  mkdirSync(CACHE, { recursive: true });
  const built = join(CACHE, 'link');
  execFileSync('cc', ['-O2', '-Wall', '-Wextra', '-o', built, join(ROOT, 'bench/rig/link.c')]);
  let running: ChildProcess | undefined;
  return async ({ roundTripMs, megabits, loss = 0 }) => {
    if (running) await killTree(running);
    const shape = [roundTripMs, megabits, loss, Number(megabits >= OFFLOAD_FROM_MEGABITS)].map(String);
    running = await started(spawnOwned(built, [DEVICE, ...sides.map(({ path }) => path), ...shape]));
  };
}

/** Rejects if this process may not make network namespaces, or the kernel has neither netem nor tun. */
export async function startNetwork(): Promise<Network> {
  const [near, far] = [await Namespace.create(ADDRESSES.near), await Namespace.create(ADDRESSES.far)];
  const [ip, tc] = [await program('ip', 'iproute2'), await program('tc', 'iproute2')];
  const sides = [near, far];
  const method = hasNetem(near, tc) ? 'netem' : 'tun';
  if (method === 'netem') near.run(ip, `link add ${DEVICE} type veth peer name ${DEVICE} netns ${far.pid}`);
  for (const side of sides) {
    if (method === 'tun') side.run(ip, `tuntap add ${DEVICE} mode tun vnet_hdr`);
    side.run(ip, 'link set lo up');
    side.run(ip, `link set ${DEVICE} txqueuelen 10000 up`);
    side.run(ip, `address add ${side.address}/32 dev ${DEVICE}`);
    // cubic is Linux's default, which the machine may have changed.
    side.run(ip, `route add ${(side === near ? far : near).address} dev ${DEVICE} congctl cubic`);
    // Otherwise one sample's losses would slow the start of the next.
    side.setTcp('no_metrics_save', '1');
  }
  const shapeLink = method === 'netem' ? shapeWithNetem(sides, ip, tc) : shapeWithTun(sides);
  const shape = (link: Link): Promise<void> => {
    for (const side of sides) side.setTcp('wmem', `4096 16384 ${(link.sendBufferMib ?? 4) * 2 ** 20}`);
    return shapeLink(link);
  };
  await shape({ roundTripMs: 1, megabits: 100 });
  return { near, far, method, shape };
}
