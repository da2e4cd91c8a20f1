// Plays one history against the real pool, and checks after every step what must always hold.
import assert from 'node:assert/strict';
import { Pool } from '../../../dist/pool/pool.js';
import { insecureAcceptAnyHostKey } from 'tunnelpool';
import { PORTS, STUCK_MS, withFakeTime, World } from './world.js';

export const NAMES = ['a', 'b', 'c'];
const HEDGE_MS = 100;
const DRAIN_MS = 400;
/** After a drain, a silent host has this long to confirm what was written. */
const CONFIRM_MS = 540;
const DIAL_MS = 4000;
/** A deadline in run time waits one more turn for I/O. */
const MOMENT_MS = 2;
const REPLACED_MS = 600;
const WAITING_DIALS = 3;
const IDLE_MS = 1500;
/** The longest wait after an extra attempt has failed. */
const EXTRA_WAIT_MS = 900_000;
/** The longest wait after new tunnels have fallen silent too. */
const UNRESPONSIVE_MS = 31_000;
/** An address, since a name that is being looked up would excuse a silence. Nothing is sent to it. */
const TARGET = '192.0.2.1';
const ZEROS = Buffer.alloc(7 * 2 ** 20);
/** A dial may meet every other host's silence, twice, and be left unanswered by it, before it finds the good one. */
const RACE_MS = (NAMES.length - 1) * (2 * 3 + 6) * HEDGE_MS;
/** From a write to its echo or its socket's error, while the host takes new tunnels. Keepalive would take 5 s. */
const WRITE_MS = 2 * HEDGE_MS + REPLACED_MS;

const FULL_BUDGET = { spareBytes: 256 * 2 ** 20, openingSpareBytes: 128 * 2 ** 20 };

const LEGAL = {
  connecting: ['ready', 'backoff', 'draining', 'closed'],
  ready: ['backoff', 'draining'],
  backoff: ['connecting', 'draining', 'closed'],
  draining: ['backoff', 'closed'],
  closed: [],
};

class Run {
  world = new World();
  dials = [];
  sockets = new Set();
  /** The port of each wanted host. */
  wanted = new Map();
  /** When each name was last removed or replaced, and last failed a probe. */
  removedAt = new Map();
  probeFailedAt = new Map();
  probes = new Map();
  /** The states of all supervisors of a name that have not closed. */
  states = new Map(NAMES.map((name) => [name, []]));
  goodSince = new Map();
  /** When each name last had a fault of any kind, and when each socket had its oldest write with no echo yet. */
  troubledAt = new Map();
  writtenAt = new Map();
  reconnects = new Set();
  everDown = new Set();
  /** The name of a host for each time that its tunnels were harmed. */
  faulted = [];
  everSick = new Set();
  uploaded = false;
  dialEvents = 0;
  /** What was found wrong inside a callback, where a throw would not reach the test. */
  broken = [];
  closing;

  constructor(setup, seen) {
    this.setup = setup;
    this.seen = seen;
    const options = {
      hosts: [],
      username: 'user',
      auth: { password: 'unused' },
      hostKeys: insecureAcceptAnyHostKey(),
      hedgeMs: HEDGE_MS,
      drainMs: DRAIN_MS,
      deadlines: { dialMs: DIAL_MS },
      keepalive: { intervalMs: 3000, timeoutMs: 2000, replacedMs: REPLACED_MS },
      backoff: { initialMs: 50, maxMs: 1000, resetAfterMs: 1000 },
      limits: { socketsPerHost: setup.socketsPerHost, waitingDials: WAITING_DIALS },
      tunnels: { ...setup.tunnels, idleMs: IDLE_MS },
      healthCheck: setup.probes
        ? { probe: this.probe, intervalMs: 500, timeoutMs: 300, failures: 2 }
        : undefined,
    };
    this.pool = new Pool(options, this.world.openTunnel);
    this.pool.on('dial', () => this.dialEvents++).on('state', (event) => this.onState(event));
    this.world.onEnd = (connection) => this.onEnd(connection);
  }

