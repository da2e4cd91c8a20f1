// The files of examples/serverless, as a reader would copy them into a project of their own.
import { execFile } from 'node:child_process';
import { once } from 'node:events';
import { copyFileSync, mkdirSync, readdirSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { fileURLToPath } from 'node:url';
import t from 'tap';
import { killTree, spawnOwned, tempDir } from '../fixtures/processes.js';
import { startRelay } from '../fixtures/relay.js';
import { startSshd } from '../fixtures/sshd.js';
import { startHttp } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

const root = fileURLToPath(new URL('../..', import.meta.url));

const project = tempDir();
mkdirSync(join(project, 'node_modules'));
symlinkSync(root, join(project, 'node_modules/tunnelpool'));
for (const name of readdirSync(join(root, 'node_modules'))) {
  if (name !== 'tunnelpool')
    symlinkSync(join(root, 'node_modules', name), join(project, 'node_modules', name));
}
writeFileSync(join(project, 'package.json'), '{ "type": "module" }');
for (const name of ['handler.ts', 'build.ts'])
  copyFileSync(join(root, 'examples/serverless', name), join(project, name));

const node = (...args) =>
  new Promise((resolve) => {
    execFile(process.execPath, args, { cwd: project, env: {} }, (error, stdout, stderr) =>
      resolve({ failed: error !== null, output: stdout + stderr }),
    );
  });

t.test('without define and banner, it bundles as CommonJS', async (t) => {
  const script = readFileSync(join(project, 'build.ts'), 'utf8')
    .replace(/^ {2}define:.*?^ {2}\},\n/ms, '')
    .replace("'esm'", "'cjs'")
    .replace('.mjs', '.cjs');
  writeFileSync(join(project, 'build-cjs.mjs'), script);
  t.same(await node('build-cjs.mjs'), { failed: false, output: '' });
  t.match(
    await node('out/handler.cjs'),
    { failed: true, output: /^TunnelError: .*keys/m },
    'it runs as far as its settings',
  );
});

t.test('the bundled function runs alone, and again after its tunnel died during a freeze', async (t) => {
  t.same(await node('--import=tsx', 'build.ts'), { failed: false, output: '' });
  const deployed = tempDir();
  copyFileSync(join(project, 'out/handler.mjs'), join(deployed, 'handler.mjs'));

  const [sshd, web] = [await startSshd(), await startHttp()];
  const relay = await startRelay(sshd);
  const env = {
    SSH_HOST: `${sshd.username}@${relay.address}`,
    SSH_PRIVATE_KEY: sshd.userKey.privateKey,
    SSH_HOST_KEY: sshd.hostKeys[0].publicKey,
    API_URL: `http://${web.address}/users`,
  };
  const runtime = `const { handler } = await import('./handler.mjs');
    process.on('message', () => handler().catch(String).then((result) => process.send(result)));`;
  const child = spawnOwned(process.execPath, ['--input-type=module', '-e', runtime], {
    cwd: deployed,
    env,
    stdio: ['ignore', 'inherit', 'inherit', 'ipc'],
  });
  t.teardown(() => Promise.all([killTree(child), relay.close(), sshd.stop(), web.close()]));
  const call = async () => (child.send('call'), (await within(once(child, 'message'), 'the handler'))[0]);
  const answer = { statusCode: 200, body: 'hello from /users' };

  t.same([await call(), await call()], [answer, answer]);
  t.equal(relay.connections.length, 1, 'a warm call shares the tunnel');
  child.kill('SIGSTOP');
  relay.forget();
  child.kill('SIGCONT');
  t.same(await call(), answer);
  t.ok(relay.connections.length > 1);
});
