// Listening on this machine, at the addresses that ssh would choose.
import { lstatSync, unlinkSync } from 'node:fs';
import type { BoundListener } from '../../index.js';
import { isOn, settingOf, type Destination } from '../destinations.js';
import { formatEndpoint, type Bind, type Endpoint } from '../args/forward-spec.js';
import { causeCodeOf, messageOf } from '../output/report.js';
import { UsageError } from '../args/usage-error.js';

type Listen = (at: Endpoint) => Promise<BoundListener>;

const NO_IPV6 = ['EADDRNOTAVAIL', 'EAFNOSUPPORT', 'EPROTONOSUPPORT'];

function systemCodeOf(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException).code;
}

function explain(label: string, at: Endpoint, error: unknown): Error {
  if (causeCodeOf(error) === 'ERR_OPEN_PROXY') return openProxyError(label, formatEndpoint(at));
  const problem =
    systemCodeOf(error) === 'EADDRINUSE'
      ? `${formatEndpoint(at)} is already in use. Stop what holds it, or choose another`
      : messageOf(error);
  return new Error(`${label}: ${problem}`, { cause: error });
}

export function openProxyError(label: string, address: string): UsageError {
  return new UsageError(
    `${label}: anyone who reaches ${address} could use this proxy. Listen on loopback, or add --insecure-open-proxy`,
  );
}

async function bindPath(path: string, destination: Destination, listen: Listen): Promise<BoundListener> {
  const isSocket = lstatSync(path, { throwIfNoEntry: false })?.isSocket();
  if (isSocket && isOn(destination, 'streamlocalbindunlink')) unlinkSync(path);
  // A chmod afterwards would leave a moment in which anyone could connect.
  const mask = process.umask(Number.parseInt(settingOf(destination, 'streamlocalbindmask') ?? '177', 8));
  try {
    return await listen({ path });
  } finally {
    process.umask(mask);
  }
}

/** Adds each listener to `listeners` as it opens, so that the caller can close them whatever fails. */
export async function bind(
  request: { label: string; at: Bind; destination: Destination; listen: Listen },
  listeners: Set<BoundListener>,
): Promise<string> {
  const { label, at, destination, listen } = request;
  const opened: Endpoint[] = [];
  const open = async (address: Endpoint, tolerated: string[] = []): Promise<boolean> => {
    try {
      const listener = await ('path' in address
        ? bindPath(address.path, destination, listen)
        : listen(address));
      listeners.add(listener);
      opened.push(listener.address);
      return true;
    } catch (error) {
      if (tolerated.includes(systemCodeOf(error) ?? '')) return false;
      throw explain(label, address, error);
    }
  };

  const family = settingOf(destination, 'addressfamily') ?? 'any';
  if ('path' in at) await open(at);
  else if (at.host === '*') {
    // :: takes IPv4 clients too.
    const isOpen = family !== 'inet' && (await open({ host: '::', port: at.port }, NO_IPV6));
    if (!isOpen) await open({ host: '0.0.0.0', port: at.port });
  } else if (at.host === undefined || at.host === 'localhost') {
    await open({ host: family === 'inet6' ? '::1' : '127.0.0.1', port: at.port });
    // A client of "localhost" may try either address.
    const [first] = opened;
    if (family === 'any' && first && 'port' in first) {
      await open({ host: '::1', port: first.port }, at.port === 0 ? [...NO_IPV6, 'EADDRINUSE'] : NO_IPV6);
    }
  } else await open({ host: at.host, port: at.port });
  return opened.map(formatEndpoint).join(' and ');
}