  expect(condition, what) {
    if (!condition) this.broken.push(`${what} (at ${Date.now()} ms)`);
  }

  probe = ({ host }) => {
    const mode = this.probes.get(host) ?? 'pass';
    if (mode === 'pass') return Promise.resolve();
    this.probeFailedAt.set(host, Date.now());
    // A late probe ignores its signal, and ends when the test says so.
    return mode === 'fail'
      ? Promise.reject(new Error('ill'))
      : new Promise((...settle) => this.late.push(settle));
  };
  late = [];

  onState({ host, from, to, error }) {
    const states = this.states.get(host);
    this.expect(states.includes(from) && LEGAL[from].includes(to), `${host} went from ${from} to ${to}`);
    states.splice(states.indexOf(from), 1, ...(to === 'closed' ? [] : [to]));
    this.expect(to !== 'backoff' || error, `${host} backed off without a cause`);
    this.goodSince.delete(host);
    this.seen.add(`${from} -> ${to}`);
  }

  onEnd({ host, faulted, channels, closedChannelAt }) {
    if (channels.size > 0 || closedChannelAt >= Date.now() - 1) this.lastCutAt = Date.now();
    const recently = (times) =>
      Date.now() - (times.get(host) ?? -Infinity) <= DRAIN_MS + CONFIRM_MS + 300 + MOMENT_MS;
    const others = this.world.on(host);
    const spare =
      others.some((other) => other.faulted) ||
      (channels.size === 0 && others.length >= (this.everSick.has(host) ? 1 : this.setup.tunnels.min));
    if (
      spare &&
      !this.everSick.has(host) &&
      !this.troubledAt.has(host) &&
      !this.removedAt.has(host) &&
      !this.closing
    )
      this.seen.add('closed an idle tunnel');
    const excused =
      faulted ||
      spare ||
      [...this.reconnects].some(({ name }) => name === host) ||
      this.closing ||
      recently(this.removedAt) ||
      recently(this.probeFailedAt);
    this.expect(excused, `an innocent tunnel to ${host} was closed`);
  }

  update(hosts) {
    if (this.closing) return assert.throws(() => this.pool.update([]), { reason: 'closed' });
    const next = new Map(hosts.map(({ name, port }) => [name, port]));
    for (const name of NAMES.filter((each) => next.get(each) !== this.wanted.get(each))) {
      if (this.wanted.has(name)) this.removedAt.set(name, Date.now());
      if (next.has(name)) this.states.get(name).push('connecting');
    }
    this.wanted = next;
    this.pool.update([...next].map(([name, port]) => ({ host: name, name, port })));
  }

