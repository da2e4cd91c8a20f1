// What a tunnel costs the service: `npm run bench:kubernetes -- [nodes]`. Linux only.
// Every node has the address of one real sshd, so each gets a real tunnel and a real probe, at the default intervals.
import { readFileSync, writeFileSync } from 'node:fs';
import { readdir } from 'node:fs/promises';
import { createServer } from 'node:http';
import { cpus } from 'node:os';
import { join } from 'node:path';
import { setTimeout as sleep } from 'node:timers/promises';
import { nodeObject, startControlPlane } from '../fixtures/kubernetes/control-plane.js';
import { buildService, deployFile, startService } from '../fixtures/kubernetes/service.js';
import { listen } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { startSshd } from '../fixtures/sshd.js';

const IDLE_SECONDS = 120;
const count = Number(process.argv[2] ?? 500);
if (!Number.isInteger(count) || count < 2) throw new Error('Give the number of nodes, 2 or more');

buildService();
const cluster = await startControlPlane();
await cluster.startApiserver();
await cluster.kubectl(['apply', '-f', '-'], deployFile('manifests.yaml'));
const sshd = await startSshd();
const kubelet = await listen(createServer((_request, response) => response.end('ok')));
const kubeconfig = await cluster.serviceKubeconfig();

async function measure(first: number, nodes: number): Promise<Record<string, number>> {
  const names = Array.from({ length: nodes - first }, (_, index) => `node-${first + index}`);
  await cluster.create(...names.map((name) => nodeObject(name, { InternalIP: sshd.host })));
  const dir = tempDir();
  // As long as a cluster of this size would have it: the pool reads it for each attempt.
  const hosts = [...Array.from({ length: nodes - 1 }, (_, index) => `other-${index}`), sshd.host];
  const lines = hosts.map((host) => `[${host}]:${sshd.port} ${sshd.hostKeys[0]?.publicKey}\n`);
  writeFileSync(join(dir, 'known_hosts'), lines.join(''));
  const service = await startService([
    ...[`--kubeconfig=${kubeconfig}`, `--listen=${dir}/egress.sock`, `--known-hosts=${dir}/known_hosts`],
    ...[`--ssh-user=${sshd.username}`, `--ssh-key=${sshd.userKey.path}`, `--ssh-port=${sshd.port}`],
    `--probe-url=http://${kubelet.address}/healthz`,
  ]);
  const proc = `/proc/${service.child.pid}`;
  // User and system time of all threads, in ticks of 10 ms.
  const cpuMs = (): number => {
    const fields = readFileSync(`${proc}/stat`, 'utf8').split(') ')[1]!.split(' ');
    return (Number(fields[11]) + Number(fields[12])) * 10;
  };
  const mib = (field: string): number =>
    Math.round(
      Number(new RegExp(`${field}:\\s*(\\d+)`).exec(readFileSync(`${proc}/status`, 'utf8'))?.[1]) / 1024,
    );
  const seen = (state: string): number => service.events.filter((event) => event.state === state).length;

  const startedAt = performance.now();
  while (seen('ready') < nodes) {
    if (performance.now() - startedAt > 600_000) throw new Error(JSON.stringify(service.events.at(-1)));
    await sleep(200);
  }
  const [startSeconds, startCpuMs] = [Math.round((performance.now() - startedAt) / 1000), cpuMs()];
  const probesBefore = kubelet.accepted;
  await sleep(IDLE_SECONDS * 1000);
  const row = {
    ...{ nodes, startSeconds, startCpuMs },
    idleCpuMsPerMinute: ((cpuMs() - startCpuMs) / IDLE_SECONDS) * 60,
    ...{ rssMiB: mib('VmRSS'), peakRssMiB: mib('VmHWM'), files: (await readdir(`${proc}/fd`)).length },
    ...{ probes: kubelet.accepted - probesBefore, failures: seen('backoff') },
  };
  await service.kill();
  return row;
}

console.log(`${cpus()[0]?.model}, ${cpus().length} cores, Node ${process.version}`);
console.table([await measure(0, 1), await measure(1, count)]);
await Promise.all([cluster.stop(), sshd.stop(), kubelet.close()]);
