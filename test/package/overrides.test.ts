// The step of docs/ssh2.md by which a user takes a fix of ssh2 before we pin it. The fix is played by a copy of ssh2 with
// a higher version, which has a new marker, as the fix for Terrapin had.
import { cpSync, readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { checkout, fetchPage, install, pack, run } from '../fixtures/consumer.js';
import { tempDir } from '../fixtures/processes.js';

const FLAGS = ['--ignore-scripts', '--omit=optional'];
const MARKER = 'a-later-fix-c@example.org';

function edit(path, change) {
  writeFileSync(path, change(readFileSync(path, 'utf8')));
}

async function laterSsh2() {
  const copy = tempDir();
  for (const name of ['package.json', 'lib'])
    cpSync(join(checkout, 'node_modules/ssh2', name), join(copy, name), {
      recursive: true,
      filter: (path) => !path.endsWith('/build'),
    });
  edit(join(copy, 'package.json'), (text) =>
    JSON.stringify({ ...JSON.parse(text), version: '1.99.0', scripts: {} }),
  );
  for (const name of ['Protocol.js', 'kex.js'])
    edit(join(copy, 'lib/protocol', name), (text) => text.replace(/'ext-info-c',/g, `$& '${MARKER}',`));
  return join(copy, (await run(copy, 'npm', 'pack', '--silent')).trim());
}

t.test('the documented override installs a later ssh2, which works and announces its fix', async (t) => {
  const [{ tarball }, later] = await Promise.all([pack(), laterSsh2()]);
  const project = await install(...FLAGS, tarball);
  const [, block] = /```json\n(.*?)```/s.exec(readFileSync(join(checkout, 'docs/ssh2.md'), 'utf8'));
  const step = JSON.parse(block.replace(/"\d+\.\d+\.\d+"/, JSON.stringify(`file:${later}`)));
  edit(join(project, 'package.json'), (text) => JSON.stringify({ ...JSON.parse(text), ...step }));
  await run(project, 'npm', 'update', 'ssh2', '--prefer-offline', '--no-audit', '--no-fund', ...FLAGS);
  t.match(await run(project, 'npm', 'ls', 'ssh2'), /ssh2@1\.99\.0/);
  t.equal(await fetchPage(project, 'import'), 'hello from /page');

  const firstBytes = `
    const { connect, insecureAcceptAnyHostKey } = require('tunnelpool');
    const server = require('node:net').createServer((socket) => {
      socket.on('data', (bytes) => bytes.includes('ext-info-c') && socket.end()).pipe(process.stdout);
      socket.write('SSH-2.0-Mock\\r\\n');
    });
    server.listen(0, '127.0.0.1', () => {
      const options = { username: 'any', auth: { password: 'any' }, hostKeys: insecureAcceptAnyHostKey() };
      connect('127.0.0.1:' + server.address().port, options).catch(() => server.close());
    });`;
  const sent = await run(project, process.execPath, '-e', firstBytes);
  t.match(sent, /^SSH-2\.0-ssh2js1\.99\.0\r\n/);
  t.match(sent, MARKER);
});
