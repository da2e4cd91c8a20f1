// The real sshd that the benchmarks run against, and the ssh of the same release.
import { spawnSync } from 'node:child_process';
import { writeFileSync } from 'node:fs';
import { join } from 'node:path';
import { startKeeperHost } from '../../test/fixtures/keepers.js';
import type { KeeperHost } from '../../test/fixtures/keepers.js';
import { condaForge, program } from '../../test/fixtures/programs.js';
import type { SshdOptions } from '../../test/fixtures/sshd.js';
import type { Login } from '../clients/client.js';

/** "system" is the machine's own OpenSSH, or else its distribution's. */
export const RELEASES = ['system', '10'] as const;
export type Release = (typeof RELEASES)[number];

export interface Server {
  /** Such as "9.2". */
  release: string;
  version: string;
  sshd: KeeperHost;
  ssh: string;
  login: Login;
}

export async function startServer(which: Release = 'system', options: SshdOptions = {}): Promise<Server> {
  const sshd = await startKeeperHost({ ...options, flavour: which === '10' ? 'openssh-10' : 'openssh' });
  const ssh =
    which === '10'
      ? (await condaForge('openssh=10')).bin('ssh')
      : (await program('ssh', 'openssh-client')).path;
  const banner = spawnSync(ssh, ['-V'], { encoding: 'utf8' }).stderr;
  const [, release, patch = ''] = /OpenSSH_(\d+\.\d+)(p\d+)?/.exec(banner) ?? [];
  if (!release) throw new Error(`${ssh} -V printed no version: ${banner}`);

  const hostKey = sshd.hostKeys[0]?.publicKey ?? '';
  const knownHostsFile = join(sshd.dir, 'bench_known_hosts');
  writeFileSync(knownHostsFile, `bench ${hostKey}\n`);
  const login = {
    port: sshd.port,
    username: sshd.username,
    keyFile: sshd.userKey.path,
    hostKey,
    knownHostsFile,
  };
  return { release, version: `OpenSSH ${release}${patch}`, sshd, ssh, login };
}
