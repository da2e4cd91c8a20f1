import t from 'tap';
import { runExample } from '../fixtures/example.js';

const { code, stdout, stderr } = await runExample();

t.test('keeps every request succeeding while one node hangs and another dies and returns', async (t) => {
  t.same({ code, stderr }, { code: 0, stderr: '' });
  const storyOf = (node: string) => stdout.match(new RegExp(`(?<= s  ${node}  ).*`, 'g'))?.join('\n');
  t.match(storyOf('node-1'), /tunnel ready\n[^]*its own tunnel$/);
  t.match(
    storyOf('node-2'),
    /sshd dies\n[^]*lost[^]*another node's[^]*sshd is back\n[^]*ready\n.*its own tunnel$/,
  );
  t.match(storyOf('node-3'), /^timeout.*version/m);
  t.match(storyOf('node-3'), /another node's tunnel/);
  t.match(stdout, /\n[1-9]\d+ requests succeeded, 0 failed\.\n/);
});

t.test('shows a download that a reset cuts, and that survives it with resume', async (t) => {
  const storyOf = (resume: boolean) =>
    stdout.match(new RegExp(`(?<=resume: ${resume} +)\\S.*`, 'g'))?.join('\n');
  const digest = /A download of 32.0 MiB.* ([0-9a-f]{16}):/.exec(stdout)?.[1];
  t.match(storyOf(false), /is reset.*\nfailed after .*: lost$/);
  t.match(storyOf(true), new RegExp(`is reset.*\npaused\nresumed[^]*\ngot 32.0 MiB.* ${digest}$`));
  t.match(stdout, /the digests match\.\n$/);
});

t.test('exits with 1 when requests fail, and says why', async (t) => {
  const { code, stdout } = await runExample('--kubelet-url', 'http://{host}:10251/healthz');
  t.equal(code, 1);
  t.match(stdout, /FAILED with 502: .*target-unreachable/);
  t.match(stdout, /\n0 requests succeeded, [1-9]\d* failed/);
});

t.test('exits with 2 for arguments that make no sense', async (t) => {
  t.match(await runExample('127.0.0.1'), { code: 2, stderr: /hosts need --key/ });
  t.match(await runExample('--key', 'id'), { code: 2, stderr: /--key needs at least one host/ });
  t.match(await runExample('--kubelet-url', 'x'), { code: 2, stderr: /--kubelet-url "x" is not an http/ });
});
