// `-R port`: a SOCKS5 proxy on a private unix socket here, which a plain remote forward then leads to.
import { once } from 'node:events';
import { mkdtempSync, rmSync } from 'node:fs';
import { connect, type NetConnectOpts } from 'node:net';
import { tmpdir } from 'node:os';
import { join } from 'node:path';
import { boundListener } from '../../core/dialer.js';
import type { Dialer, BoundListener } from '../../index.js';
import { serveSocks5 } from '../../proxy/index.js';
import { settingOf, type Destination } from '../destinations.js';

const CONNECT_MS = 30_000;

const direct: Dialer = {
  async dial(to, { signal, allowHalfOpen } = {}) {
    // serveSocks5 dials a host and port.
    const socket = connect({ ...(to as NetConnectOpts), allowHalfOpen, noDelay: true });
    const deadline = AbortSignal.timeout(CONNECT_MS);
    try {
      await once(socket, 'connect', { signal: signal ? AbortSignal.any([signal, deadline]) : deadline });
      return socket;
    } catch (error) {
      socket.destroy();
      throw deadline.aborted ? Object.assign(new Error('connect timed out'), { code: 'ETIMEDOUT' }) : error;
    }
  },
};

/** PermitRemoteOpen: `any`, `none`, or a list of host:port in which either part may be `*`. */
function permits(list: string, to: { host: string; port: number }): boolean {
  return list.split(' ').some((entry) => {
    const [, host, port] = /^\[?(.*?)\]?:([^:]+)$/.exec(entry) ?? [];
    return (
      entry === 'any' || ((host === '*' || host === to.host) && (port === '*' || Number(port) === to.port))
    );
  });
}

export async function serveRemoteSocks(destination: Destination): Promise<BoundListener> {
  const directory = mkdtempSync(join(tmpdir(), 'tunnelpool-'));
  const remove = (): void => rmSync(directory, { recursive: true, force: true });
  const list = settingOf(destination, 'permitremoteopen') ?? 'any';
  try {
    const listen = { path: join(directory, 'socks') };
    const listener = await serveSocks5(direct, { listen, allow: (to) => permits(list, to) });
    return boundListener({
      address: listener.address,
      close: (options) => listener.close(options).finally(remove),
    });
  } catch (error) {
    remove();
    throw error;
  }
}
