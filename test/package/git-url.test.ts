import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { checkout, copyOfSources, fetchPage, hasNativeBinding, install, run } from '../fixtures/consumer.js';
import { need, needs, NO_BINDING } from '../fixtures/needs.js';

// npm installs the build tools, builds, and compiles ssh2's binding twice on the way.
t.setTimeout(900_000);
// The optimiser would take much of that time, and speed is not what is tested.
process.env.CFLAGS = process.env.CXXFLAGS = '-O0';

/** Unpacking the tools of the tests and the linter would take most of the time, and `npm ci` has tried those. */
function keepOnlyBuildTools(path) {
  const manifest = JSON.parse(readFileSync(path, 'utf8'));
  const tools = Object.entries(manifest.devDependencies).filter(([name]) =>
    /^(typescript|esbuild|prom-client|undici|@types\/.*)$/.test(name),
  );
  writeFileSync(path, JSON.stringify({ ...manifest, devDependencies: Object.fromEntries(tools) }));
}

async function installFromGit() {
  const repository = copyOfSources();
  keepOnlyBuildTools(join(repository, 'package.json'));
  const git = (...args) =>
    run(repository, 'git', '-c', 'user.name=test', '-c', 'user.email=test@localhost', ...args);
  await git('init');
  await git('add', '.');
  await git('commit', '--no-gpg-sign', '--no-verify', '-m', 'Sources');
  return install(`git+file://${repository}`);
}

const project = needs.git.skip ? undefined : await installFromGit();

t.test(
  'installed from a git URL, it builds itself and fetches a page through a real sshd',
  needs.git,
  async (t) => {
    t.equal(await fetchPage(project, 'import'), 'hello from /page');
    t.equal(await fetchPage(project, 'require'), 'hello from /page');
  },
);

const needsBinding = project ? need(await hasNativeBinding(checkout), NO_BINDING) : needs.git;
t.test("it did so with ssh2's native binding", needsBinding, async (t) => {
  t.equal(await hasNativeBinding(project), true);
});
