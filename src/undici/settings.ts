// Checks the options of createDispatcher, and shares them out between our pools and undici's Clients.
import type { ConnectionOptions } from 'node:tls';
import { type Agent, Client } from 'undici';
import { checkBoolean, checkInteger, optional, optionError } from '../core/check.js';
import type { Dialer } from '../core/dialer.js';
import { checkCall } from '../http/connection.js';
import { originOpener } from '../http/undici-connector.js';
import type { ConnectionSettings } from './connection.js';

type Options = Omit<Agent.Options, 'tls'> & { tls?: ConnectionOptions; replay?: boolean };

export interface Settings {
  replay: boolean;
  connections: number;
  maxOrigins: number;
  usual: ConnectionSettings;
  /** For an upgrade, which takes its socket away. */
  http1: ConnectionSettings;
}

export function settingsOf(dialer: Dialer, options: Options): Settings {
  const { tls, connect, factory, replay, connections, maxOrigins, clientTtl, ...client } = options;
  if (factory || typeof connect === 'function')
    throw optionError(factory ? 'factory' : 'connect', 'would make connections that go around the tunnel');
  checkCall('createDispatcher', 'tls', tls);
  const limitOf = (name: string, value: unknown): number =>
    value && value !== Infinity ? checkInteger(name, value, 1) : Infinity;
  // As in undici, `connect` may hold the options of TLS too.
  const { timeout, socketPath, ...more } = { ...connect } as { timeout?: number; socketPath?: string };
  const tlsOptions = { maxCachedSessions: client.maxCachedSessions, ...tls, ...more };
  const http1: ConnectionSettings = {
    open: originOpener(dialer, tlsOptions),
    client: { socketPath, ...client },
    connectTimeoutMs: checkInteger('connectTimeout', timeout ?? client.connectTimeout ?? 0, 0),
    ttlMs: limitOf('clientTtl', clientTtl),
    h2c: false,
  };
  // A Client checks the rest, and connects to nothing before its first request.
  new Client('http://localhost', http1.client);
  const open = client.allowH2
    ? originOpener(dialer, { ALPNProtocols: ['h2', 'http/1.1'], ...tlsOptions })
    : http1.open;
  return {
    replay: optional('replay', replay, checkBoolean) ?? true,
    connections: limitOf('connections', connections),
    maxOrigins: limitOf('maxOrigins', maxOrigins),
    usual: { ...http1, open, h2c: 'useH2c' in client && client.useH2c === true },
    http1: { ...http1, open: originOpener(dialer, { ...tlsOptions, ALPNProtocols: ['http/1.1'] }) },
  };
}
