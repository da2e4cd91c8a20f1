// The connection form of docs/untrusted.md, against a real sshd.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { makeKey } from '../fixtures/keys.js';
import { saveBlocks } from '../fixtures/pages.js';
import { own } from '../fixtures/scene.js';
import { startSshd } from '../fixtures/sshd.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';

t.test('the form takes a customer on, and tells a changed host key from a new one', async (t) => {
  const [sshd, echo] = await Promise.all([own(t, startSshd()), own(t, startEcho())]);
  const file = join(saveBlocks(t, 'docs/untrusted.md'), 'form.js');
  const code = readFileSync(file, 'utf8').replace(
    'createOnDemandPool()',
    `createOnDemandPool({ allowAddress: (ip) => ip === '${sshd.host}' })`,
  );
  writeFileSync(file, `${code}export { bastions, publicKey };`);
  const { bastions, publicKey, test, dial } = await import(file);
  t.teardown(() => bastions.close({ drainMs: 0 }));
  sshd.authorize(publicKey);
  const form = { host: sshd.address, username: sshd.username, db: echo.address };
  const [{ fingerprint }] = sshd.hostKeys;

  for (const hostKey of [undefined, null, ''])
    t.has(await test({ ...form, hostKey }), { reason: 'host-key-unknown', confirm: { fingerprint } });
  const stored = JSON.parse(JSON.stringify((await test(form)).confirm));
  for (const hostKey of [stored, fingerprint]) t.strictSame(await test({ ...form, hostKey }), { ok: true });
  t.equal(await roundTrip(await dial('acme', { ...form, hostKey: stored })), 'hello');

  t.match(await test({ ...form, hostKey: makeKey().publicKey }), {
    reason: 'host-key-changed',
    confirm: { fingerprint },
    warning: /impersonating/,
  });
  t.has(await test({ ...form, host: '' }), { reason: 'config', field: 'host' });
  t.has(await test({ ...form, hostKey: stored, db: undefined }), { reason: 'config', field: 'target' });
  for (const hostKey of ['junk', ' '])
    t.has(await test({ ...form, hostKey }), { reason: 'config', field: 'hostKey' });
});
