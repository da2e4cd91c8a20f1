import t from 'tap';
import { connect, createPool, pinnedHostKeys } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { dialerTo, logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { startRelay } from '../../fixtures/relay.js';
import { startStall } from '../../fixtures/stalls.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { nextEvent, until, within } from '../../fixtures/waits.js';

const password = 'hunter2';
const [first, second, last] = [
  await sshdFor(t, { password }),
  await sshdFor(t),
  await sshdFor(t, { password }),
];
const gateKey = makeKey();
const gate = await sshdFor(t, {
  username: 'gatekeeper',
  hostKeys: [makeKey()],
  authorizedKeys: [gateKey.publicKey],
});
const echo = await startEcho();
t.teardown(() => echo.close());

t.test(
  'dials through a chain, whose hops inherit the user, keys and policy, and close with it',
  async (t) => {
    const relay = await startRelay(first);
    t.teardown(() => relay.close());
    const checked = [];
    const hostKeys = { verify: (_, { port }) => checked.push(port) > 0 };
    const tunnel = await connect(last.address, {
      ...last.options,
      hostKeys,
      jump: [relay.address, second.address],
    });
    t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello');
    t.same(checked, [relay.port, second.port, last.port]);
    await tunnel.close();
    await within(relay.connections[0].clientClosed, "the first hop's connection to close");
  },
);

t.test('a hop may have its own user, credentials and policy', async (t) => {
  const hop = { ...gate.options, name: 'gate', host: gate.address, auth: { privateKey: gateKey.privateKey } };
  await t.resolves(logIn(last, { jump: [hop] }));
  t.match(await refusal(last, { jump: [{ ...hop, hostKeys: undefined }] }), {
    reason: 'host-key-changed',
    message: /gate/,
  });
  t.match(await refusal(last, { jump: [{ ...hop, username: undefined }] }), {
    reason: 'auth',
    message: /gate/,
  });
  const onlyTheGate = pinnedHostKeys([gate.hostKeys[0].publicKey]);
  const error = await refusal(last, { jump: [hop], hostKeys: onlyTheGate });
  t.match(error, { reason: 'host-key-changed', message: last.hostKeys[0].fingerprint });
});

t.test('a hop inherits no password or prompt', async (t) => {
  const keyboardInteractive = t.captureFn(() => [password]);
  const auth = [{ password }, { keyboardInteractive }];
  const hop = { name: 'bastion', host: first.address };
  t.match(await refusal(last, { auth, jump: [hop] }), { reason: 'auth', message: /bastion/ });
  t.equal(keyboardInteractive.calls.length, 0);
  await t.resolves(logIn(last, { auth, jump: [{ ...hop, auth: { password } }] }));
});

t.test('a hop inherits no port', async (t) => {
  const via = dialerTo(first);
  await logIn(last, { via, port: last.port, jump: ['bastion.example'] }, last.host);
  t.same(via.asked, [{ host: 'bastion.example', port: 22 }]);
});

t.test("an auth function is called with each hop's name", async (t) => {
  const names = [];
  const auth = ({ host }) => {
    names.push(host);
    return last.options.auth;
  };
  await logIn(last, { auth, jump: [{ name: 'bastion', host: first.address }] });
  t.same(names.sort(), [last.address, 'bastion']);
});

t.test('each hop has its own deadlines, and the error names the hop that missed one', async (t) => {
  const [stall, relay] = [await startStall('silence'), await startRelay(first)];
  t.teardown(() => Promise.all([stall.close(), relay.close()]));
  const jump = [relay.address, { name: 'mute', host: stall.address, deadlines: { versionMs: 200 } }];
  const error = await refusal(last, { jump });
  t.match(error, { reason: 'timeout', phase: 'version', host: last.address, message: /mute.*200 ms/ });
  await within(relay.connections[0].clientClosed, 'the hop before it to close');

  const inherited = await refusal(last, { jump: [stall.address], deadlines: { versionMs: 200 } });
  t.match(inherited, { reason: 'timeout', phase: 'version', message: stall.address });
  await until(() => stall.sockets.size === 0);
});

t.test('names a hop that is down, and a host that its hop cannot reach', async (t) => {
  const nowhere = `127.0.0.1:${await freePort()}`;
  t.match(await refusal(last, { jump: [{ name: 'down', host: nowhere }] }), {
    reason: 'unreachable',
    code: 'ECONNREFUSED',
    message: /down/,
  });
  const error = await refusal(last, { jump: [{ name: 'bastion', host: first.address }] }, nowhere);
  t.match(error, {
    reason: 'unreachable',
    phase: 'connect',
    host: nowhere,
    retryable: true,
    message: /bastion/,
  });
});

t.test('a pool opens the whole chain again after a hop has died', async (t) => {
  const pool = createPool({ ...last.options, hosts: [last.address], jump: [second.address] });
  t.teardown(() => pool.close());
  await pool.ready();
  const lost = nextEvent(pool, 'state', { from: 'ready' });
  await second.restart();
  t.match(await lost, { error: { reason: 'lost' } });
  t.equal(await roundTrip(await pool.dial(echo.address)), 'hello');
});

t.test('via takes a tunnel or a pool, and leaves it open', async (t) => {
  const dialers = [
    await connect(first.address, first.options),
    createPool({ ...first.options, hosts: [first.address] }),
  ];
  for (const via of dialers) {
    t.teardown(() => via.close());
    await t.resolves(logIn(last, { via }));
    await t.resolves(logIn(last, { via, jump: [second.address] }));
    t.equal(await roundTrip(await via.dial(echo.address)), 'hello');
  }
});

t.test('a via that hangs is given up at connectMs, and one that fails says why', async (t) => {
  let signal;
  const via = { dial: (_, options) => new Promise(() => ({ signal } = options)) };
  t.match(await refusal(last, { via, deadlines: { connectMs: 100 } }), {
    reason: 'timeout',
    phase: 'connect',
  });
  t.ok(signal.aborted);
  t.match(await refusal(last, { via: { dial: () => Promise.reject(new Error('no route')) } }), {
    reason: 'unreachable',
    cause: { message: 'no route' },
  });
});
