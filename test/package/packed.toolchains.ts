// npm run test:toolchains: the packed package in a CommonJS project, with the real jest, tsc, webpack and esbuild.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { build } from 'esbuild';
import t from 'tap';
import webpack from 'webpack';
import { checkout, install, pack, run } from '../fixtures/consumer.js';
import { startKeeperHost } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { startHttp } from '../fixtures/targets.js';

// It builds, installs and then runs each tool, which on a busy machine outlasts the usual limit.
t.setTimeout(900_000);

const { exports, devDependencies } = JSON.parse(readFileSync(join(checkout, 'package.json'), 'utf8'));
const entryPoints = Object.keys(exports)
  .filter((path) => !path.endsWith('.json'))
  .map((path) => join('tunnelpool', path));
const peers = ['@types/node', 'prom-client', 'undici'].map((name) => `${name}@${devDependencies[name]}`);
const project = await install('--ignore-scripts', '--omit=optional', (await pack()).tarball, ...peers);

const key = makeKey({ passphrase: 'open sesame' });
// This server has ML-KEM, which comes from a dependency that is ESM only.
const sshd = await startKeeperHost({ flavour: 'openssh-10', authorizedKeys: [key.publicKey] });
const web = await startHttp();
t.teardown(() => Promise.all([sshd.close(), web.close()]));

const write = (name, text) => writeFileSync(join(project, name), text);
const node = (...args) => run(project, process.execPath, ...args);
/** What a tool says when it fails, or nothing. */
const complaintsOf = (tool, ...args) =>
  node(join(checkout, 'node_modules/.bin', tool), ...args).then(
    () => '',
    (error) => error.stdout + error.stderr || error,
  );

write(
  'visit.js',
  `const { readdirSync, readFileSync } = require('node:fs');
  const { get } = require('node:http');
  const { text } = require('node:stream/consumers');
  const workers = require('node:worker_threads');
  const { connect, createPool, pinnedHostKeys, TunnelError } = require('tunnelpool');
  const { httpAgent } = require('tunnelpool/http');
  const { registerMetrics } = require('tunnelpool/metrics');
  const { forwardLocal } = require('tunnelpool/proxy');
  const { resolveHost } = require('tunnelpool/ssh-config');

  const options = {
    username: ${JSON.stringify(sshd.username)},
    auth: { privateKey: readFileSync(${JSON.stringify(key.path)}), passphrase: 'open sesame' },
    hostKeys: pinnedHostKeys([${JSON.stringify(sshd.hostKeys[0].publicKey)}]),
    algorithms: { kex: ['mlkem768x25519-sha256'] },
  };

  module.exports = async () => {
    // A key thread that fails leaves its work to the main thread, so the login alone would not show it.
    let threadDerivedKey = false;
    const { emit } = workers.Worker.prototype;
    workers.Worker.prototype.emit = function (event, reply) {
      threadDerivedKey ||= event === 'message' && reply.bytes?.length > 0;
      return emit.apply(this, arguments);
    };
    const pool = createPool({ hosts: ['${sshd.address}'], ...options, resume: true });
    try {
      registerMetrics(pool)();
      await pool.ready({ signal: new AbortController().signal });
      const response = await new Promise((resolve, reject) => {
        get('http://${web.address}/page', { agent: httpAgent(pool) }, resolve).on('error', reject);
      });
      const page = await text(response);
      const keepers = readdirSync(${JSON.stringify(sshd.tmp)}).length;
      const errors = await Promise.all(
        [
          pool.dial('127.0.0.1:${await freePort()}'),
          connect('127.0.0.1:${await freePort()}', options),
          forwardLocal(pool, {}),
          resolveHost(''),
        ].map((call) => call.catch((error) => error instanceof TunnelError && error.reason)),
      );
      // jest has an Error of its own, of which Node's errors are no instances.
      const { message } = await connect('127.0.0.1:${await freePort()}', options).catch((error) => error);
      return { page, keepers, threadDerivedKey, errors, namesCause: message.includes('ECONNREFUSED') };
    } finally {
      await pool.close({ drainMs: 0 });
    }
  };`,
);
const visited = {
  page: 'hello from /page',
  keepers: 1,
  threadDerivedKey: true,
  namesCause: true,
  errors: ['target-unreachable', 'unreachable', 'config', 'config'],
};

