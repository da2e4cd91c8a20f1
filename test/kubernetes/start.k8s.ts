import { spawnSync } from 'node:child_process';
import { once } from 'node:events';
import { connect } from 'node:net';
import { join } from 'node:path';
import t from 'tap';
import { parseAllDocuments } from 'yaml';
import { makeKey } from '../fixtures/keys.js';
import { makeCa } from '../fixtures/kubernetes/certificates.js';
import { writeKubeconfig } from '../fixtures/kubernetes/control-plane.js';
import { buildService, bundle, deployFile, startService } from '../fixtures/kubernetes/service.js';
import { freePort } from '../fixtures/listen.js';
import { needs } from '../fixtures/needs.js';
import { tempDir } from '../fixtures/processes.js';
import { until } from '../fixtures/waits.js';

buildService();
const key = makeKey();
const kubeconfig = writeKubeconfig(`https://127.0.0.1:${await freePort()}`, makeCa('cluster'), {
  token: 'any',
});
const good = [
  `--listen=${join(tempDir(), 'egress.sock')}`,
  ...['--ssh-user=tunnel', `--ssh-key=${key.path}`, '--known-hosts=/dev/null', '--status=127.0.0.1:0'],
  `--kubeconfig=${kubeconfig}`,
];

t.test('refuses to start with a bad option, and names it', async (t) => {
  const cases = {
    '--listen=127.0.0.1:0': /host:port with --tls-cert, --tls-key and --client-ca/,
    '--known-hosts=/no/such/file': /--known-hosts: ENOENT/,
    [`--ssh-key=${key.path}.pub`]: /privateKey|private key/,
    '--ssh-port=0': /--ssh-port must be a whole number from 1/,
    '--address-types=Internal': /--address-types takes a list of InternalIP/,
    '--probe-url=10248': /--probe-url must be an http/,
    '--status=8132': /--status must be host:port/,
    '--kubeconfig=/no/such/file': /ENOENT.*no\/such\/file/,
    '--lisen=/x': /Unknown option '--lisen'/,
  };
  const run = (args: string[]) =>
    spawnSync(process.execPath, [bundle, ...args], { env: {}, encoding: 'utf8', timeout: 30_000 });
  for (const [flag, stderr] of Object.entries(cases))
    t.match(run([...good, flag]), { status: 2, stderr }, flag);
  const { cert, key: tlsKey } = makeCa('egress');
  const tls = ['--listen=127.0.0.1:0', `--tls-cert=${cert}`, `--tls-key=${tlsKey}`];
  for (const notCa of ['/dev/null', tlsKey]) {
    t.match(run([...good, ...tls, `--client-ca=${notCa}`]), {
      status: 2,
      stderr: /--client-ca holds no PEM certificate/,
    });
  }
  t.match(run(good.slice(0, -1)), { status: 2, stderr: /--kubeconfig is required outside a pod/ });
});

t.test('is alive but unready while the apiserver is away, and says for how long', async (t) => {
  const service = await startService(good);
  t.teardown(() => service.kill());
  await until(() => service.events.some(({ event }) => event === 'sync-failed'));
  t.equal((await service.get('/livez')).status, 200);
  const readiness = await service.get('/readyz');
  t.same([readiness.status, await readiness.text()], [503, 'the nodes have not been listed yet\n']);
  const age = await service.metric('egress_seconds_since_sync');
  t.ok((await service.metric('egress_seconds_since_sync')) > age);
});

t.test('starts again on the socket that a killed service left behind', async (t) => {
  await (await startService(good)).kill();
  const service = await startService(good);
  t.teardown(() => service.kill());
  t.equal((await service.get('/livez')).status, 200);
});

t.test("answers on IPv4 and on IPv6 with the Deployment's addresses", needs.ipv6, async (t) => {
  const objects = parseAllDocuments(deployFile('manifests.yaml')).map((document) => document.toJS());
  const args: string[] = objects.find(({ kind }) => kind === 'Deployment').spec.template.spec.containers[0]
    .args;
  const addresses = args
    .filter((arg) => /^--(listen|status)=/.test(arg))
    .map((arg) => arg.replace(/\d+$/, '0'));
  const { cert, key } = makeCa('egress');
  const service = await startService([
    ...good,
    ...addresses,
    `--tls-cert=${cert}`,
    `--tls-key=${key}`,
    `--client-ca=${cert}`,
  ]);
  t.teardown(() => service.kill());
  for (const host of ['127.0.0.1', '::1']) {
    for (const port of [service.egressPort!, service.statusPort]) {
      const socket = connect(port, host);
      await t.resolves(once(socket, 'connect'), host);
      socket.destroy();
    }
  }
});
