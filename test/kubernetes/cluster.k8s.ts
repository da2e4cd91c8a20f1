// One cluster, whose state each test leaves to the next: the apiserver takes seconds to start.
import { randomBytes } from 'node:crypto';
import { once } from 'node:events';
import { appendFileSync, readFileSync, statSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';
import tls from 'node:tls';
import t from 'tap';
import { makeKey } from '../fixtures/keys.js';
import { startBalancer } from '../fixtures/kubernetes/balancer.js';
import { type Certificate, issue, makeCa } from '../fixtures/kubernetes/certificates.js';
import { nodeObject, startControlPlane } from '../fixtures/kubernetes/control-plane.js';
import { startKubelet } from '../fixtures/kubernetes/kubelet.js';
import { buildService, deployFile, type Service, startService } from '../fixtures/kubernetes/service.js';
import { freePort } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startSshd } from '../fixtures/sshd.js';
import { startStall } from '../fixtures/stalls.js';
import { until, within } from '../fixtures/waits.js';

t.setTimeout(600_000);
t.bail = true;
buildService();
const dir = tempDir();
const [socketPath, knownHosts] = [join(dir, 'egress.sock'), join(dir, 'known_hosts')];
const [sshPort, port, healthPort] = [await freePort(), await freePort(), await freePort()];

const cluster = await startControlPlane();
t.teardown(() => cluster.stop());
await cluster.startApiserver(
  deployFile('egress-unix.yaml').replace('/run/tunnelpool/egress.sock', socketPath),
);

async function startNode(index: number, config: string[] = []) {
  const [name, host, hostKey] = [`node-${index}`, `127.0.7.${index}`, makeKey()];
  // At this level sshd logs the target of each channel.
  config = ['LogLevel DEBUG1', ...config];
  const sshd = await startSshd({ flavour: 'openssh', host, port: sshPort, hostKeys: [hostKey], config });
  // The line that the docs give: forwarding, and nothing else.
  const authorized = `restrict,port-forwarding,command="/bin/false" ${sshd.userKey.publicKey}\n`;
  writeFileSync(join(sshd.dir, '.ssh/authorized_keys'), authorized);
  const node = {
    ...{ name, host, sshd },
    kubelet: await startKubelet(name, { host, port, healthPort }, cluster.ca),
    trust: () => appendFileSync(knownHosts, `[${host}]:${sshPort} ${hostKey.publicKey}\n`),
    register: () => cluster.create(nodeObject(name, { InternalIP: host }, port), podOn(name)),
    /** How many connections to that node's kubelet this node's sshd was asked for. */
    carried: (to: { host: string }) => sshd.log().split(`target ${to.host} port ${port}`).length - 1,
  };
  t.teardown(() => Promise.all([sshd.stop(), node.kubelet.stop()]));
  return node;
}

function podOn(nodeName: string) {
  const spec = { nodeName, containers: [{ name: 'main', image: 'none' }] };
  return { apiVersion: 'v1', kind: 'Pod', metadata: { name: `on-${nodeName}` }, spec };
}

const logsOf = ({ name }: { name: string }) => cluster.tryKubectl(['logs', `on-${name}`]);
const goodLogs = ({ name }: { name: string }) => ({ code: 0, stdout: `log of ${name}\n`, stderr: '' });

async function follow({ name }: { name: string }) {
  const child = cluster.spawnKubectl('logs', '-f', `on-${name}`);
  let output = '';
  child.stdout!.on('data', (chunk) => (output += chunk));
  const sees = (line: string) => until(() => output.includes(`${line}\n`), `"${line}" from kubectl logs -f`);
  await sees(`log of ${name}`);
  return { child, sees, output: () => output };
}

const nodes = [await startNode(1), await startNode(2), await startNode(3)] as const;
const [one, two, three] = nodes;
const names = nodes.map(({ name }) => name);
for (const node of nodes) node.trust();
await Promise.all(nodes.map((node) => node.register()));

