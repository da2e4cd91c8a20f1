// A connection form's test button. 127.0.0.1 plays the internet, and 127.0.0.2 the service's own network.
import { inspect } from 'node:util';
import t from 'tap';
import { createOnDemandPool, generateKeyPair, pinnedHostKeys } from 'tunnelpool';
import { startDns } from '../../fixtures/dns.js';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { NEVER_MS, own } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall, startSynDropper } from '../../fixtures/stalls.js';
import { roundTrip, startEcho, startTarget } from '../../fixtures/targets.js';
import { nextEvent, rejection, until, within } from '../../fixtures/waits.js';

const [OUTSIDE, INSIDE] = ['127.0.0.1', '127.0.0.2'];
const sshd = await own(t, startSshd({ flavour: 'openssh' }));
const echo = await own(t, startEcho());
const internal = await own(
  t,
  startTarget((socket) => socket.end(), { host: INSIDE }),
);
await own(t, startDns({ 'internal.test': [INSIDE], billing: [INSIDE] }));
const bastion = { host: sshd.host, port: sshd.port, ...sshd.options };
const [{ fingerprint }] = sshd.hostKeys;
const allowAddress = (address) => address === OUTSIDE;

function poolFor(t, options = {}) {
  const pool = createOnDemandPool({ allowAddress, ...options });
  t.teardown(() => pool.close({ drainMs: 0 }));
  return pool;
}

function failed(t, { ok, error }, fields, message?) {
  const found = Object.fromEntries(Object.keys(fields).map((key) => [key, error?.[key]]));
  t.strictSame({ ok, ...found }, { ok: false, ...fields }, JSON.stringify(fields));
  if (message) t.match(error?.message, message);
}

t.test("takes a customer on: the host's key, a refusal, and then a login and its target", async (t) => {
  const server = await own(t, startSshd({ flavour: 'openssh', config: ['LogLevel DEBUG1'] }));
  const pool = poolFor(t);
  const { privateKey, publicKey } = await generateKeyPair();
  const form = { host: server.address, username: server.username, auth: { privateKey } };

  const first = await pool.check(form, { target: echo.address });
  failed(t, first, { reason: 'host-key-unknown', phase: 'handshake' });
  t.has(first.hostKey, { type: 'ssh-ed25519', fingerprint, host: server.address });
  t.strictSame(await pool.check(server.address), first, 'that needs nothing but the address');
  await server.waitForLog(/(?:(?:Disconnected from|Connection (?:closed|reset) by) .*\[preauth\][^]*){2}/);
  t.notMatch(server.log(), /userauth-request/, 'no login was asked for');

  const pinned = { ...form, hostKeys: pinnedHostKeys([JSON.parse(JSON.stringify(first.hostKey))]) };
  const refusedAt = performance.now();
  failed(t, await pool.check(pinned), { reason: 'auth', retryable: false });
  t.match(server.log(), /userauth-request/);
  failed(t, await pool.check(pinned, { timeoutMs: 1 }), { reason: 'timeout' });
  server.authorize(publicKey);
  const last = await pool.check(pinned, { target: echo.address });
  t.ok(performance.now() - refusedAt >= 4900, 'a refused login is not repeated at once');
  t.match(last, { destination: server.address, ok: true, fingerprint, serverVersion: /OpenSSH/ });
  t.match(last, {
    phasesMs: { connect: Number, auth: Number },
    target: { address: echo.address, ms: Number },
  });
  t.strictSame([last.hostKey, last.error], [first.hostKey, undefined]);
});

t.test('resolves for every failure, with the option at fault and no secret', async (t) => {
  const pool = poolFor(t);
  const closed = await freePort();
  const locked = makeKey({ passphrase: 'right' }).privateKey;
  const config = (option) => ({ reason: 'config', option });
  const throws = () => Promise.reject(new Error('hunter2'));
  for (const [change, options, expected] of [
    [{ host: '' }, {}, config('host')],
    [{ host: 'ssh://ann:hunter2@bastion' }, {}, config('host')],
    [{ port: '22' }, {}, config('port')],
    [{ username: undefined }, {}, config('username')],
    [{ auth: undefined }, {}, config('auth')],
    [{ auth: { password: '' } }, {}, config('auth.password')],
    [{ auth: { agent: `${sshd.dir}/agent` } }, {}, config('auth.agent')],
    [{ auth: { privateKey: 'hunter2' } }, {}, config('auth.privateKey')],
    [{ auth: { privateKey: locked, passphrase: 'hunter2' } }, {}, config('auth.passphrase')],
    [{ deadlines: { authMs: NEVER_MS } }, {}, config('deadlines.authMs')],
    [{}, { target: 'db' }, config('target')],
    [{}, { timeoutMs: -1 }, config('timeoutMs')],
    [{ auth: throws }, {}, { reason: 'auth' }],
    [{ auth: { password: 'hunter2' } }, {}, { reason: 'auth' }],
    [{ port: closed }, {}, { reason: 'unreachable', code: 'ECONNREFUSED', phase: 'connect' }],
    [{ hostKeys: pinnedHostKeys([makeKey().publicKey]) }, {}, { reason: 'host-key-changed' }],
    [{}, { target: `${OUTSIDE}:${closed}` }, { reason: 'target-unreachable', phase: 'channel' }],
  ]) {
    const result = await pool.check({ ...bastion, ...change }, options);
    failed(t, result, expected);
    t.notMatch(inspect(result, { depth: null }), /hunter2|PRIVATE KEY-|check-/);
  }
  for (const host of [undefined, null, 7, []]) failed(t, await pool.check(host), config('host'));
});

