// Plays one history against the real on-demand pool, and checks after every step what must always hold.
import assert from 'node:assert/strict';
import { insecureAcceptAnyHostKey } from 'tunnelpool';
import { TenantPool } from '../../../dist/pool/on-demand/on-demand-pool.js';
import { digestOfAuth } from '../../../dist/trust/credentials/auth-digest.js';
import { PORTS, STUCK_MS, withFakeTime, World } from './world.js';

export const KEYS = ['a', 'b', 'c', 'd'];
const DRAIN_MS = 400;
const DIAL_MS = 4000;
const IDLE_MS = 1500;
const REFUSAL_MS = 5000;
/** A deadline in run time waits one more turn for I/O. */
const MOMENT_MS = 2;
/** A few attempts and opens, each of which may have to wait for the one before. */
const PROMPT_MS = 200;

const loginOf = ({ port, authDigest }) => `${port} ${authDigest}`;

class Run {
  world = new World();
  dials = [];
  sockets = new Set();
  /** By key: the login that was last refused, and when. */
  refusals = new Map();
  /** By key: the login of its latest call, and when it last had a call. */
  logins = new Map();
  calledAt = new Map();
  /** Keys whose host has ever had a fault. */
  troubled = new Set();
  /** Since when a place has been free or idle. */
  roomSince = 0;
  broken = [];
  closed = false;

  constructor(setup, seen) {
    this.setup = setup;
    this.seen = seen;
    this.pool = new TenantPool(
      {
        maxHosts: setup.maxHosts,
        idleMs: IDLE_MS,
        username: 'user',
        hostKeys: insecureAcceptAnyHostKey(),
        hedgeMs: 100,
        drainMs: DRAIN_MS,
        deadlines: { dialMs: DIAL_MS },
        keepalive: { intervalMs: 3000, timeoutMs: 2000, replacedMs: 600 },
        backoff: { initialMs: 50, maxMs: 1000 },
        tunnels: { min: setup.minTunnels },
      },
      this.world.openTunnel,
    );
    // Only a host that has no tunnel is held to the rules of retries.
    const isDown = (key) => this.world.on(key).length === 0;
    this.world.onFailure = (settings, error) => {
      const refused = error.reason === 'auth' && isDown(settings.name);
      if (refused) this.refusals.set(settings.name, { login: loginOf(settings), at: Date.now() });
      return error;
    };
    this.world.onAttempt = (settings) => {
      const key = settings.name;
      const refusal = this.refusals.get(key);
      if (refusal?.login === loginOf(settings)) {
        this.expect(
          this.calledAt.get(key) >= refusal.at + REFUSAL_MS,
          'a refused login was sent again too soon',
        );
        this.seen.add('tried again after a refusal');
      }
      this.refusals.delete(key);
      // The pacer starts an attempt a turn after the call, which may have been aborted since.
      const wanted = this.dials.some(
        (dial) => dial.key === key && (dial.endedAt ?? Infinity) >= Date.now() - 2,
      );
      this.expect(wanted || !isDown(key), 'an attempt that no call wants');
    };
  }

  expect(condition, what) {
    if (!condition) this.broken.push(`${what} (at ${Date.now()} ms)`);
  }

  dial({ key, port = 22, password = 'one', target = 'open', timeoutMs }) {
    const controller = new AbortController();
    const dial = {
      key,
      login: loginOf({ port, authDigest: digestOfAuth({ password }) }),
      target,
      controller,
      startedAt: Date.now(),
      dueAt: Date.now() + (timeoutMs ?? DIAL_MS),
    };
    const index = this.dials.push(dial) - 1;
    this.calledAt.set(key, Date.now());
    if (this.logins.get(key) !== port + password) this.refusals.delete(key);
    this.logins.set(key, port + password);
    const settle = (outcome) => {
      Object.assign(dial, { outcome, endedAt: Date.now() });
      this.seen.add(`dial: ${outcome}`);
      this.expect(Date.now() <= dial.dueAt + MOMENT_MS, 'a dial ended late');
    };
    // All keys name one server, so nothing but the key keeps them apart.
    const remote = this.pool.host(key, { host: 'bastion', port, auth: { password } });
    // The target's name tells the host whose dial it is.
    remote.dial({ host: `${index}`, port: PORTS[target] }, { signal: controller.signal, timeoutMs }).then(
      (socket) => {
        settle('socket');
        this.expect(socket.via === key, "a socket names another key's host");
        this.sockets.add(socket);
        socket.on('error', (error) => {
          this.expect(dial.evicted || this.troubled.has(key), `an innocent socket was cut: ${error}`);
        });
        socket.on('close', () => this.sockets.delete(socket)).resume();
      },
      (error) => {
        settle(error === controller.signal.reason ? 'aborted' : error.reason);
        if (/maxHosts/.test(error.message)) this.seen.add('no place');
        const early = Date.now() < dial.dueAt;
        const excuses = {
          aborted: true,
          closed: dial.evicted,
          'target-unreachable': target === 'refusing',
          auth: this.troubled.has(key),
          timeout: !early,
          unreachable: !early && this.troubled.has(key),
          lost: !early && this.troubled.has(key),
        };
        this.expect(excuses[dial.outcome], `a dial failed with ${error}`);
        this.expect(dial.outcome === 'aborted' || this.closed || error.host === key, "another key's error");
      },
    );
  }

