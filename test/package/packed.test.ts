import { existsSync, readFileSync, symlinkSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { checkout, fetchPage, hasNativeBinding, install, pack, run } from '../fixtures/consumer.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { killTree, spawnOwned } from '../fixtures/processes.js';
import { until } from '../fixtures/waits.js';

const { tarball, files } = await pack();
const { exports, devDependencies } = JSON.parse(readFileSync(join(checkout, 'package.json'), 'utf8'));
const entryPoints = Object.keys(exports)
  .filter((path) => !path.endsWith('.json'))
  .map((path) => join('tunnelpool', path));
const withoutPeer = entryPoints.filter((name) => !['tunnelpool/metrics', 'tunnelpool/undici'].includes(name));
const project = await install(
  '--ignore-scripts',
  '--omit=optional',
  tarball,
  `@types/node@${devDependencies['@types/node']}`,
);

t.test('the package holds only what users need', async (t) => {
  t.strictSame(files.filter((file) => !/^dist\/.*\.(c?js|d\.c?ts)$/.test(file)).sort(), [
    'CHANGELOG.md',
    'LICENSE',
    'README.md',
    'dist/resume/keeper.py',
    'package.json',
  ]);
});

t.test("it fetches a page through a real sshd without ssh2's native binding", async (t) => {
  t.equal(await hasNativeBinding(project), false);
  t.equal(await fetchPage(project, 'import'), 'hello from /page');
  t.equal(await fetchPage(project, 'require'), 'hello from /page');
});

t.test('import and require give the same module, for each entry point that needs no peer', async (t) => {
  for (const name of withoutPeer) {
    const script = `const required = require('${name}'); import('${name}').then((imported) => console.log(imported === required))`;
    t.equal(await run(project, process.execPath, '-e', script), 'true\n', name);
  }
});

t.test("its types compile in a strict project that has no types but Node's", async (t) => {
  const imports = withoutPeer.map((name) => `import '${name}';`);
  writeFileSync(
    join(project, 'typed.mts'),
    `${imports.join('\n')}
    import { createPool } from 'tunnelpool';
    const pool = createPool({ hosts: [] });
    pool.on('state', ({ host, retryInMs }) => host.length + (retryInMs ?? 0));
    // @ts-expect-error There is no such event.
    pool.on('error', () => {});
    // @ts-expect-error A port is no address.
    void pool.dial(80);`,
  );
  const flags = ['--noEmit', '--strict', '--module', 'nodenext', '--target', 'es2022', '--types', 'node'];
  const errors = await run(project, join(checkout, 'node_modules/.bin/tsc'), ...flags, 'typed.mts').catch(
    (error) => error.stdout || error,
  );
  t.equal(errors, '');
});

t.test('the command is installed', async (t) => {
  t.match(await run(project, join(project, 'node_modules/.bin/tunnelpool'), '--help'), /tunnelpool check/);
});

t.test('prom-client is not installed with it, and only metrics need it', async (t) => {
  const peer = join(project, 'node_modules/prom-client');
  const loadMetrics = () =>
    run(project, process.execPath, '-p', "typeof require('tunnelpool/metrics').registerMetrics");
  const metricsOfCommand = async () => {
    const [status, nobody] = [await freePort(), await freePort()];
    const args = ['--status', `${status}`, '-F', 'none', `me@127.0.0.1:${nobody}`];
    const env = { PATH: process.env.PATH, HOME: process.env.HOME };
    const child = spawnOwned(
      join(project, 'node_modules/.bin/tunnelpool'),
      ['-oIdentityAgent=none', '-i', makeKey().path, ...args],
      { env },
    );
    t.teardown(() => killTree(child));
    const response = await until(() => fetch(`http://127.0.0.1:${status}/metrics`).catch(() => undefined));
    return `${response.status} ${await response.text()}`;
  };
  t.notOk(existsSync(peer));
  await t.rejects(loadMetrics(), { stderr: /Cannot find package 'prom-client'/ });
  t.match(await metricsOfCommand(), /^501 .*needs the package prom-client/);

  symlinkSync(join(checkout, 'node_modules/prom-client'), peer);
  t.equal(await loadMetrics(), 'function\n');
  t.match(await metricsOfCommand(), /^200 [^]*^tunnelpool_hosts/m);
});

t.test('undici is not installed with it, and only the dispatcher needs it', async (t) => {
  const script = `const { createPool } = require('tunnelpool');
    const { startTestHost } = require('tunnelpool/testing');
    const { createDispatcher } = require('tunnelpool/undici');
    const web = require('node:http').createServer((_, response) => response.end('hello'));
    web.listen(0, '127.0.0.1', async () => {
      const bastion = await startTestHost();
      const pool = createPool({ hosts: [bastion.host] });
      const dispatcher = createDispatcher(pool);
      console.log(await (await fetch('http://127.0.0.1:' + web.address().port, { dispatcher })).text());
      for (const each of [dispatcher, pool, bastion, web]) await each.close();
    });`;
  const visit = (...flags) => run(project, process.execPath, ...flags, '-e', script);
  const add = (version) =>
    run(
      project,
      'npm',
      'install',
      '--prefer-offline',
      '--no-audit',
      '--ignore-scripts',
      '--omit=optional',
      `undici@${version}`,
    );

  t.notOk(existsSync(join(project, 'node_modules/undici')));
  await t.rejects(visit(), { stderr: /Cannot find package 'undici'/ });
  // npm would refuse one that is outside the range of the peer.
  await add(5);
  await t.rejects(visit(), { stderr: /createDispatcher needs undici 7 or later/ });
  await add('7.0.0');
  t.equal(await visit(), 'hello\n');
  t.equal(await visit('--no-experimental-require-module'), 'hello\n', 'the CommonJS copy');
  if (Number.parseInt(process.versions.node) < 22) return;
  await add(8);
  t.equal(await visit(), 'hello\n', "undici 8 takes only a kind of handler that Node's fetch may not have");
});