write(
  'main.mjs',
  `import { TunnelError } from 'tunnelpool';
  import required from './required.js';
  import visit from './visit.js';
  visit().then((result) => console.log(JSON.stringify({ ...result, oneClass: required.TunnelError === TunnelError })));`,
);
write('required.js', `exports.TunnelError = require('tunnelpool').TunnelError;`);
const resultOf = async (...args) => JSON.parse(await node(...args));

t.test('Node has one copy for import and require', async (t) => {
  t.strictSame(await resultOf('main.mjs'), { ...visited, oneClass: true });
});

t.test('a Node that may not require ESM takes the CommonJS copy', async (t) => {
  const script = `require('./visit.js')().then((result) => console.log(JSON.stringify(result)))`;
  t.strictSame(await resultOf('--no-experimental-require-module', '-e', script), visited);
});

t.test('jest, with no settings', async (t) => {
  write(
    'visit.test.js',
    `jest.setTimeout(120_000);
    test('a visit', async () => expect(await require('./visit.js')()).toEqual(${JSON.stringify(visited)}));
    test.each(${JSON.stringify(entryPoints)})('%s has its exports', (name) => {
      const script = \`JSON.stringify(Object.keys(require('\${name}')))\`;
      const inNode = require('node:child_process').execFileSync(process.execPath, ['-p', script]);
      expect(Object.keys(require(name)).sort()).toEqual(JSON.parse(inNode).sort());
    });`,
  );
  t.equal(await complaintsOf('jest', '--cacheDirectory', join(project, '.jest')), '');
});

t.test('webpack, minified, with only ssh2 left out', async (t) => {
  const stats = await new Promise((resolve, reject) => {
    const settings = {
      context: project,
      mode: 'production',
      target: 'node',
      entry: './main.mjs',
      externals: { ssh2: 'commonjs ssh2' },
      output: { path: join(project, 'webpack') },
    };
    webpack(settings, (error, stats) => (error ? reject(error) : resolve(stats)));
  });
  t.same(stats.toJson({ all: false, errors: true }).errors, []);
  const inputs = [...stats.compilation.fileDependencies];
  t.ok(inputs.some((path) => path.endsWith('/tunnelpool/dist/index.js')));
  t.same(
    inputs.filter((path) => path.includes('/node_modules/ssh2/')),
    [],
    'nothing leads it to a .node file',
  );
  t.strictSame(await resultOf('webpack/main.js'), { ...visited, oneClass: true });
});

t.test('esbuild, minified', async (t) => {
  await build({
    absWorkingDir: project,
    entryPoints: ['main.mjs'],
    outfile: 'esbuild/main.js',
    bundle: true,
    minify: true,
    platform: 'node',
    external: ['*.node', 'cpu-features'],
  });
  t.strictSame(await resultOf('esbuild/main.js'), { ...visited, oneClass: true });
});

write(
  'required.ts',
  `${entryPoints.map((name, index) => `export * as entry${index} from '${name}';`).join('\n')}
  import { createPool, createSocket, TunnelError, type TunnelSocket } from 'tunnelpool';
  import { forwardLocal } from 'tunnelpool/proxy';
  const pool = createPool({ hosts: [] });
  export const socket: TunnelSocket = createSocket(pool);
  export const reasonOf = (error: unknown) => error instanceof TunnelError && error.reason;
  // @ts-expect-error A forward needs a target.
  void forwardLocal(pool, { listen: 0 });`,
);
// The class has private members, so a second declaration of it would be another type.
write(
  'imported.mts',
  `import type { TunnelSocket } from 'tunnelpool';
  import { socket } from './required.js';
  export const same: TunnelSocket = socket;`,
);
const projects = {
  // TypeScript 6 takes node10 only with this last flag.
  node10: '--module commonjs --moduleResolution node10 --ignoreDeprecations 6.0 required.ts',
  node16: '--module node16 required.ts imported.mts',
  nodenext: '--module nodenext required.ts imported.mts',
  bundler: '--module preserve required.ts imported.mts',
};
for (const [name, flags] of Object.entries(projects)) {
  t.test(`TypeScript under ${name}`, async (t) => {
    const strict = '--noEmit --strict --skipDefaultLibCheck --target es2022 --lib es2022 --types node';
    t.equal(await complaintsOf('tsc', ...`${strict} ${flags}`.split(' ')), '');
  });
}
