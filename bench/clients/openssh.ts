// OpenSSH's `ssh -L`, alone or under autossh.
import { writeFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import { freePort, LOOPBACK } from '../rig/sockets.js';
import { hostOf, PEER_READY_TIMEOUT_S, PEER_RETRY_S, peerKeepalive } from './client.js';
import type { Client, Open, Route } from './client.js';
import { FORWARD_HOST, startForwarder } from './forwarder.js';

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
    // First the curve, which is quicker than ssh's post-quantum default.
    // The second is for a host that has no curves.
    KexAlgorithms: 'curve25519-sha256,diffie-hellman-group-exchange-sha256',
    ...(route.ssh.cipher && { Ciphers: route.ssh.cipher }),
    // With -N, being a control master is what makes ssh 9.2 turn Nagle's algorithm off.
    ControlMaster: route.nagle ? 'no' : 'yes',
    ControlPath: join(dirname(route.knownHostsFile), `control-${process.pid}-${port}`),
    ConnectTimeout: PEER_READY_TIMEOUT_S,
    ServerAliveInterval: peerKeepalive(route).seconds,
    ServerAliveCountMax: peerKeepalive(route).count,
    ExitOnForwardFailure: 'yes',
    PermitLocalCommand: 'yes',
    LocalCommand: 'echo ready',
  };
  return [
    ...['-F', '/dev/null', '-i', route.keyFile, '-l', route.username, '-p', String(route.port)],
    ...Object.entries(options).flatMap(([name, value]) => ['-o', `${name}=${value}`]),
    ...['-L', `${FORWARD_HOST}:${port}:${LOOPBACK}:${route.targetPort}`],
    ...(route.sshRunsCommand ? [hostOf(route), 'cat'] : ['-N', hostOf(route)]),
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
  const args = [...flags, ...argumentsOf(route, port)];
  return startForwarder({ program, args, env: { ...askpass(route), ...env }, port, waits });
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
