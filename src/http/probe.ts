import type http from 'node:http';
import https from 'node:https';
import type { ConnectionOptions } from 'node:tls';
import { configError, wrongValue } from '../core/check.js';
import type { Probe } from '../core/dialer.js';
import { codeOf, TunnelError } from '../core/errors.js';
import { nodeHttp } from '../core/node-http.js';
import { clip } from '../core/text.js';
import { httpAgent, httpsAgent } from './agents.js';
import { checkCall } from './connection.js';

/** No message repeats the URL as given, which may hold a password or a token. */
function checkUrl(value: unknown): URL {
  if (typeof value !== 'string' && !(value instanceof URL))
    throw wrongValue('url', 'a string or a URL', value);
  const url = URL.canParse(String(value)) ? new URL(value) : undefined;
  if (url?.protocol === 'http:' || url?.protocol === 'https:') return url;
  throw configError(
    'the url of httpProbe must be a whole URL that starts with http:// or https://',
    undefined,
    'url',
  );
}

/** A health check that sends a GET through the host under test, and passes on a 2xx status. */
export function httpProbe(url: string | URL, tls?: ConnectionOptions): Probe {
  const target = checkUrl(url);
  checkCall('httpProbe', 'tls', tls);
  const secure = target.protocol === 'https:';
  const what = `GET ${target.origin}${target.pathname}`;
  // A pool's messages quote only a TunnelError.
  const explain = (cause: Error): TunnelError =>
    cause instanceof TunnelError
      ? cause
      : new TunnelError('unhealthy', `${what} failed: ${cause.message}`, { cause, code: codeOf(cause) });

  return async ({ dialer, signal }) => {
    signal.throwIfAborted();
    // A connection that is kept would not show that the host can still open one.
    const agent = (secure ? httpsAgent : httpAgent)(dialer, { ...tls, keepAlive: false });
    const response = await new Promise<http.IncomingMessage>((resolve, reject) => {
      (secure ? https : nodeHttp())
        .get(target, { agent, signal }, resolve)
        .on('upgrade', resolve)
        .on('error', (error) => reject(signal.aborted ? (signal.reason as unknown) : explain(error)));
    });
    // The body does not count, and may never end.
    response.socket.destroy();
    const { statusCode = 0, statusMessage = '' } = response;
    if (statusCode < 200 || statusCode > 299) {
      throw new TunnelError('unhealthy', `${what} answered ${statusCode} ${clip(statusMessage, 80)}`.trim());
    }
  };
}
