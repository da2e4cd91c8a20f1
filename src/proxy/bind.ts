// Binds a server to a local address, or says why it cannot.
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { lstat, unlink } from 'node:fs/promises';
import { connect, isIP, type AddressInfo, type Server } from 'node:net';
import { formatAddress, type Endpoint } from '../core/address.js';
import { optionError } from '../core/check.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';

const MAX_SOCKET_PATH_BYTES = process.platform === 'linux' ? 107 : 103;

const CAUSES: Partial<Record<string, string>> = {
  EADDRINUSE: 'the address is already in use. Stop what holds it, or choose another',
  EADDRNOTAVAIL: 'this machine has no such address',
  ENOTFOUND: 'the name does not resolve',
};

function cannotListen(at: Endpoint, cause: unknown): TunnelError {
  const code = codeOf(cause);
  // libuv reports a missing directory as EACCES.
  const denied =
    'path' in at
      ? 'its directory is missing, or this user may not write there'
      : 'permission denied. A port below 1024 needs privileges';
  const why = code === 'EACCES' ? denied : (CAUSES[code ?? ''] ?? messageOf(cause));
  return new TunnelError('config', `cannot listen on ${formatAddress(at)}: ${why}`, {
    code,
    cause,
    option: 'listen',
  });
}

/** Node 20 silently shortens a path that is too long, and so uses another socket than the one named. */
export function checkLocalPath(name: string, endpoint: Endpoint): Endpoint {
  if ('path' in endpoint && Buffer.byteLength(endpoint.path) > MAX_SOCKET_PATH_BYTES) {
    throw optionError(name, `is longer than the ${MAX_SOCKET_PATH_BYTES} bytes of a unix socket's path`);
  }
  return endpoint;
}

/** Replaces a name by its address, so that what is judged to be loopback is also what is bound. */
export async function resolveLocal(at: Endpoint): Promise<Endpoint> {
  if ('path' in at || isIP(at.host) !== 0) return checkLocalPath('listen', at);
  try {
    return { host: (await lookup(at.host)).address, port: at.port };
  } catch (error) {
    throw cannotListen(at, error);
  }
}

/** Whether the path is a socket that a process left behind when it was killed. */
async function isStaleSocket(path: string): Promise<boolean> {
  if (!(await lstat(path)).isSocket()) return false;
  const probe = connect({ path });
  try {
    await once(probe, 'connect');
    return false;
  } catch (error) {
    return codeOf(error) === 'ECONNREFUSED';
  } finally {
    probe.destroy();
  }
}

async function listen(server: Server, at: Endpoint): Promise<void> {
  try {
    await once(server.listen(at), 'listening');
  } catch (error) {
    if (!('path' in at) || codeOf(error) !== 'EADDRINUSE' || !(await isStaleSocket(at.path))) throw error;
    await unlink(at.path);
    await once(server.listen(at), 'listening');
  }
}

/** Gives the address that was bound. */
export async function bind(server: Server, at: Endpoint): Promise<Endpoint> {
  try {
    await listen(server, at);
  } catch (error) {
    throw cannotListen(at, error);
  }
  if ('path' in at) return at;
  const { address, port } = server.address() as AddressInfo;
  return { host: address, port };
}