  dial({ pin, target, timeoutMs }) {
    const controller = new AbortController();
    const dial = {
      pin,
      target,
      controller,
      startedAt: Date.now(),
      dueAt: Date.now() + (timeoutMs ?? DIAL_MS),
    };
    // One tick is too short for the pool to have heard that a silent tunnel speaks again.
    const good = [...this.goodSince].filter(([, since]) => since < Date.now() - 10);
    const hadGoodHost = () => good.some(([name, since]) => this.goodSince.get(name) === since);
    // One that is shed from a full queue fails with its refusal too. A replaced host counts as another that refuses.
    const isExcused = () =>
      this.dials.filter(({ outcome }) => !outcome).length >= WAITING_DIALS ||
      [...this.removedAt.values()].some((at) => at >= dial.startedAt);
    dial.counted = !this.closing;
    this.dials.push(dial);
    const dialer = pin ? this.pool.host(pin) : this.pool;
    const settle = (outcome) => {
      dial.outcome = outcome;
      this.seen.add(`dial: ${outcome}`);
      this.expect(Date.now() <= dial.dueAt + MOMENT_MS, 'a dial ended late');
    };
    dialer.dial({ host: TARGET, port: PORTS[target] }, { signal: controller.signal, timeoutMs }).then(
      (socket) => {
        settle('socket');
        this.expect(!pin || socket.via === pin, 'a pinned dial went elsewhere');
        this.sockets.add(socket);
        socket.on('error', () => this.writtenAt.has(socket) && this.seen.add('write: error'));
        socket.on('close', () => (this.sockets.delete(socket), this.writtenAt.delete(socket)));
        socket.on('data', () => (this.writtenAt.delete(socket), this.seen.add('write: echo')));
        if (this.pool.status().some(({ lastError }) => /goes last/.test(lastError?.message)))
          this.seen.add('goes last');
        socket
          .on('end', () => this.expect(false, 'a socket ended, although no target ever sent an EOF'))
          .resume();
      },
      (error) => {
        settle(error === controller.signal.reason ? 'aborted' : error.reason);
        const early = Date.now() < dial.dueAt;
        if (dial.outcome === 'no-host')
          this.expect(!early || !error.retryable, 'a dial gave up on an outage');
        else if (dial.outcome === 'timeout') this.expect(!early, 'a dial timed out early');
        else if (dial.outcome === 'closed') this.expect(this.closing, 'a dial was closed in an open pool');
        else if (dial.outcome === 'target-unreachable') this.expect(target === 'refusing', 'a false refusal');
        else if (error.phase === 'channel' && ['target-prohibited', 'overloaded'].includes(dial.outcome))
          this.expect(
            pin || target !== 'open' || !early || !hadGoodHost() || isExcused(),
            'a sick host failed a dial that a good one could carry',
          );
        else this.expect(['aborted', 'overloaded'].includes(dial.outcome), `a dial failed with ${error}`);
      },
    );
  }

  reconnect(name) {
    const old = this.world.on(name);
    const call = { name };
    this.reconnects.add(call);
    const settle = (outcome) => {
      this.reconnects.delete(call);
      this.seen.add(`reconnect: ${outcome}`);
    };
    this.pool.reconnect(name).then(
      () => {
        settle('done');
        // A host that an update has removed drains by itself.
        const left = !this.removedAt.has(name) && old.some(({ state }) => state !== 'ended');
        this.expect(!left, 'a tunnel outlived a reconnect');
      },
      (error) => settle(error.reason),
    );
  }

  write(socket, data = 'x') {
    if (!socket?.writable) return;
    if (!this.writtenAt.has(socket)) this.writtenAt.set(socket, Date.now());
    socket.write(data);
  }

  /** Enough, and for long enough, to count as bulk traffic on the world's short link. */
  async upload(socket, clock) {
    if (!socket) return;
    this.uploaded = true;
    for (const [mib, waitMs] of [
      [7, 1],
      [1, 110],
      [1, 1],
    ]) {
      this.write(socket, ZEROS.subarray(0, mib * 2 ** 20));
      await this.wait(waitMs, clock);
    }
  }

  close(drainMs) {
    const closing = (this.closing = {
      dueAt: Math.min(this.closing?.dueAt ?? Infinity, Date.now() + drainMs + CONFIRM_MS),
    });
    this.pool
      .close({ drainMs })
      .catch((error) => this.expect(error.reason === 'lost' && this.troubledAt.size > 0, `close: ${error}`))
      .then(() => (closing.done = true));
  }

