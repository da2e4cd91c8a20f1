// What a proxy command's process is given, and what is left of it.
import { execFile } from 'node:child_process';
import { readdirSync, readFileSync } from 'node:fs';
import { promisify } from 'node:util';
import t from 'tap';
import { proxyCommand } from 'tunnelpool/ssh-config';
import { tempDir } from '../fixtures/processes.js';
import { fileWith, isRunning, sshConfig } from '../fixtures/ssh-client.js';
import { readText } from '../fixtures/targets.js';
import { rejection, until, within } from '../fixtures/waits.js';

const anywhere = '127.0.0.1:22';
const descriptors = () => readdirSync('/proc/self/fd').length;

async function run(script, env = {}) {
  const source = `import { proxyCommand, resolveHost } from 'tunnelpool/ssh-config'; ${script}`;
  const options = { env: { ...process.env, ...env } };
  return (await promisify(execFile)(process.execPath, ['--input-type=module', '-e', source], options)).stdout;
}

t.test('its pipes open by name, even once our end is closed', async (t) => {
  const socket = await proxyCommand('cat; cat /dev/stdin; echo b >/dev/stdout').dial(anywhere);
  t.teardown(() => socket.destroy());
  t.equal(await within(readText(socket.end('a')), 'the output'), 'ab\n');
});

t.test('its pipes need no temporary folder, and an exit while it starts leaves no file', async (t) => {
  const dial = `proxyCommand('echo a >/dev/stderr && echo b').dial('${anywhere}')`;
  t.equal(await run(`(await ${dial}).pipe(process.stdout)`, { TMPDIR: '/no/such/folder' }), 'b\n');
  const TMPDIR = tempDir();
  await run(`${dial}; process.exit()`, { TMPDIR });
  t.same(readdirSync(TMPDIR), []);
});

t.test('no descriptor is left, whether it ends, fails, is destroyed or is aborted', async () => {
  await readText(await proxyCommand('true').dial(anywhere));
  const before = descriptors();
  await readText(await proxyCommand('true').dial(anywhere));
  await rejection(readText(await proxyCommand('exit 1').dial(anywhere)));
  await rejection(proxyCommand('a\0b').dial(anywhere));
  (await proxyCommand('sleep 600 | cat').dial(anywhere)).destroy();
  const controller = new AbortController();
  const dial = proxyCommand('cat').dial(anywhere, { signal: controller.signal });
  controller.abort();
  await rejection(dial);
  await until(() => descriptors() <= before);
});

t.test('when this process exits, it may still clean up and say so, and is then killed', async (t) => {
  const exitAfter = async (ending) => {
    const log = fileWith('');
    const wrapper = fileWith(`set -e
      trap 'echo cleaning >/dev/stderr; echo cleaning >&2; echo cleaned >> ${log}' HUP
      echo $$
      while :; do sleep 600 & wait $! || :; done`);
    const configFile = sshConfig(`ProxyCommand sh ${wrapper}`);
    const script = `const { via } = await resolveHost('node', { configFile: '${configFile}' });
      const socket = await via.dial('node:22');
      socket.on('data', (pid) => process.stdout.write(pid, () => { ${ending}; process.exit(); }));`;
    const pid = Number(await run(script));
    t.teardown(() => isRunning(pid) && process.kill(-pid, 'SIGKILL'));
    t.ok(pid > 0);
    await until(() => !isRunning(pid));
    t.equal(readFileSync(log, 'utf8'), 'cleaned\n', ending);
  };
  await Promise.all(['socket.destroy()', '"still open"'].map(exitAfter));
});