  evict(key, drainMs) {
    for (const dial of this.dials) if (dial.key === key) dial.evicted = true;
    this.refusals.delete(key);
    const old = this.world.on(key);
    this.pool.evict(key, { drainMs }).then(() => {
      this.expect(
        old.every(({ state }) => state === 'ended'),
        'a tunnel outlived its eviction',
      );
      if (old.length > 0) this.seen.add('evicted');
    });
  }

  async step(step, clock) {
    const pick = (items) => [...items][step.index % Math.max(1, [...items].length)];
    if (step.do === 'dial') this.dial(step);
    if (step.do === 'abort') pick(this.dials.filter((dial) => !dial.outcome))?.controller.abort();
    if (step.do === 'hang up') pick(this.sockets)?.destroy();
    if (step.do === 'evict') this.evict(step.key, step.drainMs);
    if (step.do === 'mode') this.world.modes.set(step.key, step.mode);
    if (step.do === 'fault') for (const connection of this.world.on(step.key)) connection[step.fault]();
    if (['mode', 'fault'].includes(step.do)) this.troubled.add(step.key);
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
    const { maxHosts } = this.setup;
    const statuses = this.pool.status();
    const connected = new Set([...this.world.connections, ...this.world.attempts].map(({ host }) => host));
    assert.ok(statuses.length <= maxHosts && connected.size <= maxHosts, 'more than maxHosts');
    for (const key of connected)
      assert.ok(
        statuses.some(({ name }) => name === key),
        `${key} has no place`,
      );
    for (const { host, settings, targets } of this.world.connections) {
      for (const index of [...targets].map(Number)) {
        assert.equal(this.dials[index].key, host, "a dial went through another key's tunnel");
        assert.equal(
          this.dials[index].login,
          loginOf(settings),
          "a dial went through another login's tunnel",
        );
      }
    }

    const pending = this.dials.filter((dial) => !dial.outcome);
    const isBusy = ({ name, sockets, state }) =>
      sockets > 0 || state === 'draining' || pending.some(({ key }) => key === name);
    if (statuses.filter(isBusy).length === maxHosts) this.roomSince = undefined;
    else this.roomSince ??= now;
    for (const { key, target, startedAt, dueAt } of pending) {
      assert.ok(now <= dueAt + MOMENT_MS, 'a dial hangs');
      if (target !== 'open' || this.troubled.has(key)) continue;
      const waitedMs = now - Math.max(startedAt, this.roomSince ?? now);
      assert.ok(waitedMs <= PROMPT_MS, 'a healthy tenant waits although there is room');
    }
  }

  /** With no call and no socket, all hosts leave. Then each place can be had again. */
  async rest(clock) {
    this.world.modes.clear();
    await this.wait(DIAL_MS + MOMENT_MS, clock);
    for (const socket of this.sockets) socket.destroy();
    await this.wait(Math.max(IDLE_MS + DRAIN_MS, REFUSAL_MS + STUCK_MS), clock);
    this.expectNothingLeft(clock);

    const first = this.dials.length;
    for (const key of KEYS.slice(0, this.setup.maxHosts)) this.dial({ key });
    await this.wait(50, clock);
    for (const { outcome } of this.dials.slice(first)) assert.equal(outcome, 'socket', 'a place has leaked');
  }

  expectNothingLeft(clock) {
    const { connections, attempts, windows } = this.world;
    const left = [
      clock.countTimers(),
      this.pool.status().length,
      connections.size,
      attempts.size,
      this.sockets.size,
    ];
    assert.deepEqual(left, [0, 0, 0, 0, 0], 'timers, hosts, tunnels, attempts and sockets');
    assert.equal(windows?.charged[1].openingSpareBytes ?? 2 ** 27, 2 ** 27, 'every window is given back');
  }
}

/** Throws at the first thing that is wrong. `seen` gains the outcomes that occurred. */
export function playTenants(setup, steps, seen) {
  return withFakeTime(setup.seed, async (clock) => {
    const run = new Run(setup, seen);
    for (const step of steps) await run.step(step, clock);
    if (setup.rests) await run.rest(clock);
    for (const dial of run.dials) dial.evicted = true;
    run.closed = true;
    let done = false;
    run.pool.close().then(() => (done = true));
    await run.wait(DRAIN_MS + MOMENT_MS, clock);
    assert.ok(done, 'close hangs');
    run.expectNothingLeft(clock);
  });
}
