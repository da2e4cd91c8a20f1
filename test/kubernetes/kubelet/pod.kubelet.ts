// `npm run test:kubelet`, as root: kubectl, through the apiserver, the service and sshd, to a real kubelet's pod.
import type { ChildProcess } from 'node:child_process';
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { nodeObject, startControlPlane } from '../../fixtures/kubernetes/control-plane.js';
import {
  CONTROL_PLANE_IP,
  IMAGE,
  NODE_IP,
  POD_CIDR,
  startRealNode,
} from '../../fixtures/kubernetes/real-node.js';
import { KUBELET_SYSCTLS, leaksOf, startSandbox } from '../../fixtures/kubernetes/sandbox.js';
import { buildService, deployFile, startService } from '../../fixtures/kubernetes/service.js';
import { tempDir } from '../../fixtures/processes.js';
import { startSshd } from '../../fixtures/sshd.js';
import { until, within } from '../../fixtures/waits.js';

t.setTimeout(600_000);
t.bail = true;
const sysctls = () => Object.keys(KUBELET_SYSCTLS).map((name) => readFileSync(`/proc/sys/${name}`, 'utf8'));
const sysctlsBefore = sysctls();

await t.test('nothing starts in a sandbox that could write to this machine', async (t) => {
  t.match(leaksOf(process.pid).join(), /net namespace.*\/proc\/sys\/vm.*kernel\/panic is the machine's own/);
  const folder = tempDir();
  const sandbox = await startSandbox([folder], { PATH: '/usr/bin:/usr/sbin' });
  t.teardown(() => sandbox.stop());
  t.same(leaksOf(sandbox.pid), []);
  t.throws(() => sandbox.run('touch', join(folder, 'file')), /Read-only file system/);
  sandbox.run('mount', '-o', 'remount,bind,rw', folder);
  t.throws(() => sandbox.start('true'), { message: `Not starting true: ${folder} is writable` });
});

const node = await startRealNode();
t.teardown(() => node.stop());
const dir = tempDir();
const socketPath = join(dir, 'egress.sock');
const cluster = await startControlPlane(CONTROL_PLANE_IP);
t.teardown(() => cluster.stop());
await cluster.startApiserver(
  deployFile('egress-unix.yaml').replace('/run/tunnelpool/egress.sock', socketPath),
);
await cluster.kubectl(['apply', '-f', '-'], deployFile('manifests.yaml'));
await node.join('real', cluster.server, cluster.ca);

// At this level sshd logs the target of each channel.
const options = { flavour: 'openssh' as const, port: 2222, config: ['LogLevel DEBUG1'] };
const sshd = await startSshd({ ...options, host: NODE_IP, prefix: node.prefix });
const idleSshd = await startSshd({ ...options, host: CONTROL_PLANE_IP });
t.teardown(() => Promise.all([sshd.stop(), idleSshd.stop()]));
const carried = (target: string) => sshd.log().split(`target ${target}`).length - 1;
const KUBELET = `${NODE_IP} port 10250`;

buildService();
const service = await startService([
  ...[`--listen=${socketPath}`, `--kubeconfig=${await cluster.serviceKubeconfig()}`],
  ...[`--ssh-user=${sshd.username}`, `--ssh-key=${sshd.userKey.path}`, `--ssh-port=${sshd.port}`],
  ...[`--known-hosts=${sshd.dir}/known_hosts`, '--probe-seconds=2'],
]);
t.teardown(() => service.kill());

function watch(child: ChildProcess) {
  let output = '';
  child.stdout!.on('data', (chunk) => (output += chunk));
  return (pattern: RegExp) => until(() => pattern.exec(output), `${pattern} from kubectl`);
}

await t.test('the kubelet runs a pod, and answers the default probe', async (t) => {
  await service
    .reaches('ready', 'real')
    .catch((cause) => Promise.reject(new Error(node.log().slice(-4000), { cause })));
  const command = ['sh', '-c', 'echo started; echo served >/tmp/index.html; exec httpd -f -p 8080 -h /tmp'];
  const readinessProbe = { tcpSocket: { port: 8080 }, periodSeconds: 1 };
  const containers = [{ name: 'main', image: IMAGE, imagePullPolicy: 'Never', command, readinessProbe }];
  await cluster.create({
    apiVersion: 'v1',
    kind: 'Pod',
    metadata: { name: 'web' },
    spec: { nodeName: 'real', containers },
  });
  const { code } = await cluster.tryKubectl(['wait', '--for=condition=Ready', '--timeout=100s', 'pod/web']);
  t.equal(code, 0, 'the pod is Ready', { log: node.log().slice(-4000) });
  await t.resolves(until(async () => (await service.nodes()).real?.kubelet === 'ok'));
});

await t.test('logs', async (t) => {
  t.equal(await cluster.kubectl(['logs', 'web']), 'started\n');
  t.ok(carried(KUBELET) > 0, 'through the tunnel');
});

await t.test('exec and cp carry data both ways, and an exit code', async (t) => {
  const [data, before] = [randomBytes(2 ** 20).toString('hex'), carried(KUBELET)];
  const { code, stdout } = await cluster.tryKubectl(
    ['exec', '-i', 'web', '--', 'sh', '-c', 'cat; exit 7'],
    data,
  );
  t.same([code, stdout === data], [7, true]);
  writeFileSync(join(dir, 'sent'), data);
  await cluster.kubectl(['cp', join(dir, 'sent'), 'web:/tmp/file']);
  await cluster.kubectl(['cp', 'web:/tmp/file', join(dir, 'back')]);
  t.ok(readFileSync(join(dir, 'back'), 'utf8') === data);
  t.ok(carried(KUBELET) >= before + 3, 'each through the tunnel');
});

await t.test('port-forward', async (t) => {
  const before = carried(KUBELET);
  const child = cluster.spawnKubectl('port-forward', '--address=127.0.0.1', 'web', ':8080');
  t.teardown(() => void child.kill());
  const [address] = await watch(child)(/127\.0\.0\.1:\d+(?= ->)/);
  t.equal(await (await fetch(`http://${address}/`)).text(), 'served\n');
  t.ok(carried(KUBELET) > before, 'through the tunnel');
});

await t.test(
  "a pod's address goes through the node with its podCIDR, though another is Ready and idle",
  async (t) => {
    await cluster.kubectl(['patch', 'node', 'real', '-p', JSON.stringify({ spec: { podCIDR: POD_CIDR } })]);
    const idle = nodeObject('idle', { InternalIP: CONTROL_PLANE_IP }) as { status: object };
    await cluster.create({
      ...idle,
      status: { ...idle.status, conditions: [{ type: 'Ready', status: 'True' }] },
    });
    await service.reaches('ready', 'idle');
    t.equal(
      await cluster.kubectl(['get', '--raw', '/api/v1/namespaces/default/pods/web:8080/proxy/']),
      'served\n',
    );
    t.match(sshd.log(), /target 198\.51\.100\.\d+ port 8080/);
    t.notMatch(idleSshd.log(), 'port 8080');
  },
);

await t.test(
  'without the tunnels nothing gets through, and kubectl takes a cut exec for a success',
  async (t) => {
    const child = cluster.spawnKubectl('exec', 'web', '--', 'sh', '-c', 'echo running; sleep 600; exit 1');
    await watch(child)(/running/);
    const exited = once(child, 'exit');
    await Promise.all([sshd.stop(), idleSshd.stop()]);
    t.same(await within(exited, 'kubectl to end'), [0, null]);
    t.match(await cluster.tryKubectl(['logs', 'web']), { code: 1, stderr: `for ${NODE_IP}:10250` });
  },
);

t.same(sysctls(), sysctlsBefore, "this machine's own settings are as they were");
