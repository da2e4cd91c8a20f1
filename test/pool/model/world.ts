// Hosts in memory, for the real pool and the real tunnel to run on. Everything takes a little fake time.
import FakeTimers from '@sinonjs/fake-timers';
import { TunnelError } from '../../../dist/core/errors.js';
import { SshTunnel } from '../../../dist/ssh/tunnel.js';

const LATENCY_MS = 5;
export const STUCK_MS = 2000;
export const SLOW_TARGET_MS = 1500;
/** A target's port says how it answers. */
export const PORTS = { open: 1, refusing: 2, slow: 3, never: 4, reading: 5 };

/** A host stands still for `LOOKUP_MS` when it is asked for this name. */
export const HANGING_NAME = 'hanging.test';
const LOOKUP_MS = 12_000;

/** What one tunnel to a cramped host holds. */
const CRAMPED_CHANNELS = 1;

const REFUSALS = { forbidding: 1, full: 4 };

class MemoryConnection {
  congested = false;
  state = 'up';
  /** Whether the world ever harmed it. */
  faulted = false;
  pings = 0;
  ignoresPings = false;
  channels = new Set();
  /** The hosts that it was asked to reach. */
  targets = new Set();
  /** The channels that it holds, and those that it is about to confirm. */
  #descriptors = 0;
  #events;
  #held = [];
  #timers = new Set();

  constructor(host, sickness, onEnd) {
    this.host = host;
    this.sickness = sickness;
    this.onEnd = onEnd;
  }

  attach(events) {
    this.#events = events;
  }

  #send(message, ms = LATENCY_MS) {
    if (this.state === 'ended') return;
    const timer = setTimeout(() => {
      this.#timers.delete(timer);
      if (this.state === 'silent') return void this.#held.push(message);
      this.#events.heard(64);
      if (this.state !== 'ended') message();
    }, ms);
    this.#timers.add(timer);
  }

  ping(replied) {
    this.pings++;
    if (!this.ignoresPings) this.#send(replied);
  }

  open({ host, port, path }, _windowBytes, answered) {
    if (path) return this.#send(() => answered({ code: 3, description: 'unknown kind' }));
    this.targets.add(host);
    const sickness = this.sickness();
    if (host === HANGING_NAME) this.hold(LOOKUP_MS);
    if (port === PORTS.never || sickness === 'mute') return;
    const cramped = sickness === 'cramped' && this.#descriptors >= CRAMPED_CHANNELS;
    const code = REFUSALS[cramped ? 'full' : sickness] ?? (port === PORTS.refusing ? 2 : undefined);
    if (code) return this.#send(() => answered({ code, description: 'refused' }));
    this.#descriptors++;
    const confirm = () => {
      let events;
      const channel = {
        listen: (given) => (events = given),
        // A target answers each write with one byte, unless it only reads.
        write: (chunk) => {
          if (port === PORTS.reading) return chunk.length;
          this.#send(
            () => (events.hostSent(Buffer.from(chunk.subarray(0, 1))), events.hostGranted(chunk.length)),
          );
          return chunk.length;
        },
        grant() {},
        // No socket here ends its writing, so this is the start of a close that waits for an upload.
        eof: () => this.channels.delete(channel),
        close: () => {
          this.#descriptors--;
          this.closedChannelAt = Date.now();
          this.channels.delete(channel);
          this.#send(() => events.hostClosed());
        },
      };
      this.channels.add(channel);
      answered(channel);
    };
    this.#send(confirm, port === PORTS.slow ? SLOW_TARGET_MS : LATENCY_MS);
  }

  silence() {
    this.faulted = true;
    this.state = 'silent';
  }

  hold(ms) {
    this.silence();
    this.#timers.add(setTimeout(() => this.speak(), ms));
  }

  speak() {
    this.state = 'up';
    for (const message of this.#held.splice(0)) this.#send(message, 0);
  }

  reset() {
    this.faulted = true;
    this.destroy();
    this.#events.failed({ kind: 'hangup', message: 'reset' });
  }

  destroy() {
    if (this.state === 'ended') return;
    this.state = 'ended';
    this.#timers.forEach(clearTimeout);
    this.onEnd(this);
  }

  async end() {
    this.destroy();
  }
}

export class World {
  connections = new Set();
  attempts = new Set();
  /** By host name: 'up' (the default), 'down', 'stuck' or 'denying'. */
  modes = new Map();
  /** By host name, for a host that lets us in: 'well' (the default), 'forbidding', 'full', 'cramped' or 'mute' (pings, and no open). */
  sicknesses = new Map();
  serverVersion = 'SSH-2.0-memory';
  onLogin = (connection) => connection;
  onEnd = (connection) => connection;
  onAttempt = (settings) => settings;
  onFailure = (settings, error) => error;

  on(host) {
    return [...this.connections].filter((connection) => connection.host === host);
  }

  openTunnel = (settings, { resources, signal }) =>
    new Promise((resolve, reject) => {
      signal.throwIfAborted();
      this.windows = resources.windows;
      const host = settings.name;
      const mode = this.modes.get(host) ?? 'up';
      const attempt = { host };
      this.onAttempt(settings);
      const end = (settle) => () => {
        clearTimeout(timer);
        signal.removeEventListener('abort', aborted);
        this.attempts.delete(attempt);
        settle();
      };
      const finished = end(() => {
        const reason = { down: 'unreachable', stuck: 'timeout', denying: 'auth' }[mode];
        if (reason)
          return reject(this.onFailure(settings, new TunnelError(reason, `${host}: ${mode}`, { host })));
        const connection = new MemoryConnection(
          host,
          () => this.sicknesses.get(host),
          () => {
            this.connections.delete(connection);
            this.onEnd(connection);
          },
        );
        connection.settings = settings;
        this.connections.add(connection);
        this.onLogin(connection);
        resolve(
          new SshTunnel(
            connection,
            settings,
            resources,
            {
              serverVersion: this.serverVersion,
              phasesMs: { handshake: 10, auth: 10 },
            },
            { loginNeededPerson: false, hostKeys: [] },
          ),
        );
      });
      const aborted = end(() => reject(signal.reason));
      const timer = setTimeout(finished, mode === 'stuck' ? STUCK_MS : 4 * LATENCY_MS);
      signal.addEventListener('abort', aborted);
      this.attempts.add(attempt);
    });
}

/** Runs `work` on a fake clock, and with a seeded `Math.random`. */
export async function withFakeTime(seed, work) {
  const timers = ['Timeout', 'Interval', 'Immediate'].flatMap((kind) => [`set${kind}`, `clear${kind}`]);
  const clock = FakeTimers.install({ toFake: [...timers, 'Date', 'performance'] });
  const random = Math.random;
  let state = seed;
  Math.random = () => (state = (state * 48271) % 0x7fffffff) / 0x7fffffff;
  try {
    await work(clock);
  } finally {
    Math.random = random;
    clock.uninstall();
  }
}
