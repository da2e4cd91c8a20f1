import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t, { type Test } from 'tap';
import { parseOptions } from '../../examples/apiserver-to-node/service/options.js';
import { Tunnels } from '../../examples/apiserver-to-node/service/tunnels.js';
import { hostCertificate } from '../fixtures/host-certificates.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';
import { record, until } from '../fixtures/waits.js';

t.capture(console, 'log');
const sshd = await startSshd();
const silent = await startStall('silence');
t.teardown(() => Promise.all([sshd.stop(), silent.close()]));
const knownHosts = join(sshd.dir, 'trusted');
writeFileSync(knownHosts, `* ${sshd.hostKeys[0]!.publicKey}\n`);

function follow(t: Test, count: number, sshPort: number, ...flags: string[]) {
  const tunnels = new Tunnels(
    parseOptions([
      ...['--listen=/unused', `--ssh-user=${sshd.username}`, `--ssh-key=${sshd.userKey.path}`],
      ...[`--ssh-port=${sshPort}`, `--known-hosts=${knownHosts}`],
      ...[`--probe-url=http://${silent.address}/healthz`, '--probe-seconds=1', ...flags],
    ]),
  );
  t.teardown(() => tunnels.close());
  const node = { addresses: [{ type: 'InternalIP', address: sshd.host }], podCidrs: [], isReady: true };
  tunnels.follow(new Map(Array.from({ length: count }, (_, index) => [`node-${index}`, node])));
  return tunnels;
}

t.test('adds a large cluster in steps, and all of it', async (t) => {
  const tunnels = follow(t, 60, await freePort());
  t.equal(tunnels.report().length, 25);
  await t.resolves(until(() => tunnels.report().length === 60));
});

t.test('logs in with the key that its file holds by then', async (t) => {
  const key = makeKey();
  const tunnels = follow(t, 1, sshd.port, `--ssh-key=${key.path}`, '--probe-seconds=3600');
  await until(() => tunnels.report()[0]?.error?.startsWith('auth'));
  // The service itself would try again within 30 s.
  const logIn = () => tunnels.pool.reconnect('node-0');
  writeFileSync(key.path, sshd.userKey.privateKey.slice(0, 100));
  await t.rejects(logIn(), 'half a key fails only that login');
  writeFileSync(key.path, sshd.userKey.privateKey);
  await t.resolves(logIn());
});

t.test('trusts a new node by a @cert-authority line', async (t) => {
  const [authority, hostKey] = [makeKey(), makeKey()];
  writeFileSync(`${hostKey.path}-cert.pub`, hostCertificate(authority, hostKey));
  const added = await startSshd({
    hostKeys: [hostKey],
    config: [`HostCertificate ${hostKey.path}-cert.pub`],
  });
  t.teardown(() => added.stop());
  writeFileSync(`${authority.path}.hosts`, `@cert-authority * ${authority.publicKey}\n`);
  const tunnels = follow(t, 1, added.port, `--known-hosts=${authority.path}.hosts`);
  await t.resolves(until(() => tunnels.report()[0]?.state === 'ready'));
});

t.test('evicts a tunnel whose probes get no answer, and takes it back at any answer', async (t) => {
  const states = record<{ to: string; error?: Error }>(follow(t, 1, sshd.port).pool, 'state');
  const { error } = await until(() => states.find(({ to }) => to === 'backoff'), 'an eviction', 90_000);
  t.match(error, { reason: 'unhealthy', message: /3 times in a row/ });
  await silent.close();
  await t.resolves(until(() => states.at(-1)?.to === 'ready'));
});
