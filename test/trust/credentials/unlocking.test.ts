// Keys that take long to decrypt, or to sign with, as a caller meets them.
import { AsyncLocalStorage } from 'node:async_hooks';
import { createPublicKey, generateKeyPairSync, verify } from 'node:crypto';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { writeFileSync } from 'node:fs';
import { readFile } from 'node:fs/promises';
import { join } from 'node:path';
import { setImmediate as nextTurn } from 'node:timers/promises';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import t from 'tap';
import { connect, createOnDemandPool, createPool, TunnelError } from 'tunnelpool';
import { resolveHost } from 'tunnelpool/ssh-config';
import { checkDefaults, hostSettings } from '../../../dist/ssh/settings.js';
import { PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { logIn, refusal, sshdFor } from '../../fixtures/logins.js';
import { tempDir } from '../../fixtures/processes.js';
import { nextEvent, rejection, until, within } from '../../fixtures/waits.js';
import { bcryptKey, largestRsaKey, pbeKey, pbkdf2Key } from '../keys/costly-keys.js';

const sshd = await sshdFor(t);
const auth = { privateKey: rewrite(sshd.userKey, PASSPHRASE, '-a', '4'), passphrase: PASSPHRASE };
const wrong = { ...auth, passphrase: 'other' };
const endless = [bcryptKey(1000), pbeKey(2_000_000), bcryptKey(1024)].map((privateKey) => ({
  privateKey,
  passphrase: 'secret',
}));
const { signal } = new AbortController();
const settingsOf = (entry, defaults = checkDefaults({})) => hostSettings({ host: 'a', ...entry }, defaults);

const threads = [];
process.on('worker', (worker) => threads.push({ worker, ended: once(worker, 'exit') }));
const threadsEnded = () => within(Promise.all(threads.map(({ ended }) => ended)), 'the threads to end');
t.beforeEach(async () => void (await threadsEnded(), (threads.length = 0)));

/** How many turns of the event loop pass until the promise is fulfilled. */
async function turnsDuring(promise) {
  let [turns, isOver] = [0, false];
  const over = promise.finally(() => (isOver = true));
  for (; !isOver; turns++) await nextTurn();
  await over;
  return turns;
}

t.test(
  'costly keys hold up no tunnel, key, lookup or file, share one thread, and stop on abort',
  async (t) => {
    const controller = new AbortController();
    const options = { ...sshd.options, signal: controller.signal };
    const path = join(tempDir(), 'key');
    writeFileSync(path, bcryptKey(1024));
    const readSettings = async () =>
      new Map(Object.entries({ hostname: ['a'], identityfile: [path], identityagent: ['none'] }));
    const asked = t.captureFn(async () => 'secret');
    const calls = [
      ...endless.flatMap((key) => [
        connect(sshd.address, { ...options, auth: key }),
        connect(sshd.address, { ...options, auth: () => key, deadlines: { authMs: 600_000 } }),
        connect(sshd.address, { ...options, jump: [{ host: sshd.address, auth: key }] }),
      ]),
      resolveHost('a', { readSettings, askPassphrase: asked, signal: controller.signal }),
    ].map((call) => call.catch((error) => error));
    await until(() => asked.calls.length > 0);

    await Promise.all([logIn(sshd, { auth }), lookup('localhost'), readFile(path)]);
    t.equal(threads.length, 1);
    controller.abort('gone');
    t.same(new Set(await Promise.all(calls)), new Set(['gone']), 'none of them had finished');
    await t.resolves(threadsEnded());
  },
);

t.test(
  "a costly key in a pool's entries leaves the other hosts working, and stops with the pool",
  async (t) => {
    const costly = endless.map((key, index) => ({ name: `costly-${index}`, host: sshd.address, auth: key }));
    const pool = createPool({ ...sshd.options, hosts: costly.slice(0, 1) });
    t.teardown(() => pool.close());
    pool.update([...costly, { name: 'cheap', host: sshd.address, auth }]);
    await pool.ready();
    t.same(
      pool.status().map(({ state }) => state),
      ['connecting', 'connecting', 'connecting', 'ready'],
    );
    await pool.close();
    await t.resolves(threadsEnded());
  },
);

t.test(
  "a stranger's costliest keys leave libuv's threads free, and a usual key goes ahead of them",
  async (t) => {
    const controller = new AbortController();
    const options = { ...sshd.options, signal: controller.signal };
    const costly = { privateKey: pbkdf2Key(1_000_000), passphrase: 'secret' };
    const calls = Array.from({ length: 200 }, () =>
      rejection(connect(sshd.address, { ...options, auth: costly })),
    );
    await nextEvent(process, 'worker');
    await Promise.all([logIn(sshd, { auth }), lookup('localhost'), readFile(sshd.userKey.path)]);
    controller.abort('gone');
    t.ok((await Promise.all(calls)).filter((error) => error === 'gone').length > 100);
    await t.resolves(threadsEnded());
  },
);

t.test('keys that are given up again and again start no second thread', async (t) => {
  const [first, second] = [0, 1].map(() =>
    settingsOf({ auth: { ...wrong, privateKey: pbkdf2Key(1_000_000) } }),
  );
  const controller = new AbortController();
  const left = rejection(first.unlockKeys(controller.signal));
  await nextEvent(process, 'worker');
  controller.abort();
  await Promise.all([left, rejection(second.unlockKeys(signal))]);
  t.equal(threads.length, 1);
});

t.test("a fixed key's time does not count against authMs", async (t) => {
  const error = await refusal(sshd, {
    auth: { ...wrong, privateKey: bcryptKey(16) },
    deadlines: { authMs: 1 },
  });
  t.match(error, { reason: 'config', message: /^auth.privateKey cannot be decrypted/ });
});

t.test("a function's key that outlasts authMs is ready for a later attempt", async (t) => {
  const { logins } = settingsOf({ auth: () => auth });
  const attempt = new AbortController();
  const first = rejection(logins({ host: 'a', signal: attempt.signal }));
  const worker = await nextEvent(process, 'worker');
  attempt.abort(new TunnelError('timeout', 'late'));
  t.equal(await first, attempt.signal.reason);
  worker.ref();
  await threadsEnded();
  t.equal((await logins({ host: 'a', signal })).length, 1);
  t.equal(threads.length, 1);
});

t.test(
  "a wrong passphrase in a pool's own options fails its hosts for good, and is tried once",
  async (t) => {
    const cases = [
      ['auth.passphrase', { auth: wrong }],
      ['auth[2].passphrase', { auth: [{ password: 'a' }, sshd.options.auth, wrong] }],
      ['auth.passphrase', { auth: wrong, jump: ['b'] }],
      ['jump[1].auth.passphrase', { jump: ['b', { host: 'c', auth: wrong }] }],
      ['jump[0].jump[0].auth.passphrase', { jump: [{ host: 'b', jump: [{ host: 'c', auth: wrong }] }, 'd'] }],
    ];
    for (const [option, options] of cases) {
      const hosts = ['a', 'b', 'c'].map((name) => ({ name, host: sshd.address }));
      const pool = createPool({ ...sshd.options, ...options, hosts });
      t.teardown(() => pool.close());
      const message = /the passphrase is wrong/;
      t.match(await rejection(pool.ready()), { retryable: false, message });
      t.match(await rejection(pool.dial('db.invalid:5432')), { retryable: false, message });
      for (const { lastError } of pool.status()) t.match(lastError, { reason: 'config', option, message });
      await threadsEnded();
      t.equal(threads.splice(0).length, 1, option);
    }
  },
);

t.test("a costly key in a pool's own options leaves the event loop free", async (t) => {
  const options = { ...sshd.options, auth: endless[2] };
  const pools = [createPool({ ...options, hosts: [sshd.address] }), createOnDemandPool(options)];
  await logIn(sshd, { auth });
  t.equal(pools[0].status()[0].state, 'connecting');
  await Promise.all(pools.map((pool) => pool.close()));
  await t.resolves(threadsEnded());
});

t.test("tenants share one decryption of their pool's key, and of its jump host's", async (t) => {
  for (const own of [{ auth }, { jump: [{ host: sshd.address, auth }] }]) {
    const pool = createOnDemandPool({ ...sshd.options, allowAddress: () => true, ...own });
    t.teardown(() => pool.close());
    for (const key of ['a', 'b', 'c']) (await pool.host(key, sshd.address).dial(sshd.address)).destroy();
    await threadsEnded();
    t.equal(threads.splice(0).length, 1);
  }
});

t.test('what shows without decrypting is still thrown at once', async (t) => {
  const cases = [
    [{ privateKey: auth.privateKey }, /no passphrase/],
    [{ ...auth, privateKey: pbkdf2Key(30_000_000) }, /and the limit is/],
    [{ ...auth, certificate: 'junk' }, /^auth.certificate is not/],
  ];
  await nextTurn();
  for (const [auth, message] of cases) t.throws(() => settingsOf({ auth }), { reason: 'config', message });
  t.equal(settingsOf({ auth: sshd.options.auth }).unlockKeys, undefined);
});

t.test("hosts share one decryption, which one waiter's abort does not end", async (t) => {
  const defaults = checkDefaults({});
  const contents = Buffer.from(auth.privateKey);
  const [first, second] = [contents, auth.privateKey].map((privateKey) =>
    settingsOf({ auth: { ...auth, privateKey } }, defaults),
  );
  contents.fill(0);
  const controller = new AbortController();
  const left = rejection(first.unlockKeys(controller.signal));
  const stayed = second.logins({ host: 'a', signal });
  await nextEvent(process, 'worker');
  let replies = 0;
  threads[0].worker.on('message', () => replies++);
  controller.abort('gone');
  t.equal(await left, 'gone');
  t.equal((await (await stayed)[0].signers(signal)).length, 1);
  await first.unlockKeys(signal);
  t.equal(settingsOf({ auth }, defaults).unlockKeys, undefined);
  t.same([threads.length, replies], [1, 1]);
});

t.test('a key that all have given up on is opened for the next caller', async (t) => {
  const { unlockKeys } = settingsOf({ auth });
  const controller = new AbortController();
  const left = rejection(unlockKeys(controller.signal));
  await nextEvent(process, 'worker');
  controller.abort();
  await left;
  await t.resolves(unlockKeys(signal));
});

t.test("the work keeps no caller's context alive", async (t) => {
  setFlagsFromString('--expose-gc');
  const gc = runInNewContext('gc');
  const storage = new AsyncLocalStorage();
  const { unlockKeys } = settingsOf({ auth: endless[0] });
  const stays = new AbortController();
  let stayed;
  const store = await (async () => {
    const [context, leaves] = [{}, new AbortController()];
    const left = storage.run(context, () => unlockKeys(leaves.signal).catch(() => undefined));
    stayed = rejection(unlockKeys(stays.signal));
    await nextEvent(process, 'worker');
    leaves.abort('gone');
    await left;
    return new WeakRef(context);
  })();
  await t.resolves(until(async () => (await nextTurn(), gc(), !store.deref())));
  stays.abort();
  await stayed;
});

t.test('many keys and signatures at once are spread over turns of the event loop', async (t) => {
  const { privateKey } = generateKeyPairSync('ec', { namedCurve: 'P-521' });
  const text = privateKey.export({ format: 'pem', type: 'sec1' });
  const defaults = checkDefaults({});
  const hosts = Array.from({ length: 200 }, (_, index) =>
    settingsOf({ auth: { privateKey: `${index}\n${text}` } }, defaults),
  );
  t.notOk(hosts[0].unlockKeys, 'the first is read at once');
  const bad = settingsOf({ auth: { privateKey: 'junk' } }, defaults);
  const logins = Promise.all(hosts.map(({ logins }) => logins({ host: 'a', signal })));
  t.ok((await turnsDuring(logins)) > 2);
  await t.rejects(bad.unlockKeys(signal), { reason: 'config', message: /is not a private key/ });
  const [signer] = await (await logins)[199][0].signers(signal);
  const signatures = hosts.map(() => signer.sign(Buffer.from('data'), 'rsa-sha2-512', signal));
  t.ok((await turnsDuring(Promise.all(signatures))) > 2);
});

t.test('the largest RSA key signs on the thread', async (t) => {
  const privateKey = largestRsaKey();
  const [login] = await settingsOf({ auth: { privateKey } }).logins({ host: 'a', signal });
  const [signer] = await login.signers(signal);
  const data = Buffer.from('data');
  const signed = signer.sign(data, 'rsa-sha2-256', signal);
  t.ok((await turnsDuring(signed)) > 2);
  t.ok(verify('sha256', data, createPublicKey(privateKey), (await signed).subarray(-2048)));
  sshd.authorize(`ssh-rsa ${signer.publicBlob.toString('base64')}`);
  await t.resolves(logIn(sshd, { auth: { privateKey } }));
});
