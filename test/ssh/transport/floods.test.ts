// Hosts that send, or ask for, a great many packets. Stalls are measured in CPU time, which a busy machine does not stretch.
import { createHash } from 'node:crypto';
import t from 'tap';
import { connect } from 'tunnelpool';
import { Pacer } from '../../../dist/core/time/pacer.js';
import { FLOOD_PACKETS, startCostlyMock } from '../../fixtures/costly-hosts.js';
import { fails, MiB, NEVER_MS, own, tunnelTo } from '../../fixtures/scene.js';
import { readText, roundTrip, startTarget } from '../../fixtures/targets.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';

const mock = await own(t, startCostlyMock());
const deadlines = { versionMs: NEVER_MS, handshakeMs: NEVER_MS, authMs: NEVER_MS };
const algorithms = { cipher: ['aes256-ctr'], mac: ['hmac-sha2-512'] };

async function holdsNoTurn(t, work) {
  const { cpuMs } = await longestStall(work);
  t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
}

async function play(t, trick, use) {
  const tunnel = await tunnelTo(t, mock, { deadlines, algorithms });
  await holdsNoTurn(t, async () => use(await tunnel.dial(mock.target(trick))));
}

t.test('a flood of tiny data holds no turn, and all of it arrives', (t) =>
  play(t, 'tiny-data', async (socket) => t.equal((await readText(socket)).length, FLOOD_PACKETS)),
);
t.test('a flood of requests holds no turn', (t) => play(t, 'requests', readText));
t.test('a flood within a rekey holds no turn', (t) => play(t, 'noisy-rekey', readText));
t.test('thousands of announced host keys hold no turn', (t) => play(t, 'host-keys', readText));

t.test('an upload in packets of one byte holds no turn, and arrives whole', (t) => {
  const text = Array.from({ length: FLOOD_PACKETS / 4 }, (_, index) => index).join();
  const digest = createHash('sha256').update(text).digest('hex');
  return play(t, 'tiny-packets', async (socket) => t.equal(await roundTrip(socket, text), digest));
});

t.test('an upload to a host that never pushes back holds no turn', (t) => {
  const bytes = Buffer.alloc(64 * MiB);
  return play(t, 'fast-reader', async (socket) => {
    t.error(await new Promise((resolve) => socket.write(bytes, resolve)));
    socket.destroy();
  });
});

t.test('a flood before the key exchange holds no turn, and the hang-up comes after it', async (t) => {
  const ignore = Buffer.from('0000000c060200000000000000000000', 'hex');
  const bytes = Buffer.concat([Buffer.from('SSH-2.0-Mock\r\n'), Buffer.alloc(8 * MiB, ignore)]);
  const peer = await own(
    t,
    startTarget((socket) => socket.resume().end(bytes)),
  );
  let failure;
  await holdsNoTurn(t, () =>
    (failure = connect(peer.address, { ...mock.options, deadlines })).catch(() => {}),
  );
  await fails(t, failure, { reason: 'unreachable', phase: 'handshake' }, /hung up/);
});

t.test('steps that never run out keep no attempt from starting', async (t) => {
  const [busy, other] = [new Pacer(), new Pacer()];
  let started = false;
  const step = () => started || busy.queueStep(step);
  step();
  await t.resolves(other.start());
  started = true;
});

t.test('a rekey does not wait behind every login', async (t) => {
  const pacer = new Pacer();
  const order = [];
  const step = (name, rekey) =>
    new Promise((resolve) => pacer.queueStep(() => resolve(order.push(name)), rekey));
  await Promise.all([...Array.from({ length: 100 }, () => step('login', false)), step('rekey', true)]);
  t.ok(order.indexOf('rekey') <= 1);
});

t.test('a turn that fake timers have dropped stops no later step', async (t) => {
  const pacer = new Pacer();
  await new Promise(setImmediate);
  const { restore } = t.capture(globalThis, 'setImmediate', () => {});
  pacer.queueStep(() => {});
  restore();
  await t.resolves(new Promise((resolve) => pacer.queueStep(resolve)));
});
