// What a customer types into a form, and what the errors that the form shows may say.
import { once } from 'node:events';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { createOnDemandPool, pinnedHostKeys } from 'tunnelpool';
import { plainDialer } from '../../fixtures/dialers.js';
import { makeKey } from '../../fixtures/keys.js';
import { fails, isError, own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho, startTarget } from '../../fixtures/targets.js';
import { record } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const echo = await own(t, startEcho());
const bastion = { host: sshd.address, ...sshd.options };
const { privateKey } = sshd.options.auth;

function poolFor(t, options) {
  const pool = createOnDemandPool({ allowAddress: (address) => address === sshd.host, ...options });
  t.teardown(() => pool.close({ drainMs: 0 }));
  return pool;
}

const dial = (pool, key, change) => pool.host(key, { ...bastion, ...change }).dial(echo.address);

t.test("an empty user is refused, and does not become the process's own", async (t) => {
  const pool = poolFor(t);
  for (const empty of [null, ''])
    await fails(t, dial(pool, 'a', { username: empty }), { reason: 'config', option: 'username' });
  t.same(pool.status(), []);
});

t.test('a field that is empty or blank is called empty', async (t) => {
  const pool = poolFor(t);
  for (const blank of ['', ' \n']) {
    for (const option of ['host', 'username']) {
      const { error } = await pool.check({ ...bastion, [option]: blank });
      t.has(error, { option, message: `${option} is empty` });
    }
    t.equal((await pool.check(bastion, { target: blank })).error.message, 'target is empty');
    t.throws(() => pinnedHostKeys([blank]), /keys\[0\] is empty$/);
  }
  t.match(
    (await pool.check({ ...bastion, port: '', host: sshd.host })).error.message,
    /^port is empty\. It must/,
  );
});

t.test('a user works with white space around it', async (t) => {
  const pool = poolFor(t);
  const username = ` ${sshd.username} \n`;
  for (const host of [sshd.address, `${sshd.username} @${sshd.address}`])
    t.equal(await roundTrip(await dial(pool, 'a', { host, username })), 'hello');
});

t.test("what the key's options forbid names authorized_keys", async (t) => {
  const key = makeKey();
  const strict = await own(
    t,
    startSshd({ flavour: 'openssh', authorizedKeys: [`restrict ${key.publicKey}`] }),
  );
  const host = { ...strict.options, host: strict.address, auth: { privateKey: key.privateKey } };
  const remote = poolFor(t).host('a', host);
  const named = { message: /authorized_keys \(such as restrict\)/ };
  await t.rejects(remote.dial(echo.address), named);
  await t.rejects(remote.dial(`${strict.dir}/socket`), named);
  await t.rejects(
    remote.listen(0, () => {}),
    named,
  );
});

t.test('a service that hangs up without a word may be on another port than SSH', async (t) => {
  const pool = poolFor(t);
  for (const hangUp of ['end', 'resetAndDestroy']) {
    const { address } = await own(
      t,
      startTarget((socket) => socket.once('data', () => socket[hangUp]())),
    );
    const { error } = await pool.check({ ...bastion, host: address });
    t.match(error, { reason: 'unreachable', message: /\. Is this the SSH port\?$/ }, hangUp);
  }
});

t.test('an empty or mistaken credential names its field, and reaches no host', async (t) => {
  const locked = makeKey({ passphrase: 'right', type: 'ecdsa', format: 'PEM' });
  const cases = [
    ['auth.privateKey', { privateKey: '' }, /empty/],
    ['auth.privateKey', { privateKey: ' \r\n' }, /empty/],
    ['auth.privateKey', { privateKey: null }, /not null/],
    ['auth.privateKey', { privateKey: locked.publicKey }, /public key/],
    ['auth.privateKey', { privateKey: locked.path }, /path/],
    ['auth.privateKey', { privateKey: privateKey.slice(0, 200) }, /cut short/],
    ['auth.passphrase', { privateKey: locked.privateKey, passphrase: '' }, /no passphrase/],
    ['auth.passphrase', { privateKey: locked.privateKey, passphrase: null }, /must be a string/],
    ['auth.passphrase', { privateKey: locked.privateKey, passphrase: 'right ' }, /space/],
    ['auth.password', { password: '' }, /empty/],
    ['auth.password', { password: undefined }, /must be a string/],
    ['auth.password', { password: null }, /must be a string/],
    ['auth[1].password', [{ privateKey }, { password: '' }], /empty/],
  ];
  const pool = poolFor(t);
  const shared = poolFor(t, { auth: ({ host }) => cases[host][1] });
  const attempts = [pool, shared].map((each) => record(each, 'attempt'));
  // All at once, so that some keys are parsed on the spot and some later.
  await Promise.all(
    cases.flatMap(([option, auth, message], index) => [
      fails(t, dial(pool, `fixed ${index}`, { auth }), { reason: 'config', option }, message),
      fails(
        t,
        dial(pool, `function ${index}`, { auth: async () => auth }),
        { reason: 'config', option },
        message,
      ),
      fails(t, dial(shared, `${index}`, { auth: undefined }), { reason: 'config', option }, message),
      fails(t, dial(pool, `jump ${index}`, { jump: [{ host: sshd.address, auth }] }), {
        reason: 'config',
        option: `jump[0].${option}`,
      }),
    ]),
  );
  t.same(
    attempts.flat().filter(({ phasesMs }) => 'connect' in phasesMs),
    [],
  );
});

t.test('a key works as people paste it, and beside an empty passphrase', async (t) => {
  const pool = poolFor(t);
  const pasted = [
    privateKey.replaceAll('\n', ' '),
    privateKey.replaceAll('\n', ''),
    privateKey.replaceAll('\n', '\r\n  '),
    JSON.stringify(privateKey),
  ];
  for (const [index, privateKey] of pasted.entries())
    t.equal(await roundTrip(await dial(pool, `${index}`, { auth: { privateKey, passphrase: '' } })), 'hello');
});

t.test("after the login too, the error of a via's stream is only the cause", async (t) => {
  const cause = new Error('secret');
  let stream;
  const via = { dial: async (to) => (stream = await plainDialer(sshd).dial(to)) };
  const cutOf = async (socket) => {
    stream.destroy(cause);
    return (await once(socket, 'error'))[0];
  };
  const pool = poolFor(t, { via });
  for (const jump of [[], [sshd.address]]) {
    const error = await cutOf(await dial(pool, `${jump.length} jumps`, { jump }));
    isError(t, error, { reason: 'lost' });
    t.notMatch(error.message, /secret/);
    t.equal(jump.length > 0 ? error.cause.cause : error.cause, cause);
  }
  const trusted = await tunnelTo(t, sshd, { via });
  t.notMatch((await cutOf(await trusted.dial(echo.address))).message, /secret/);
});

t.test("what a via's stream knows of its trouble stays out of the message", async (t) => {
  const dialer = async () => Object.assign(new PassThrough({ write() {} }), { diagnostics: 'secret' });
  const pool = poolFor(t, { via: { dial: dialer }, deadlines: { versionMs: 20, dialMs: 200 } });
  const failed = new Promise((resolve) => pool.once('attempt', resolve));
  const errors = [await fails(t, dial(pool, 'a'), { reason: 'timeout' }), (await failed).error];
  for (const { message } of errors) t.notMatch(message, /secret/);
});
