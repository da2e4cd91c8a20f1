// What ssh's settings say about listening on this machine.
import { chmodSync, lstatSync, unlinkSync } from 'node:fs';
import { formatAddress, type Endpoint } from '../../core/address.js';
import { codeOf, messageOf } from '../../core/errors.js';
import type { BoundListener } from '../../index.js';
import { NO_SUCH_ADDRESS } from '../../proxy/bind.js';
import { isOn, valueOf, type SshSettings } from '../../ssh-config/ssh-settings.js';
import type { Bind } from '../args/forward-spec.js';
import { UsageError } from '../args/usage-error.js';
import { report } from '../output/report.js';

type Listen = (at: Endpoint) => Promise<BoundListener>;

const LOOPBACK: Partial<Record<string, string>> = { inet: '127.0.0.1', inet6: '::1' };

export function openProxyError(label: string): UsageError {
  return new UsageError(
    `${label}: anyone who reaches its address could use this proxy. Listen on loopback, or add --insecure-open-proxy`,
  );
}

async function listenAt(at: Bind, settings: SshSettings, listen: Listen): Promise<BoundListener> {
  if ('path' in at) {
    const isSocket = lstatSync(at.path, { throwIfNoEntry: false })?.isSocket();
    if (isSocket && isOn(settings, 'streamlocalbindunlink')) unlinkSync(at.path);
    return listen(at);
  }
  const { host = 'localhost', port } = at;
  const family = valueOf(settings, 'addressfamily') ?? 'any';
  if (host !== '*') return listen({ host: host === 'localhost' ? (LOOPBACK[family] ?? host) : host, port });
  if (family === 'inet') return listen({ host: '0.0.0.0', port });
  // :: takes IPv4 clients too.
  return listen({ host: '::', port }).catch((error: unknown) => {
    if (NO_SUCH_ADDRESS.test(codeOf(error) ?? '')) return listen({ host: '0.0.0.0', port });
    throw error;
  });
}

export async function openListener(
  label: string,
  purpose: string,
  at: Bind,
  settings: SshSettings,
  listen: Listen,
): Promise<BoundListener> {
  let listener: BoundListener | undefined;
  try {
    listener = await listenAt(at, settings, listen);
    const mask = Number.parseInt(valueOf(settings, 'streamlocalbindmask') ?? '177', 8);
    if ('path' in at) chmodSync(at.path, 0o777 & ~mask);
    report.info(`listening on ${formatAddress(listener.address)}: ${purpose}`);
    return listener;
  } catch (error) {
    await listener?.close({ drainMs: 0 });
    if (codeOf((error as Error).cause) === 'ERR_OPEN_PROXY') throw openProxyError(label);
    throw new Error(`${label}: ${messageOf(error)}`, { cause: error });
  }
}
