// Listens on this machine, as ssh does, or says why it cannot. Every listener of the library and the command binds here.
import cluster from 'node:cluster';
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { chmodSync, linkSync, lstatSync, mkdtempSync, rmSync, type Stats, unlinkSync } from 'node:fs';
import { connect, isIP, type AddressInfo, type Server } from 'node:net';
import { dirname } from 'node:path';
import { canonicalHost, formatAddress, parseListenAddress, type Endpoint } from '../core/address.js';
import { optionError } from '../core/check.js';
import { codeOf, messageOf, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';

const log = logger('proxy');

const MAX_SOCKET_PATH_BYTES = process.platform === 'linux' ? 107 : 103;
/** A unix socket is made at `/.XXXXXX/s` in its directory. */
const MAX_DIRECTORY_BYTES = MAX_SOCKET_PATH_BYTES - 10;

/** The codes for an address, or a family of them, that this machine lacks. */
export const NO_SUCH_ADDRESS = /^(EADDRNOTAVAIL|EAFNOSUPPORT|EPROTONOSUPPORT)$/;

const IN_USE = `the address is already in use. ${
  cluster.isWorker
    ? 'Under node:cluster each worker needs its own, such as port 0'
    : 'Stop what holds it, or choose another'
}`;

const CAUSES: Partial<Record<string, string>> = {
  EADDRINUSE: IN_USE,
  EADDRNOTAVAIL: 'this machine has no such address',
  ENOTFOUND: 'the name does not resolve',
  ENOENT: 'its directory is missing',
  ENOTDIR: 'its directory is missing',
};

/** Where to listen, with a name replaced by its addresses, so that what is judged to be loopback is what is bound. */
export type LocalAddress = { host: string; port: number; ips: string[] } | { path: string };

export interface Bound<Kind extends Server> {
  /** The first, if there are several. They share one port. */
  address: Endpoint;
  servers: Kind[];
  /** Stops accepting, and leaves the clients alone. */
  stop: () => void;
}

function cannotListen(at: Endpoint, cause: unknown): TunnelError {
  if (cause instanceof TunnelError) return cause;
  const code = codeOf(cause);
  const denied = 'path' in at ? 'this user may not write there' : 'a port below 1024 needs privileges';
  const why = code === 'EACCES' ? `permission denied: ${denied}` : (CAUSES[code ?? ''] ?? messageOf(cause));
  const details = { code, cause, option: 'listen' };
  return new TunnelError('config', `cannot listen on ${formatAddress(at)}: ${why}`, details);
}

/** Node 20 silently shortens a path that is too long, and so uses another socket than the one named. */
export function checkLocalPath(name: string, endpoint: Endpoint): void {
  if ('path' in endpoint && Buffer.byteLength(endpoint.path) > MAX_SOCKET_PATH_BYTES) {
    throw optionError(name, `is longer than the ${MAX_SOCKET_PATH_BYTES} bytes of a unix socket's path`);
  }
}

/** Checks the option `listen`. A client of "localhost" may try either loopback address, so a bare port takes both. */
export async function resolveListen(listen: unknown): Promise<LocalAddress> {
  const at = parseListenAddress('listen', listen);
  checkLocalPath('listen', at);
  if ('path' in at) {
    if (Buffer.byteLength(dirname(at.path)) <= MAX_DIRECTORY_BYTES) return at;
    throw optionError('listen', `is in a directory whose path is longer than ${MAX_DIRECTORY_BYTES} bytes`);
  }
  if (typeof listen === 'number' || canonicalHost(at.host) === 'localhost') {
    return { ...at, ips: ['127.0.0.1', '::1'] };
  }
  try {
    const found = isIP(at.host) ? [{ address: at.host }] : await lookup(at.host, { all: true });
    return { ...at, ips: [...new Set(found.map(({ address }) => address))] };
  } catch (error) {
    throw cannotListen(at, error);
  }
}

/** Without `exclusive`, the workers of node:cluster share an address, even port 0, and get each other's clients. */
async function listen(server: Server, at: Endpoint): Promise<void> {
  await once(server.listen({ ...at, exclusive: true }), 'listening');
  server.on('error', (error) => log(`${formatAddress(at)} could not accept: ${messageOf(error)}`));
}

/** One port, on each of the addresses that this machine has. Port 0 is picked anew if it is busy on a later one. */
async function bindPort<Kind extends Server>(
  create: () => Kind,
  ips: string[],
  port: number,
  tries = 5,
): Promise<Bound<Kind>> {
  const servers: Kind[] = [];
  const stop = (): void => servers.forEach((server) => server.close());
  let address: { host: string; port: number } | undefined;
  let missing: unknown;
  for (const host of ips) {
    const at = { host, port: address?.port ?? port };
    try {
      const server = create();
      await listen(server, at);
      servers.push(server);
      const bound = server.address() as AddressInfo;
      address ??= { host: bound.address, port: bound.port };
    } catch (error) {
      missing ??= cannotListen(at, error);
      if (NO_SUCH_ADDRESS.test(codeOf(error) ?? '')) continue;
      stop();
      if (at.port !== port && tries > 1) return bindPort(create, ips, port, tries - 1);
      throw cannotListen(at, error);
    }
  }
  if (!address) throw missing;
  return { address, servers, stop };
}

/** Leaves the path alone if another process has put its own socket there since. */
function removeSocket(path: string, { ino }: Stats): void {
  if (lstatSync(path, { throwIfNoEntry: false })?.ino === ino) unlinkSync(path);
}

/** Removes a socket that a process left behind when it was killed. */
async function removeIfStale(path: string): Promise<void> {
  const found = lstatSync(path, { throwIfNoEntry: false });
  if (!found?.isSocket()) return;
  const probe = connect({ path });
  const failure = await once(probe, 'connect').then(() => undefined, codeOf);
  probe.destroy();
  if (failure === 'ECONNREFUSED') removeSocket(path, found);
}

/**
 * Only its owner may ever connect. A socket gets its mode from the umask, which belongs to the whole process. So it
 * is made in a private directory, and linked into place once it has mode 0600. Unlike a rename, a link replaces nothing.
 */
async function bindPath<Kind extends Server>(server: Kind, path: string): Promise<Bound<Kind>> {
  const directory = mkdtempSync(`${dirname(path)}/.`);
  try {
    const hidden = `${directory}/s`;
    chmodSync(directory, 0o700);
    await listen(server, { path: hidden });
    chmodSync(hidden, 0o600);
    const own = lstatSync(hidden);
    await removeIfStale(path);
    linkSync(hidden, path);
    const stop = (): void => {
      try {
        if (server.listening) removeSocket(path, own);
      } catch {
        // Its directory is not ours to change any more. The next listener finds it stale.
      }
      server.close();
    };
    return { address: { path }, servers: [server], stop };
  } catch (error) {
    server.close();
    throw codeOf(error) === 'EEXIST' ? Object.assign(error as Error, { code: 'EADDRINUSE' }) : error;
  } finally {
    rmSync(directory, { recursive: true, force: true });
  }
}

/** Calls `create` for each address. */
export async function bind<Kind extends Server>(create: () => Kind, at: LocalAddress): Promise<Bound<Kind>> {
  if ('ips' in at) return bindPort(create, at.ips, at.port);
  try {
    const server = create();
    if (process.platform !== 'win32') return await bindPath(server, at.path);
    // A named pipe is no file.
    await listen(server, at);
    return { address: at, servers: [server], stop: () => void server.close() };
  } catch (error) {
    throw cannotListen(at, error);
  }
}
