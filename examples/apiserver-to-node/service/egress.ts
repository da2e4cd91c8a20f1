import { createPrivateKey, X509Certificate } from 'node:crypto';
import { readFileSync } from 'node:fs';
import { isDeepStrictEqual } from 'node:util';
import type { Dialer, Endpoint, TunnelError } from 'tunnelpool';
import { type HttpConnectListener, serveHttpConnect } from 'tunnelpool/proxy';
import { log } from './log.js';
import type { Options, TlsFiles } from './options.js';

/** The files are polled, since a Secret's volume changes by a link in a folder above them. */
const POLL_MS = 1000;

type Pems = Record<'cert' | 'key' | 'ca', string>;

function readTls(files: TlsFiles): Pems {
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
  return { cert, key, ca };
}

/** The pool's `dial` event tells of the other failures. */
function onError({ reason, message }: TunnelError): void {
  if (reason === 'auth' || reason === 'protocol') log('client-refused', { error: message });
}

export interface Egress {
  address: Endpoint;
  close(drainMs: number): Promise<void>;
}

/** The proxy that the apiserver connects to. */
export async function serveEgress(
  dialer: Dialer,
  { listen, tlsFiles }: Pick<Options, 'listen' | 'tlsFiles'>,
): Promise<Egress> {
  const pems = tlsFiles && readTls(tlsFiles);
  const tls = pems && { ...pems, requestCert: true, rejectUnauthorized: true };
  const proxy = await serveHttpConnect(dialer, { listen, tls, onError });
  const poll = pems && followTlsFiles(proxy, tlsFiles, pems);
  return {
    address: proxy.address,
    async close(drainMs) {
      clearInterval(poll);
      await proxy.close({ drainMs }).catch((error: unknown) => log('drain-failed', { error: String(error) }));
    },
  };
}

/** While the files are unfit, as when half replaced, the last good ones serve. */
function followTlsFiles(proxy: HttpConnectListener, files: TlsFiles, serving: Pems): NodeJS.Timeout {
  let complaint: string | undefined;
  return setInterval(() => {
    try {
      const pems = readTls(files);
      if (!isDeepStrictEqual(pems, serving)) {
        proxy.setSecureContext(pems);
        serving = pems;
        log('tls-reloaded');
      }
      complaint = undefined;
    } catch (error) {
      const { message } = error as Error;
      if (message !== complaint) log('tls-unusable', { error: message });
      complaint = message;
    }
  }, POLL_MS);
}