t.test('its answer is the same for a private name and an unknown one', async (t) => {
  const pool = poolFor(t);
  const { port } = internal;
  for (const entryOf of [(host) => ({ host, port }), (host) => ({ jump: [{ host, port }] })])
    for (const hostKeys of [bastion.hostKeys, undefined]) {
      const answerFor = async (name) => {
        const result = await pool.check({ ...bastion, hostKeys, ...entryOf(name) });
        t.match(result.error, {
          reason: 'config',
          option: /host$/,
          message: /not found, or .*public.*allowAddress/,
        });
        return JSON.stringify(result).replaceAll(name, 'NAME');
      };
      t.equal(await answerFor('internal.test'), await answerFor('unknown.test'));
      // Docker's name server knows its containers, and may answer SERVFAIL for any other name with no dot.
      t.equal(await answerFor('billing'), await answerFor('failing'));
    }
  const byDefault = poolFor(t, { allowAddress: undefined });
  failed(t, await byDefault.check({ ...bastion, host: INSIDE, port }), { reason: 'config', option: 'host' });
  t.equal(internal.accepted, 0);
});

t.test('what another service says is for the log, and not for whoever typed its address', async (t) => {
  const pool = poolFor(t);
  const mail = await own(
    t,
    startTarget((socket) => socket.resume().end('220 hunter2 ESMTP\r\n')),
  );
  const { host, port } = mail;
  for (const change of [{ port }, { jump: [{ host, port }] }]) {
    const result = await pool.check({ ...bastion, ...change });
    failed(t, result, { reason: 'protocol', phase: 'version' }, /another service/);
    t.notMatch(JSON.stringify(result), /hunter2/);
  }
  const attempt = nextEvent(pool, 'attempt');
  void rejection(pool.host('acme', { ...bastion, port }).dial(echo.address));
  const { error } = await attempt;
  t.notMatch(error.message, /hunter2/, "nor is it in a tenant's message");
  t.match(error.cause, { message: /220 hunter2 ESMTP/ });
});

t.test(
  "without hostKeys, the pool's auth function is not asked, and no jump host gets a login",
  async (t) => {
    const gate = await own(t, startSshd({ flavour: 'openssh', config: ['LogLevel DEBUG1'] }));
    const pool = poolFor(t, { auth: () => Promise.reject(new Error('no such tenant')) });
    t.has(await pool.check(sshd.address), {
      error: { reason: 'host-key-unknown' },
      hostKey: { fingerprint },
    });

    const jump = [{ host: gate.address, username: gate.username, auth: gate.options.auth }];
    failed(t, await pool.check({ ...bastion, hostKeys: undefined, jump }), { reason: 'host-key-unknown' });
    await gate.waitForLog(/(?:Disconnected from|Connection (?:closed|reset) by) .*\[preauth\]/);
    t.notMatch(gate.log(), /userauth-request/);
  },
);

t.test("a jump host's key comes first, under its name", async (t) => {
  const gate = await own(t, startSshd({ flavour: 'openssh', hostKeys: [makeKey()] }));
  const pool = poolFor(t);
  const form = { ...bastion, name: 'Staging', jump: [gate.address], hostKeys: undefined };
  const { hostKey: first } = await pool.check(form);
  t.has(first, { host: gate.address, fingerprint: gate.hostKeys[0].fingerprint });
  const { hostKey: second } = await pool.check({ ...form, hostKeys: pinnedHostKeys([first]) });
  t.has(second, { host: 'Staging', fingerprint });
  t.has(await pool.check({ ...form, hostKeys: pinnedHostKeys([first, second]) }), { ok: true });
});

t.test("the pool's options apply, and a name in the settings borrows no tenant's credential", async (t) => {
  const told = [];
  const pool = poolFor(t, {
    username: sshd.username,
    auth: ({ host }) => (told.push(host), sshd.options.auth),
    hostKeys: { verify: (_, { host }) => (told.push(host), true) },
  });
  t.has(await pool.check({ host: sshd.address, name: 'acme' }), { ok: true, destination: 'acme' });
  t.match(told, [/^check-/, /^check-/]);
});

