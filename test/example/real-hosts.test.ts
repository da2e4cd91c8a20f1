import { writeFileSync } from 'node:fs';
import { createServer } from 'node:http';
import { join } from 'node:path';
import t from 'tap';
import { runExample } from '../fixtures/example.js';
import { listen } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';

const [first, second] = [await startSshd(), await startSshd()];
const hung = await startStall('silence');
let served = 0;
const kubelet = await listen(createServer((_request, response) => response.end(String(++served))));
t.teardown(() => Promise.all([first, second, hung, kubelet].map((server) => server.close())));

const knownHosts = join(tempDir(), 'known_hosts');
writeFileSync(knownHosts, `* ${first.hostKeys[0]!.publicKey}\n`);
const run = (kubeletHost: string, file: string, ...hosts: { address: string }[]) =>
  runExample(
    ...['--key', first.userKey.path, '--known-hosts', file, '--seconds', '1'],
    ...['--kubelet-url', `http://${kubeletHost}:${kubelet.port}/healthz`],
    ...hosts.map(({ address }) => `${first.username}@${address}`),
  );

t.test("reaches each kubelet through its own node's real sshd", async (t) => {
  const { code, stdout } = await run('127.0.0.1', knownHosts, first, second);
  t.equal(code, 0);
  for (const { address } of [first, second]) t.match(stdout, `${address}  kubelet answers through its own`);
  t.match(stdout, `\n${served} requests succeeded, 0 failed`);
});

t.test('lets another node stand in for one that hangs', async (t) => {
  const { code, stdout } = await run('{host}', knownHosts, hung, first);
  t.equal(code, 0);
  t.match(stdout, `${hung.address}  kubelet answers through another node's`);
});

t.test('refuses a host whose key is not known', async (t) => {
  const empty = join(tempDir(), 'known_hosts');
  writeFileSync(empty, '');
  t.match(await run('127.0.0.1', empty, first), {
    code: 1,
    stdout: /host-key-unknown[^]*\n0 requests succeeded/,
  });
});
