import { generateKeyPairSync } from 'node:crypto';
import { inspect } from 'node:util';
import { setFlagsFromString } from 'node:v8';
import { runInNewContext } from 'node:vm';
import t from 'tap';
import { Keyring } from '../../../dist/trust/credentials/keyring.js';
import { WeakCache } from '../../../dist/core/weak-cache.js';
import { PASSPHRASE, rewrite } from '../../fixtures/key-forms.js';
import { countDecryptions } from '../../fixtures/key-thread.js';
import { makeKey } from '../../fixtures/keys.js';
import { until } from '../../fixtures/waits.js';

setFlagsFromString('--expose-gc');
const gc = runInNewContext('gc');
const collect = () => new Promise((resolve) => setImmediate(() => resolve(gc())));
const { signal } = new AbortController();
const key = makeKey();
const privateKey = rewrite(key, PASSPHRASE);
const sourceOf = (keyring, auth) => keyring.source(auth).logins;
const decryptions = countDecryptions();
const freshKey = () => generateKeyPairSync('ed25519').privateKey.export({ format: 'pem', type: 'pkcs8' });

t.test('decrypts a key once, for all hosts, attempts and options that give it', async (t) => {
  const keyring = new Keyring();
  const sources = [
    sourceOf(keyring, { privateKey, passphrase: PASSPHRASE }),
    sourceOf(keyring, [{ privateKey: Buffer.from(privateKey), passphrase: PASSPHRASE }]),
    sourceOf(keyring, () => ({ privateKey, passphrase: PASSPHRASE })),
  ];
  for (const source of sources) for (const host of ['a', 'a', 'b']) await source({ host, signal });
  t.equal(decryptions(), 1);

  const wrong = sourceOf(keyring, () => ({ privateKey, passphrase: 'wrong' }));
  for (const host of ['a', 'b']) {
    await t.rejects(wrong({ host, signal }), { reason: 'config', message: /^auth\(\).privateKey.*is wrong/ });
  }
  t.equal(decryptions(), 1, 'and tries a wrong passphrase once');
});

t.test('keeps the key of each of 5,000 hosts, and lets a rotated key go', async (t) => {
  const keyring = new Keyring();
  const other = freshKey();
  let first = { privateKey, passphrase: PASSPHRASE };
  const source = sourceOf(keyring, ({ host }) =>
    host === 'first' ? first : { privateKey: `${host}\n${other}` },
  );
  const attempt = async (host) => void (await source({ host, signal }));
  await attempt('first');
  for (let host = 1; host < 5000; host++) await attempt(`host-${host}`);
  await collect();
  await attempt('first');
  t.equal(decryptions(), 1);

  for (let turn = 0; turn < 100; turn++) {
    first = { privateKey: freshKey() };
    await attempt('first');
  }
  await collect();
  await sourceOf(keyring, { privateKey, passphrase: PASSPHRASE })({ host: 'a', signal });
  t.equal(decryptions(), 1, 'the old key had to be decrypted anew');
});

t.test('the cache holds on to its last few values only', async (t) => {
  const cache = new WeakCache(3);
  const values = Array.from({ length: 100 }, (_, index) => new WeakRef(cache.get(String(index), () => ({}))));
  const alive = () => values.filter((value) => value.deref()).length;
  await until(() => collect().then(() => alive() <= 3));
  t.equal(
    cache.get('99', () => ({})),
    values[99].deref(),
  );
  t.equal(alive(), 3);
});

t.test("passes on an auth function's own error", async (t) => {
  const error = new Error('the vault is sealed');
  const source = sourceOf(new Keyring(), () => {
    throw error;
  });
  t.equal(await source({ host: 'a', signal }).catch((thrown) => thrown), error);
});

t.test('shows no secret to inspect', async (t) => {
  const keyring = new Keyring();
  const source = sourceOf(keyring, [{ privateKey, passphrase: PASSPHRASE }, { password: 'hunter2' }]);
  const logins = await source({ host: 'a', signal });
  const shown = inspect([keyring, source, logins, await logins[0].signers(signal)], {
    depth: 9,
    showHidden: true,
  });
  t.notMatch(shown, /hunter2|with spaces|PRIVATE|KeyObject/);
  t.equal(logins[1].password, 'hunter2');
});
