// ssh2 has ChaCha20's Poly1305 in WebAssembly, which it starts as it loads.
import { execFile } from 'node:child_process';
import { join } from 'node:path';
import { promisify } from 'node:util';
import t from 'tap';
import { makeKey } from '../../fixtures/keys.js';
import { own } from '../../fixtures/scene.js';
import { runScript } from '../../fixtures/script.js';
import { loginBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';

const CHACHA = 'chacha20-poly1305@openssh.com';
const key = makeKey({ passphrase: 'open sesame' });
const sshd = await own(
  t,
  startSshd({ flavour: 'openssh', authorizedKeys: [key.publicKey], config: ['RekeyLimit 64K'] }),
);
const narrow = await own(t, startSshd({ flavour: 'openssh', config: [`Ciphers ${CHACHA}`] }));

const node = [process.execPath, '--input-type=module'];
const RUNTIMES = {
  '--jitless': [...node, '--jitless'],
  'ulimit -v': ['sh', '-c', 'ulimit -v 4000000 && exec "$@"', 'sh', ...node],
};

const body = `
  // A failure to start would end the process by now.
  await new Promise((resolve) => setTimeout(resolve, 100));
  const run = async (host, options) => {
    try {
      const tunnel = await connect(host, { ...login, ...options });
      const { stdout } = await tunnel.exec('head -c 300000 /dev/zero');
      await tunnel.close();
      return stdout.length;
    } catch ({ message }) {
      return message;
    }
  };
  console.log(JSON.stringify([
    await run(input.host, { auth: input.auth }),
    await run(input.host, { algorithms: { cipher: ['${CHACHA}', 'aes128-ctr'] } }),
    await run(input.host, { algorithms: { cipher: ['${CHACHA}'] } }),
    await run(input.narrow),
  ]));`;

for (const [name, runtime] of Object.entries(RUNTIMES)) {
  t.test(
    `under ${name} it connects with AES, and names WebAssembly where only ChaCha20 would do`,
    async (t) => {
      const auth = { privateKey: key.privateKey, passphrase: 'open sesame' };
      const input = { host: sshd.address, narrow: narrow.address, auth };
      const { code, stdout, stderr } = await runScript(sshd, body, input, {}, runtime).ended();
      t.equal(code, 0, stderr);
      const [usual, listed, ...chachaOnly] = JSON.parse(stdout);
      t.same([usual, listed], [300_000, 300_000]);
      // Later versions of Node need less address space for WebAssembly where there is little.
      if (name === 'ulimit -v' && chachaOnly.every((each) => each === 300_000)) return;
      for (const message of chachaOnly) t.match(message, /needs WebAssembly.*--jitless.*ulimit -v.*AES/);
    },
  );
}

t.test('each entry point, and the command, loads alone under --jitless or says why not', async (t) => {
  const run = async (...args) =>
    (
      await promisify(execFile)(process.execPath, ['--jitless', ...args], {
        cwd: join(import.meta.dirname, '../../..'),
      })
    ).stdout;
  const load = (name, then = "'loaded'") =>
    run(
      '--input-type=module',
      '-e',
      `const entry = await import('tunnelpool/${name}'); console.log(${then})`,
    );
  for (const name of ['http', 'proxy', 'ssh-config']) t.equal(await load(name), 'loaded\n', name);
  t.match(await load('testing', 'await entry.startTestHost().catch(String)'), /needs WebAssembly/);
  await t.rejects(load('undici'), { stderr: /undici needs WebAssembly.*--jitless/ });
  const config = sshConfig(...loginBlock('node', sshd));
  t.match(await run('dist/cli/main.js', 'check', '-F', config, 'node'), /^node +ok/m);
});