let flags: string[];
let service: Service;
async function launch(args: string[], overrides: string[] = []) {
  const started = await startService([...args, ...flags, ...overrides]);
  t.teardown(() => started.kill());
  return started;
}

await t.test('the apiserver accepts the manifests, which grant only list and watch on nodes', async (t) => {
  await cluster.kubectl(['label', 'namespace', 'kube-system', 'pod-security.kubernetes.io/warn=restricted']);
  const args = ['apply', '--validate=strict', '--warnings-as-errors', '-f', '-'];
  const { code, stdout, stderr } = await cluster.tryKubectl(args, deployFile('manifests.yaml'));
  t.same({ code, stderr }, { code: 0, stderr: '' }, 'no warning from the restricted pod security level');
  t.match(
    stdout,
    /deployment.apps\/tunnelpool-egress created[^]*poddisruptionbudget.policy\/tunnelpool-egress created/,
  );

  const rightsOf = async (account: string) => {
    const as = `--as=system:serviceaccount:kube-system:${account}`;
    const table = await cluster.kubectl(['auth', 'can-i', '--list', '-n', 'kube-system', as]);
    return table.split('\n').map((row) => row.replace(/ +/g, ' '));
  };
  const [granted, everyones] = await Promise.all([rightsOf('tunnelpool-egress'), rightsOf('other')]);
  t.same(
    granted.filter((row) => !everyones.includes(row)),
    ['nodes [] [] [list watch]'],
  );
});

await t.test('without the service, the apiserver reaches no kubelet', async (t) => {
  t.match(await logsOf(one), { code: 1, stderr: /egress\.sock/ });
});

await t.test(
  'a webhook that fails closed, and exempts only kube-system, lets the replicas start',
  async (t) => {
    const meta = (apiVersion: string, kind: string) => ({ apiVersion, kind, metadata: { name: 'policy' } });
    const exempt = { key: 'kubernetes.io/metadata.name', operator: 'NotIn', values: ['kube-system'] };
    const webhook = {
      ...{ name: 'policy.tunnelpool.example', failurePolicy: 'Fail', sideEffects: 'None' },
      admissionReviewVersions: ['v1'],
      clientConfig: { service: { namespace: 'default', name: 'policy' } },
      namespaceSelector: { matchExpressions: [exempt] },
      rules: [{ operations: ['CREATE'], apiGroups: [''], apiVersions: ['v1'], resources: ['pods'] }],
    };
    await cluster.create(
      { ...meta('v1', 'Service'), spec: { ports: [{ port: 443 }] } },
      { ...meta('admissionregistration.k8s.io/v1', 'ValidatingWebhookConfiguration'), webhooks: [webhook] },
    );
    const [deployment] = JSON.parse(await cluster.kubectl(['get', 'deployments', '-A', '-o', 'json'])).items;
    const pod = JSON.stringify({ ...meta('v1', 'Pod'), spec: deployment.spec.template.spec });
    const createIn = (namespace: string) =>
      cluster.tryKubectl(['create', '--dry-run=server', '--validate=false', '-n', namespace, '-f', '-'], pod);
    await until(async () => /failed calling webhook.*egress\.sock/.test((await createIn('default')).stderr));
    t.match(await createIn(deployment.metadata.namespace), { code: 0 });
    await cluster.kubectl(['delete', 'validatingwebhookconfiguration', 'policy']);
  },
);

await t.test(
  "the service gets ready with the service account's token, and probes each kubelet",
  async (t) => {
    flags = [
      `--kubeconfig=${await cluster.serviceKubeconfig()}`,
      `--ssh-user=${one.sshd.username}`,
      `--ssh-key=${one.sshd.userKey.path}`,
      `--ssh-port=${sshPort}`,
      `--known-hosts=${knownHosts}`,
      `--probe-url=http://{host}:${healthPort}/healthz`,
      ...['--probe-seconds=2', '--linger-seconds=1', '--drain-seconds=3'],
    ];
    service = await launch([`--listen=${socketPath}`]);
    await service.reaches('ready', ...names);
    t.equal((await service.get('/readyz')).status, 200);
    t.equal(statSync(socketPath).mode & 0o077, 0, 'only its owner can open the socket');
    await until(async () => Object.values(await service.nodes()).every(({ kubelet }) => kubelet === 'ok'));
    for (const { sshd, host } of nodes) t.match(sshd.log(), `target ${host} port ${healthPort}`);
    t.equal(await service.metric('egress_sync_failures_total'), 0);
    t.match(await (await service.get('/metrics')).text(), /^tunnelpool_/m);
  },
);

