// OpenSSH's `ssh -L`, alone or under autossh.
import { spawn } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { connectTo, freePort, LOOPBACK } from '../rig/sockets.js';
import { PEER_READY_TIMEOUT_S, PEER_RETRY_S, peerKeepalive } from './client.js';
import type { Client, Open, Route } from './client.js';

/** No outgoing connection takes a port of this address, so a port that was free stays free. */
export const FORWARD_HOST = '127.0.0.2';

function argumentsOf(route: Route, port: number): string[] {
  const options = {
    BatchMode: route.passphrase ? 'no' : 'yes',
    IdentitiesOnly: 'yes',
    IdentityAgent: 'none',
    HostKeyAlias: 'bench',
    UserKnownHostsFile: route.knownHostsFile,
    GlobalKnownHostsFile: '/dev/null',
    StrictHostKeyChecking: 'yes',
    UpdateHostKeys: 'no',
    // First the key exchange of the Node clients, which is quicker than ssh's post-quantum default.
    // The second is for a host that has no curves.
    KexAlgorithms: 'curve25519-sha256,diffie-hellman-group-exchange-sha256',
    ...(route.ssh.cipher && { Ciphers: route.ssh.cipher }),
    // With -N, being a control master is what makes ssh 9.2 turn Nagle's algorithm off.
    ControlMaster: 'yes',
    ControlPath: join(dirname(route.knownHostsFile), `control-${process.pid}-${port}`),
    ConnectTimeout: PEER_READY_TIMEOUT_S,
    ServerAliveInterval: peerKeepalive(route).seconds,
    ServerAliveCountMax: peerKeepalive(route).count,
    ExitOnForwardFailure: 'yes',
    PermitLocalCommand: 'yes',
    LocalCommand: 'echo ready',
  };
  return [
    ...['-F', '/dev/null', '-N', '-i', route.keyFile, '-l', route.username, '-p', String(route.port)],
    ...Object.entries(options).flatMap(([name, value]) => ['-o', `${name}=${value}`]),
    ...['-L', `${FORWARD_HOST}:${port}:${LOOPBACK}:${route.targetPort}`, LOOPBACK],
  ];
}

/** The environment in which ssh gets the key's passphrase from a program, and not from a terminal. */
function askpass({ keyFile, passphrase }: Route): Record<string, string> {
  if (!passphrase) return {};
  const program = `${keyFile}.askpass`;
  writeFileSync(program, '#!/bin/sh\necho "$PASSPHRASE"\n', { mode: 0o700 });
  return { SSH_ASKPASS: program, SSH_ASKPASS_REQUIRE: 'force', PASSPHRASE: passphrase };
}

async function run(route: Route, program: string, flags: string[], env = {}, waits = true): Promise<Client> {
  const port = await freePort(FORWARD_HOST);
  const child = spawn(program, [...flags, ...argumentsOf(route, port)], {
    stdio: ['ignore', 'pipe', 'pipe'],
    env: { PATH: process.env.PATH, SHELL: '/bin/sh', ...askpass(route), ...env },
  });
  let stderr = '';
  child.stderr.on('data', (chunk: Buffer) => (stderr = (stderr + chunk.toString()).slice(-1000)));
  const exited = new Promise<void>((resolve) => child.on('close', () => resolve()));
  await new Promise((resolve, reject) => {
    child.stdout.on('data', resolve);
    child.on('error', reject);
    if (!waits) child.on('spawn', resolve);
    void exited.then(() =>
      reject(Object.assign(new Error(stderr), { code: `exit ${child.exitCode ?? ''}` })),
    );
  });
  return {
    dial: () => connectTo(port, FORWARD_HOST),
    close: () => {
      child.kill();
      return exited;
    },
    pids: child.pid ? [child.pid] : [],
  };
}

export const openSsh: Open = (route) => run(route, route.ssh.program, []);

/** autossh never reports a failure to connect, so a caller that expects one does not wait for the tunnel. */
export function autossh({ waits }: { waits: boolean }): Open {
  return (route) => {
    // Without a gate time of 0, autossh gives up for good when the first ssh ends within 30 s.
    // The poll time caps its wait between attempts, which otherwise grows to 10 minutes.
    const env = {
      AUTOSSH_PATH: route.ssh.program,
      AUTOSSH_GATETIME: '0',
      AUTOSSH_POLL: String(PEER_RETRY_S),
    };
    return run(route, route.ssh.autossh ?? 'autossh', ['-M', '0'], env, waits);
  };
}