t.test('it disturbs no tenant, even in a full pool', async (t) => {
  const pool = poolFor(t, { maxHosts: 1 });
  const acme = pool.host('acme', bastion);
  t.equal(await roundTrip(await acme.dial(echo.address)), 'hello');
  await until(() => pool.status()[0].sockets === 0, 'the tenant to be idle');
  const states = [];
  pool.on('state', (event) => states.push(event));
  const named = { ...bastion, name: 'acme' };
  t.has(await pool.check(named, { target: echo.address }), { ok: true });
  failed(t, await pool.check({ ...named, auth: { privateKey: makeKey().privateKey } }), { reason: 'auth' });

  const silent = await own(t, startStall('silence'));
  void pool.check({ ...named, port: silent.port });
  await until(() => silent.accepted === 1);
  t.equal(await roundTrip(await acme.dial(echo.address)), 'hello');
  t.strictSame([states, pool.status().map(({ name }) => name)], [[], ['acme']]);
});

t.test(
  "once a check has logged in, a tenant's calls neither fail nor wait by an earlier refusal",
  async (t) => {
    const pool = poolFor(t);
    const { privateKey, publicKey } = await generateKeyPair();
    const host = { ...bastion, auth: { privateKey } };
    await t.rejects(pool.host('acme', host).dial(echo.address), { reason: 'auth' });
    sshd.authorize(publicKey);
    t.has(await pool.check(host), { ok: true });
    const dialed = pool.host('acme', host).dial(echo.address);
    t.equal(pool.status()[0].state, 'connecting', 'its attempt begins with the call');
    t.equal(await roundTrip(await dialed), 'hello');
  },
);

t.test('nor do they wait out the backoff of an outage that is over', async (t) => {
  const server = await own(t, startSshd({ flavour: 'openssh' }));
  const pool = poolFor(t, { backoff: { initialMs: NEVER_MS, maxMs: NEVER_MS } });
  const host = { host: server.address, ...server.options };
  await server.stop();
  const dialed = pool.host('acme', host).dial(echo.address, { timeoutMs: NEVER_MS });
  await until(() => pool.status()[0]?.state === 'backoff', 'the attempt to fail');
  await server.start();
  t.has(await pool.check(host), { ok: true });
  t.not(pool.status()[0].state, 'backoff');
  t.equal(await roundTrip(await within(dialed, 'the dial')), 'hello');
});

t.test('at most maxHosts run at once, and limits.waitingDials wait', async (t) => {
  const pool = poolFor(t, { maxHosts: 1, limits: { waitingDials: 1 }, deadlines: { versionMs: NEVER_MS } });
  const silent = await own(t, startStall('silence'));
  const stop = new AbortController();
  const stuck = rejection(pool.check({ ...bastion, port: silent.port }, { signal: stop.signal }));
  await until(() => silent.accepted === 1);
  failed(t, await pool.check(bastion, { timeoutMs: 50 }), { reason: 'timeout', phase: 'wait' }, /maxHosts/);
  const waiting = pool.check(bastion);
  failed(t, await pool.check(bastion), { reason: 'overloaded' });
  stop.abort();
  t.equal(await stuck, stop.signal.reason);
  t.has(await waiting, { ok: true });
  await until(() => silent.sockets.size === 0, 'the connection to close');
});

t.test('those that wait to repeat a refused login count against the limit too', async (t) => {
  const pool = poolFor(t, { maxHosts: 1, limits: { waitingDials: 1 } });
  const wrong = { ...bastion, auth: { privateKey: makeKey().privateKey } };
  failed(t, await pool.check(wrong), { reason: 'auth' });
  const checks = [1, 2, 3].map(() => pool.check(wrong));
  await pool.close();
  const reasons = (await Promise.all(checks)).map(({ error }) => error?.reason);
  t.strictSame(reasons, ['closed', 'closed', 'overloaded']);
});

t.test('a deadline names the phase, and closing the pool ends a check', async (t) => {
  const pool = poolFor(t);
  const [silent, dropper] = [await own(t, startStall('silence')), await own(t, startSynDropper())];
  const [version, channel] = await Promise.all([
    pool.check({ ...bastion, port: silent.port, deadlines: { dialMs: 3000 } }),
    pool.check(bastion, { target: `${OUTSIDE}:${dropper.port}`, timeoutMs: 6000 }),
  ]);
  failed(t, version, { reason: 'timeout', phase: 'version' });
  failed(t, channel, { reason: 'timeout', phase: 'channel' }, /within 6 s: the target/);

  const running = pool.check({ ...bastion, port: silent.port });
  await until(() => silent.accepted === 2);
  await pool.close();
  failed(t, await running, { reason: 'closed' });
  failed(t, await pool.check(bastion), { reason: 'closed' });
  await until(() => silent.sockets.size === 0, 'the connections to close');
});

t.test('it leaves nothing that keeps the process alive', async (t) => {
  const body = `
    const { createOnDemandPool } = await import('tunnelpool');
    const pool = createOnDemandPool({ allowAddress: (address) => address === '${OUTSIDE}' });
    const host = { host: input.host, ...login };
    for (const change of [{}, { hostKeys: undefined }, { auth: { password: 'wrong' } }])
      console.log((await pool.check({ ...host, ...change }, { target: input.target, timeoutMs: ${NEVER_MS} })).error?.reason);`;
  const script = runScript(sshd, body, { host: sshd.address, target: echo.address });
  t.strictSame(await script.ended(), { code: 0, stdout: 'undefined\nhost-key-unknown\nauth\n', stderr: '' });
});