await t.test("logs and logs -f go through each node's own tunnel", async (t) => {
  for (const node of nodes) {
    t.same(await logsOf(node), goodLogs(node));
    const follower = await follow(node);
    node.kubelet.print('later');
    await follower.sees('later');
    follower.child.kill();
    t.equal(follower.output(), `log of ${node.name}\nlater\n`);
    const carriers = nodes.filter((carrier) => carrier.carried(node) > 0).map(({ name }) => name);
    t.same(carriers, [node.name]);
  }
});

await t.test('exec carries data both ways', async (t) => {
  const [input, before] = [randomBytes(2 ** 20).toString('hex'), two.carried(two)];
  const { code, stdout, stderr } = await cluster.tryKubectl(['exec', '-i', 'on-node-2', '--', 'cat'], input);
  t.same({ code, stderr }, { code: 0, stderr: '' });
  t.ok(stdout === input, '2 MiB came back byte for byte');
  t.ok(two.carried(two) > before, "through the node's own tunnel");
});

await t.test('with one node hung and another killed and restarted, no new request fails', async (t) => {
  const askAll = async () => t.same(await Promise.all(nodes.map(logsOf)), nodes.map(goodLogs));
  await three.sshd.stop();
  const hung = await startStall('silence', { host: three.host, port: sshPort });
  await until(() => hung.accepted > 0);
  await askAll();
  await two.sshd.stop();
  await askAll();
  t.ok(one.carried(two) > 0, 'the healthy node stood in for the dead one');
  await two.sshd.start();
  do await askAll();
  while ((await service.nodes())['node-2']?.state !== 'ready');
  await until(async () => /version/.test((await service.nodes())['node-3']?.error ?? ''));
  await askAll();
  await hung.close();
  await three.sshd.start();
  await service.reaches('ready', ...names);
});

await t.test(
  'the documented alerts are quiet while all is well, and fire when every tunnel is down',
  async (t) => {
    const page = readFileSync(join(import.meta.dirname, '../../docs/kubernetes.md'), 'utf8');
    const firing = async () => {
      const found = [];
      for (const [, metric, test, limit] of page.matchAll(/`(\S+) (>|==) (\d+)`/g)) {
        const value = await service.metric(metric!);
        if (test === '>' ? value > Number(limit) : value === Number(limit)) found.push(metric);
      }
      return found;
    };
    await until(async () => (await firing()).length === 0);
    await Promise.all(nodes.map(({ sshd }) => sshd.stop()));
    await until(async () => !(await service.get('/readyz')).ok);
    t.same((await firing()).slice(0, 2), ['tunnelpool_hosts{state="ready"}', 'egress_down_nodes']);
    await Promise.all(nodes.map(({ sshd }) => sshd.start()));
    await service.reaches('ready', ...names);
  },
);

await t.test(
  'a restart on a unix socket waits for no drain, though the apiserver holds connections',
  async (t) => {
    await service.kill();
    service = await launch([`--listen=${socketPath}`], ['--drain-seconds=3600']);
    await follow(one);
    service.child.kill('SIGTERM');
    t.same(await within(once(service.child, 'exit'), 'the service to end'), [0, null]);
    service = await launch([`--listen=${socketPath}`]);
    t.same(await logsOf(one), goodLogs(one), 'and the next request need not wait for readiness');
    await service.reaches('ready', ...names);
  },
);