  async step(step, clock) {
    const pick = (items) => [...items][step.index % Math.max(1, [...items].length)];
    if (step.do === 'update') this.update(step.hosts);
    if (step.do === 'dial') this.dial(step);
    if (step.do === 'abort') pick(this.dials.filter((dial) => !dial.outcome))?.controller.abort();
    if (step.do === 'hang up') pick(this.sockets)?.destroy();
    if (step.do === 'mode') this.world.modes.set(step.name, step.mode);
    if (step.do === 'fault') for (const connection of this.world.on(step.name)) connection[step.fault]();
    if (step.do === 'fault one') pick(this.world.on(step.name))?.[step.fault]();
    if (step.do.startsWith('fault')) this.goodSince.delete(step.name);
    if (step.do.startsWith('fault') && step.fault !== 'speak') this.faulted.push(step.name);
    if (step.do === 'mode' && step.mode !== 'up') this.everDown.add(step.name);
    if (step.do === 'sicken') this.world.sicknesses.set(step.name, step.sickness);
    if (step.do === 'sicken') this.everSick.add(step.name);
    if (step.do === 'sicken') this.goodSince.delete(step.name);
    if (step.do === 'write') this.write(pick(this.sockets));
    if (step.do === 'upload') await this.upload(pick(this.sockets), clock);
    if (['mode', 'fault', 'fault one', 'probe'].includes(step.do)) this.troubledAt.set(step.name, Date.now());
    if (step.do === 'probe') this.probes.set(step.name, step.mode);
    if (step.do === 'late probes end')
      for (const settle of this.late.splice(0)) settle[step.index % 2](new Error('late'));
    if (step.do === 'reconnect') this.reconnect(step.name);
    if (step.do === 'close') this.close(step.drainMs);
    // With no wait, the next step comes in the same tick.
    if (step.waitMs !== undefined) await this.wait(step.waitMs, clock);
  }

  async wait(ms, clock) {
    await clock.tickAsync(ms);
    await clock.tickAsync(1);
    this.check();
  }

  check() {
    assert.deepEqual(this.broken, []);
    const now = Date.now();
    const statuses = this.pool.status();
    const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
    const channels = sum([...this.world.connections].map((connection) => connection.channels.size));
    assert.ok(channels <= this.sockets.size, 'a channel has no socket');
    // The sockets of a lost tunnel fail one turn later.
    const cutAt = [this.lastCutAt, ...[...this.world.connections].map((each) => each.closedChannelAt)];
    assert.ok(
      channels === this.sockets.size || cutAt.some((at) => at >= now - 1),
      'a socket outlived its channel',
    );
    assert.equal(sum(statuses.map(({ sockets }) => sockets)), channels, 'status counts the sockets');
    for (const { name, state, sockets, tunnels } of statuses) {
      assert.ok(sockets <= this.setup.socketsPerHost, 'a host is over its limit');
      assert.equal(tunnels > 0, state === 'ready', 'a host is ready while it has a tunnel');
      assert.ok(tunnels <= Math.min(this.setup.tunnels.max, this.world.on(name).length), 'too many tunnels');
      if (tunnels <= this.setup.tunnels.min) continue;
      assert.ok(this.uploaded || this.everSick.has(name), 'light traffic opened a tunnel');
      this.seen.add('grew past min');
    }

    for (const name of NAMES) {
      const [connections, attempts] = [
        this.world.on(name),
        [...this.world.attempts].filter(({ host }) => host === name),
      ];
      assert.ok(
        attempts.length <= (this.wanted.has(name) && !this.closing ? 1 : 0),
        `a stray attempt to ${name}`,
      );
      const gone = !this.wanted.has(name) && now > (this.removedAt.get(name) ?? 0) + DRAIN_MS + CONFIRM_MS;
      assert.ok(
        !gone || connections.length + this.states.get(name).length === 0,
        `${name} outlived its removal`,
      );
      const ready = statuses.some((status) => status.name === name && status.state === 'ready');
      const sick = (this.world.sicknesses.get(name) ?? 'well') !== 'well';
      if (!ready || sick || connections.some(({ state }) => state !== 'up')) this.goodSince.delete(name);
      else if (!this.goodSince.has(name)) this.goodSince.set(name, now);
    }

    for (const [{ via }, writtenAt] of this.writtenAt) {
      if ((this.world.modes.get(via) ?? 'up') !== 'up' || this.closing) continue;
      // An attempt that was stuck, or refused, may hold up the next.
      const failedAgain = this.faulted.filter((name) => name === via).length > 1;
      const retryMs = this.everDown.has(via) || failedAgain ? UNRESPONSIVE_MS + STUCK_MS : 0;
      const since = Math.max(writtenAt, (this.troubledAt.get(via) ?? 0) + retryMs);
      // Behind an upload a ping gets keepalive's time, and a host's other tunnels are tested before they are replaced.
      const limitMs = WRITE_MS + (this.uploaded ? 2000 : 0) + (this.setup.tunnels.max > 1 ? HEDGE_MS : 0);
      assert.ok(now - since <= limitMs, 'a write hangs although its host takes new tunnels');
    }

    const pending = this.dials.filter((dial) => !dial.outcome);
    assert.equal(
      this.dialEvents,
      this.dials.filter((dial) => dial.outcome && dial.counted).length,
      'one event a dial',
    );
    for (const { pin, target, startedAt, dueAt } of pending) {
      assert.ok(now <= dueAt + MOMENT_MS && !this.closing, 'a dial hangs');
      if (target !== 'open' || pin || this.setup.socketsPerHost < 100) continue;
      const couldSince = Math.max(startedAt, Math.min(...this.goodSince.values()));
      assert.ok(!(now - couldSince > RACE_MS), 'a dial waits although a good host is there');
    }
    assert.ok(!this.closing || this.closing.done || now <= this.closing.dueAt + MOMENT_MS, 'close hangs');
  }

