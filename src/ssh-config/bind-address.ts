// BindAddress: a dialer whose TCP connections leave from one of this machine's addresses.
import { lookup } from 'node:dns/promises';
import { once } from 'node:events';
import { connect, isIP, type Socket, type TcpNetConnectOpts } from 'node:net';
import { setTimeout as sleep } from 'node:timers/promises';
import { checkHostname, parseAddress } from '../core/address.js';
import { configError } from '../core/check.js';
import { checkDialOptions, type Dialer } from '../core/dialer.js';
import { codeOf, messageOf } from '../core/errors.js';

/** How long one address has before the next is tried beside it (RFC 8305). */
const NEXT_ADDRESS_MS = 250;

const CURES: Record<string, string | undefined> = {
  EADDRNOTAVAIL: '. Does this machine have that address?',
  ECONNREFUSED: '. Is sshd running, and on this port?',
};

/** Pairs each address of the host with a source address of the same family. */
async function routesTo(
  { host, port }: { host: string; port: number },
  source: string,
  family: number,
): Promise<TcpNetConnectOpts[]> {
  const options = { all: true, family } as const;
  const [sources, targets] = await Promise.all([lookup(source, options), lookup(host, options)]);
  const routes = targets.flatMap((target) => {
    const from = sources.find((each) => each.family === target.family);
    return from ? [{ host: target.address, port, localAddress: from.address }] : [];
  });
  if (routes.length > 0) return routes;
  throw Object.assign(new Error(`${host} has no IPv${sources[0]?.family} address`), { code: 'EAFNOSUPPORT' });
}

/** Given a local address, Node by itself would try only the first. */
async function connectFirst(routes: TcpNetConnectOpts[], stop: AbortSignal | undefined): Promise<Socket> {
  const won = new AbortController();
  const signal = AbortSignal.any([won.signal, ...(stop ? [stop] : [])]);
  const tries = routes.map(async (route, index) => {
    await sleep(index * NEXT_ADDRESS_MS, undefined, { signal });
    const socket = connect({ ...route, noDelay: true });
    try {
      await once(socket, 'connect', { signal });
    } catch (error) {
      socket.destroy();
      throw error;
    }
    won.abort();
    return socket;
  });
  return Promise.any(tries).catch((all: unknown) => {
    throw (all as AggregateError).errors[0];
  });
}

/** `family` is 4, 6, or 0 for either. The deadline is the attempt's: a dial ends when its signal aborts. */
export function dialerFrom(name: string, bindAddress: string, family: number): Dialer {
  const source = checkHostname(`the BindAddress of ${name}`, bindAddress);
  if (family !== 0 && ![0, family].includes(isIP(source))) {
    throw configError(`${name}: BindAddress ${source} is no IPv${family} address, as AddressFamily demands`);
  }
  let dials = 0;
  return {
    async dial(to, options) {
      const { signal } = checkDialOptions(options);
      const target = parseAddress('the target', to);
      if ('path' in target) throw configError('BindAddress reaches a host and port, not a unix socket');
      try {
        const routes = await routesTo(target, source, family);
        // Each takes a turn at going first, since one may accept the connection and then fail.
        const first = dials++ % routes.length;
        return await connectFirst([...routes.slice(first), ...routes.slice(0, first)], signal);
      } catch (cause) {
        signal?.throwIfAborted();
        const code = codeOf(cause);
        const message = `BindAddress ${source}: ${messageOf(cause)}${CURES[code ?? ''] ?? ''}`;
        throw Object.assign(new Error(message, { cause }), { code });
      }
    },
  };
}
