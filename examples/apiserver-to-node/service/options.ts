import { readFileSync } from 'node:fs';
import { networkInterfaces } from 'node:os';
import { parseArgs } from 'node:util';

export const USAGE = `Carries kube-apiserver's node traffic through SSH tunnels.

  --listen ADDRESS         /path of a unix socket, or host:port with the three TLS flags
  --tls-cert FILE          the service's certificate
  --tls-key FILE           and its key
  --client-ca FILE         the CA of the apiserver's client certificate
  --ssh-user NAME          the account on the nodes
  --ssh-key FILE           its private key
  --known-hosts FILE       the nodes' host keys, by address
  --ssh-port PORT          default: 22
  --address-types LIST     which of a node's addresses SSH goes to; default: InternalIP,ExternalIP
  --kubeconfig FILE        default: the pod's service account
  --status HOST:PORT       /livez, /readyz, /metrics and /nodes; default: 127.0.0.1:8132
  --probe-url URL          as the node sees it, with {host} for its address;
                           default: http://127.0.0.1:10248/healthz
  --probe-seconds N        default: 60
  --linger-seconds N       after SIGTERM, unready but still accepting; default: 5
  --drain-seconds N        then, except on a unix socket, for open connections to end;
                           also for those of a deleted node; default: 20

An address without a host, such as :8132, means every IPv4 and IPv6 address.`;

const ADDRESS_TYPES = ['InternalIP', 'ExternalIP', 'InternalDNS', 'ExternalDNS', 'Hostname'];

/** Their paths, by flag. */
export type TlsFiles = Record<'tls-cert' | 'tls-key' | 'client-ca', string>;

export interface Options {
  listen: string;
  tlsFiles: TlsFiles | undefined;
  username: string;
  sshKeyFile: string;
  knownHostsFile: string;
  sshPort: number;
  addressTypes: string[];
  kubeconfig: string | undefined;
  status: { host: string; port: number };
  probeUrl: string;
  probeMs: number;
  lingerMs: number;
  drainMs: number;
}

export function parseOptions(args: string[]): Options {
  const text = { type: 'string' } as const;
  const { values } = parseArgs({
    args,
    options: {
      listen: text,
      'tls-cert': text,
      'tls-key': text,
      'client-ca': text,
      'ssh-user': text,
      'ssh-key': text,
      'known-hosts': text,
      kubeconfig: text,
      'ssh-port': { ...text, default: '22' },
      'address-types': { ...text, default: 'InternalIP,ExternalIP' },
      status: { ...text, default: '127.0.0.1:8132' },
      'probe-url': { ...text, default: 'http://127.0.0.1:10248/healthz' },
      'probe-seconds': { ...text, default: '60' },
      'linger-seconds': { ...text, default: '5' },
      'drain-seconds': { ...text, default: '20' },
    },
  });
  type Flag = keyof typeof values;
  const required = (flag: Flag): string => {
    if (!values[flag]) throw new Error(`--${flag} is required`);
    return values[flag];
  };
  // Files are read again while the service runs. A wrong path should stop the start, not fail every node.
  const file = (flag: Flag): string => {
    const path = required(flag);
    try {
      readFileSync(path);
      return path;
    } catch (cause) {
      throw new Error(`--${flag}: ${(cause as Error).message}`, { cause });
    }
  };
  const whole = (flag: Flag, min: number, max: number): number => {
    const value = /^\d+$/.test(required(flag)) ? Number(values[flag]) : NaN;
    if (value >= min && value <= max) return value;
    throw new Error(`--${flag} must be a whole number from ${min} to ${max}`);
  };

  const listen = withHost(required('listen'));
  const tlsFlags = (['tls-cert', 'tls-key', 'client-ca'] as const).filter((flag) => values[flag]);
  if (tlsFlags.length !== (listen.startsWith('/') ? 0 : 3)) {
    throw new Error(
      '--listen takes the /path of a unix socket without TLS, or host:port with --tls-cert, --tls-key and --client-ca',
    );
  }
  const addressTypes = values['address-types'].split(',');
  if (!addressTypes.every((type) => ADDRESS_TYPES.includes(type))) {
    throw new Error(`--address-types takes a list of ${ADDRESS_TYPES.join(', ')}`);
  }
  const [, statusHost, statusPort] = /^\[?(.+?)\]?:(\d{1,5})$/.exec(withHost(values.status)) ?? [];
  if (statusHost === undefined || Number(statusPort) > 65535) throw new Error('--status must be host:port');
  if (URL.parse(values['probe-url'].replaceAll('{host}', 'node'))?.protocol !== 'http:') {
    throw new Error('--probe-url must be an http:// URL');
  }

  return {
    listen,
    tlsFiles:
      tlsFlags.length === 0
        ? undefined
        : { 'tls-cert': file('tls-cert'), 'tls-key': file('tls-key'), 'client-ca': file('client-ca') },
    username: required('ssh-user'),
    sshKeyFile: file('ssh-key'),
    knownHostsFile: file('known-hosts'),
    sshPort: whole('ssh-port', 1, 65535),
    addressTypes,
    kubeconfig: values.kubeconfig,
    status: { host: statusHost, port: Number(statusPort) },
    probeUrl: values['probe-url'],
    probeMs: whole('probe-seconds', 1, 3600) * 1000,
    lingerMs: whole('linger-seconds', 0, 3600) * 1000,
    drainMs: whole('drain-seconds', 0, 3600) * 1000,
  };
}

/** `[::]` takes IPv4 clients too, but a kernel without IPv6 refuses it. */
function withHost(address: string): string {
  if (!/^:\d+$/.test(address)) return address;
  const own = Object.values(networkInterfaces()).flatMap((addresses) => addresses ?? []);
  return (own.some(({ family }) => family === 'IPv6') ? '[::]' : '0.0.0.0') + address;
}