  /** Once the world is well again, so is the pool. */
  async recover(clock) {
    this.world.modes.clear();
    this.world.sicknesses.clear();
    this.probes.clear();
    for (const connection of this.world.connections) connection.speak();
    await this.wait(UNRESPONSIVE_MS + STUCK_MS, clock);
    for (const socket of this.sockets) socket.destroy();
    // The host confirms the close of a socket that has written.
    await this.wait(10, clock);
    const states = Object.fromEntries(this.pool.status().map(({ name, state }) => [name, state]));
    assert.equal(this.reconnects.size, 0, 'a reconnect hangs');
    assert.deepEqual(states, Object.fromEntries([...this.wanted.keys()].map((name) => [name, 'ready'])));
    const settled = () =>
      [...this.wanted.keys()].every((name) => this.world.on(name).length === this.setup.tunnels.min);
    for (let leftMs = EXTRA_WAIT_MS; !settled() && leftMs > 0; leftMs -= 2 * IDLE_MS)
      await this.wait(2 * IDLE_MS, clock);
    assert.ok(settled(), 'each host is back at tunnels.min');
    assert.equal(
      this.world.connections.size,
      this.wanted.size * this.setup.tunnels.min,
      'no other has a tunnel',
    );

    const first = this.dials.length;
    const slots = Math.min(2, this.setup.socketsPerHost);
    for (const pin of this.wanted.keys()) for (let i = 0; i < slots; i++) this.dial({ pin, target: 'open' });
    await this.wait(20, clock);
    for (const { outcome } of this.dials.slice(first)) assert.equal(outcome, 'socket', 'a slot has leaked');
  }
}

/** Throws at the first thing that is wrong. `seen` gains the outcomes and transitions that occurred. */
export async function play(setup, steps, seen) {
  await withFakeTime(setup.seed, async (clock) => {
    const run = new Run(setup, seen);
    await run.step({ do: 'update', hosts: setup.hosts, waitMs: setup.waitMs }, clock);
    for (const step of steps) await run.step(step, clock);
    if (!run.closing) await run.recover(clock);
    run.close(DRAIN_MS);
    await run.wait(DRAIN_MS + CONFIRM_MS + MOMENT_MS, clock);

    assert.ok(run.closing.done);
    const left = {
      timers: clock.countTimers(),
      tunnels: run.world.connections.size,
      sockets: run.sockets.size,
      reconnects: run.reconnects.size,
    };
    assert.deepEqual(left, { timers: 0, tunnels: 0, sockets: 0, reconnects: 0 });
    const { spareBytes, openingSpareBytes } = run.world.windows ?? FULL_BUDGET;
    assert.deepEqual({ spareBytes, openingSpareBytes }, FULL_BUDGET, 'every window is given back');
    assert.deepEqual([...run.states.values()].flat(), [], 'every host has closed');
  });
}
