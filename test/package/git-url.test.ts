import t from 'tap';
import { checkout, copyOfSources, fetchPage, hasNativeBinding, install, run } from '../fixtures/consumer.js';

// npm installs the development tools, builds, and compiles ssh2's binding twice on the way.
t.setTimeout(900_000);

const repository = copyOfSources();
const git = (...args) =>
  run(repository, 'git', '-c', 'user.name=test', '-c', 'user.email=test@localhost', ...args);
await git('init');
await git('add', '.');
await git('commit', '--no-gpg-sign', '--no-verify', '-m', 'Sources');
const project = await install(`git+file://${repository}`);

t.test('installed from a git URL, it builds itself and fetches a page through a real sshd', async (t) => {
  t.equal(await fetchPage(project, 'import'), 'hello from /page');
  t.equal(await fetchPage(project, 'require'), 'hello from /page');
});

const skip = !(await hasNativeBinding(checkout)) && "this machine did not build ssh2's binding for this Node";
t.test("it did so with ssh2's native binding", { skip }, async (t) => {
  t.equal(await hasNativeBinding(project), true);
});
