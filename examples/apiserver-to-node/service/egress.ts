import { createPrivateKey, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { setTimeout as sleep } from 'node:timers/promises';
import { createSecureContext, type TlsOptions } from 'node:tls';
import { isDeepStrictEqual } from 'node:util';
import type { BoundListener, Dialer, Endpoint, TunnelError } from 'tunnelpool';
import { serveHttpConnect } from 'tunnelpool/proxy';
import { log } from './log.js';
import type { Options, TlsFiles } from './options.js';

/** The files are polled, since a Secret's volume changes by a link in a folder above them. */
const POLL_MS = 1000;
/** The longest drain that there is: 24 days. */
const LONGEST_MS = 2 ** 31 - 1;

function readTls(files: TlsFiles): TlsOptions {
  const read = <T>(flag: keyof TlsFiles, what: string, parse: (pem: string) => T): [string, T] => {
    try {
      const pem = readFileSync(files[flag], 'utf8');
      return [pem, parse(pem)];
    } catch (cause) {
      throw new Error(`--${flag} holds no PEM ${what}: ${(cause as Error).message}`, { cause });
    }
  };
  const [cert, certificate] = read('tls-cert', 'certificate', (pem) => new X509Certificate(pem));
  const [key, privateKey] = read('tls-key', 'key', createPrivateKey);
  // Node takes anything as a CA, and would then refuse every client of a service that looks ready.
  const [ca] = read('client-ca', 'certificate', (pem) => new X509Certificate(pem));
  if (!certificate.checkPrivateKey(privateKey)) throw new Error('--tls-key is not the key of --tls-cert');
  createSecureContext({ cert, key, ca });
  return { cert, key, ca, requestCert: true, rejectUnauthorized: true };
}

/** The pool's `dial` event tells of the other failures. */
function onError({ reason, message }: TunnelError): void {
  if (reason === 'auth' || reason === 'protocol') log('client-refused', { error: message });
}

/** The proxy that the apiserver connects to. */
export class Egress {
  /** The last one accepts. The others had older TLS files, and keep their connections. */
  readonly #listeners: BoundListener[] = [];
  #tls: TlsOptions | undefined;

  constructor(
    private readonly dialer: Dialer,
    private readonly options: Pick<Options, 'listen' | 'tlsFiles'>,
  ) {
    this.#tls = options.tlsFiles && readTls(options.tlsFiles);
  }

  async listen(): Promise<Endpoint> {
    const previous = this.#listeners.at(-1);
    previous?.close({ drainMs: LONGEST_MS }).catch(logDrainFailure);
    const port = previous && 'port' in previous.address ? previous.address.port : 0;
    const listen = this.options.listen.replace(/:0$/, `:${port}`);
    const listener = await serveHttpConnect(this.dialer, { listen, tls: this.#tls, onError });
    this.#listeners.push(listener);
    return listener.address;
  }

  /** Listens anew whenever the TLS files change. While they are unfit, as when half replaced, the last good ones serve. */
  async followTlsFiles(signal: AbortSignal): Promise<void> {
    const { tlsFiles } = this.options;
    let complaint: string | undefined;
    while (tlsFiles && (await sleep(POLL_MS, true, { signal }).catch(() => false))) {
      const before = this.#tls;
      try {
        this.#tls = readTls(tlsFiles);
        complaint = undefined;
      } catch (error) {
        const { message } = error as Error;
        if (message !== complaint) log('tls-unusable', { error: message });
        complaint = message;
      }
      if (isDeepStrictEqual(this.#tls, before)) continue;
      await this.listen();
      log('tls-reloaded');
    }
  }

  async close(drainMs: number): Promise<void> {
    await Promise.all(this.#listeners.map((listener) => listener.close({ drainMs }).catch(logDrainFailure)));
  }
}

function logDrainFailure(error: unknown): void {
  log('drain-failed', { error: (error as Error).message });
}
