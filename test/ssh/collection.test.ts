// What the garbage collector must be able to take, and what it must not.
import t from 'tap';
import { own } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';

const sshd = await own(t, startSshd());

t.test("the wait for a policy's verdict on another call's key ends after a collection too", async (t) => {
  const script = runScript(
    sshd,
    `
    const { acceptsKey } = await import('./dist/ssh/reverify.js');
    const { checkDefaults, hostSettings } = await import('./dist/ssh/settings.js');
    const hostKeys = { verify: () => new Promise(() => {}) };
    const settings = hostSettings(input.host, checkDefaults({ ...login, hostKeys }));
    const key = { type: 'ssh-ed25519', blob: Buffer.from(input.key, 'base64'), host: settings.name };
    const accepts = acceptsKey(key, settings, 500);
    setImmediate(gc);
    const keepsProcessAlive = setTimeout(() => {}, 20_000);
    console.log(await accepts);
    clearTimeout(keepsProcessAlive);`,
    { host: sshd.address, key: sshd.hostKeys[0].publicKey.split(' ')[1] },
  );
  t.strictSame(await script.ended(), { code: 0, stdout: 'false\n', stderr: '' });
});