await t.test('with a kubelet down, kubectl prints the reason, and the tunnel stays', async (t) => {
  const { since } = (await service.nodes())['node-1']!;
  await one.kubelet.stop();
  const startedAt = performance.now();
  t.match(await logsOf(one), { code: 1, stderr: `502 could not connect to ${one.host}:${port}` });
  t.ok(performance.now() - startedAt < 10_000, 'before the deadline of the dial');
  const probes = () => one.sshd.log().split(`target ${one.host} port ${healthPort}`).length;
  const enough = probes() + 4;
  await until(() => probes() >= enough, 'more failed probes than would evict a tunnel');
  t.match((await service.nodes())['node-1'], {
    state: 'ready',
    since,
    kubelet: /^target-unreachable \(channel\)$/,
  });
  t.equal(await service.metric('egress_failing_kubelets'), 1);
  one.kubelet = await startKubelet(one.name, { host: one.host, port, healthPort }, cluster.ca);
  t.same(await logsOf(one), goodLogs(one));
});

await t.test('a node without a usable address is reported, and harms no other', async (t) => {
  await cluster.create(nodeObject('bare', {}), nodeObject('garbled', { InternalIP: 'not an address' }));
  await service.reaches('unusable', 'bare', 'garbled');
  t.match((await service.nodes()).garbled, { error: /no usable InternalIP.*not an address/ });
  t.equal(await service.metric('egress_unusable_nodes'), 2);
  t.same(await logsOf(one), goodLogs(one));
});

await t.test('a node that is added gets a tunnel, and one that is deleted is drained', async (t) => {
  const added = await startNode(4);
  await added.register();
  await until(async () => (await service.nodes())['node-4']?.error?.startsWith('host-key-unknown'));
  t.notMatch(JSON.stringify(await service.nodes()), 'SHA256:', 'only the log has the message');
  await until(() => JSON.stringify(service.events).includes('SHA256:'));
  t.notMatch(added.sshd.log(), /Accepted publickey/, 'but no login while its host key is unknown');
  added.trust();
  await service.reaches('ready', 'node-4');
  const follower = await follow(added);
  t.equal(added.carried(added), 1);

  const deleted = cluster.kubectl(['delete', 'node', 'node-4']);
  await service.reaches('draining', 'node-4');
  added.kubelet.print('while draining');
  await t.resolves(follower.sees('while draining'));
  await deleted;
  await until(async () => !('node-4' in (await service.nodes())) && follower.child.exitCode !== null);
  await t.resolves(added.sshd.waitForLog(/Disconnected from user|Connection closed by|Connection reset by/));
});

await t.test('a node whose sshd forbids forwarding is reached through another', async (t) => {
  const strict = await startNode(5, ['AllowTcpForwarding no']);
  strict.trust();
  await strict.register();
  await until(async () => (await service.nodes())['node-5']?.kubelet);
  t.same(await logsOf(strict), goodLogs(strict));
  await cluster.kubectl(['delete', 'node', 'node-5']);
});

const egressCa = makeCa('egress');
const client = issue(egressCa, '/CN=apiserver');
const replicas: Service[] = [];
const balancer = await startBalancer(replicas);
t.teardown(() => balancer.close());

await t.test('an apiserver restart closes no tunnel', async (t) => {
  const logins = () => nodes.map(({ sshd }) => sshd.log().split('Accepted publickey').length);
  const tunnels = () =>
    service.nodes().then((now) => names.map((name) => [now[name]?.state, now[name]?.since]));
  const syncs = () => service.events.filter(({ event }) => event === 'synced').length;
  const before = { logins: logins(), tunnels: await tunnels() };
  const syncsBefore = syncs();

  await cluster.stopApiserver();
  await until(async () => (await service.metric('egress_sync_failures_total')) >= 2);
  t.equal((await service.get('/readyz')).status, 200);
  // It comes back with mutual TLS, for the tests below.
  await cluster.startApiserver(
    deployFile('egress-tls.yaml')
      .replace('egress.example:8131', balancer.address)
      .replace('/etc/kubernetes/egress/ca.crt', egressCa.cert)
      .replace('/etc/kubernetes/egress/client.crt', client.cert)
      .replace('/etc/kubernetes/egress/client.key', client.key),
  );
  await until(() => syncs() > syncsBefore);
  t.same({ logins: logins(), tunnels: await tunnels() }, before);
  await service.kill();
});

await t.test(
  "two replicas start with the Deployment's arguments, and admit only their CA's clients",
  async (t) => {
    const serving = issue(egressCa, '/CN=egress', ['127.0.0.1']);
    const mounted = { 'tls.crt': serving.cert, 'tls.key': serving.key, 'ca.crt': egressCa.cert };
    for (const [name, path] of Object.entries(mounted)) writeFileSync(join(dir, name), readFileSync(path));
    const query = 'jsonpath={.spec.template.spec.containers[0].args}';
    const given = await cluster.kubectl([
      'get',
      'deployment',
      'tunnelpool-egress',
      '-n',
      'kube-system',
      '-o',
      query,
    ]);
    const args = JSON.parse(given.replaceAll('/etc/egress/tls', dir).replace(/=:\d+/g, '=127.0.0.1:0'));
    replicas.push(...(await Promise.all([launch(args), launch(args)])));
    for (const replica of replicas) await replica.reaches('ready', ...names);

    const answerTo = (as?: Certificate) =>
      new Promise((resolve) => {
        const identity = as && { cert: readFileSync(as.cert), key: readFileSync(as.key) };
        const socket = tls.connect(balancer.port, balancer.host, {
          ca: readFileSync(egressCa.cert),
          ...identity,
        });
        socket.on('error', () => undefined).on('close', () => resolve('none'));
        socket.on('data', (reply) => (resolve(String(reply)), socket.destroy()));
        socket.write(`CONNECT ${one.host}:${port} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n`);
      });
    t.match(await answerTo(client), /^HTTP\/1.1 200/);
    t.equal(await answerTo(), 'none');
    t.equal(await answerTo(issue(cluster.ca, '/CN=apiserver')), 'none');
    const refusals = () =>
      replicas.flatMap(({ events }) => events.filter(({ event }) => event === 'client-refused'));
    await until(() => refusals().length >= 2);
    t.match(refusals(), [{ error: /CERTIFICATE/ }, { error: /refused a client's certificate: [A-Z_]+/ }]);
  },
);

await t.test('with two replicas behind one address, stopping one fails no new request', async (t) => {
  const first = replicas[0]!;
  t.same(await Promise.all(nodes.map(logsOf)), nodes.map(goodLogs));
  const carriedBefore = nodes.map((node) => node.carried(node));

  let exitedAt = Infinity;
  const exited = once(first.child, 'exit').finally(() => (exitedAt = Date.now()));
  first.child.kill('SIGTERM');
  await until(async () => (await first.get('/readyz')).status === 503);
  const requests = [];
  for (let after = 0; after < 2 * nodes.length; after += Date.now() > exitedAt ? 1 : 0) {
    const node = nodes[requests.length % nodes.length]!;
    requests.push({ node, startedAt: Date.now(), outcome: await logsOf(node), endedAt: Date.now() });
  }
  t.same(await exited, [0, null]);

  // The apiserver never lets go of a connection, so the drain ends by cutting them, with any request in flight.
  const cutAt = Date.parse(String(first.events.find(({ event }) => event === 'draining')?.time)) + 3000;
  const fresh = requests.filter(({ startedAt, endedAt }) => endedAt < cutAt || startedAt > exitedAt);
  t.ok(fresh[0]!.endedAt < cutAt, 'requests ran during the drain');
  t.same(
    fresh.map(({ outcome }) => outcome),
    fresh.map(({ node }) => goodLogs(node)),
  );
  t.comment(
    `${requests.filter(({ outcome }) => outcome.code !== 0).length} of ${requests.length} requests failed`,
  );
  t.ok(
    nodes.every((node, index) => node.carried(node) > carriedBefore[index]!),
    'the other replica took over',
  );
});
