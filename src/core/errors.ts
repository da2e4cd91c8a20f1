import { isNativeError } from 'node:util/types';
import type { HostKey } from './host-key.js';
import { printable } from './text.js';

/** Where in the life of an attempt, a dial or a tunnel something happened. */
export type Phase =
  | 'resolve'
  | 'connect'
  | 'version'
  | 'handshake'
  | 'auth'
  | 'wait'
  | 'channel'
  | 'stream'
  | 'keepalive'
  | 'probe';

/** The phases of an attempt, in their order. */
export const LOGIN_PHASES = ['resolve', 'connect', 'version', 'handshake', 'auth'] as const;

export type Reason =
  | 'config'
  | 'timeout'
  | 'unreachable'
  | 'protocol'
  | 'auth'
  | 'host-key-unknown'
  | 'host-key-changed'
  | 'host-key-revoked'
  | 'target-unreachable'
  | 'target-prohibited'
  | 'lost'
  | 'unhealthy'
  | 'no-host'
  | 'overloaded'
  | 'closed';

export type HostState = 'connecting' | 'ready' | 'backoff' | 'draining' | 'closed';

/** A host that might have carried a dial, and why it did not. */
export interface Candidate {
  host: string;
  state: HostState;
  error?: TunnelError;
}

export interface TunnelErrorOptions {
  phase?: Phase;
  host?: string;
  cause?: unknown;
  /** Default: the code of the reason. */
  code?: string;
  /** Default: that of the reason. */
  retryable?: boolean;
  candidates?: readonly Candidate[];
  option?: string;
  hostKey?: HostKey;
}

export const KINDS: Record<Reason, readonly [code: string, retryable: boolean]> = {
  config: ['EINVAL', false],
  timeout: ['ETIMEDOUT', true],
  unreachable: ['ECONNRESET', true],
  protocol: ['EPROTO', true],
  auth: ['EACCES', false],
  'host-key-unknown': ['EACCES', false],
  'host-key-changed': ['EACCES', false],
  'host-key-revoked': ['EACCES', false],
  'target-unreachable': ['ECONNREFUSED', true],
  'target-prohibited': ['EPERM', false],
  lost: ['ECONNRESET', true],
  unhealthy: ['ECONNRESET', true],
  'no-host': ['EHOSTUNREACH', true],
  overloaded: ['ENOBUFS', true],
  closed: ['ECANCELED', false],
};

const NAMELESS = new WeakMap<TunnelError, string>();

/** Every failure of this library. Its message is one line, free of control characters. */
export class TunnelError extends Error {
  override readonly name: string = 'TunnelError';
  readonly reason: Reason;
  /** The code that Node gives for the like failure of a plain socket. */
  readonly code: string;
  readonly retryable: boolean;
  readonly phase: Phase | undefined;
  /** The host's name. */
  readonly host: string | undefined;
  /** On `no-host` only. */
  declare readonly candidates?: readonly Candidate[];
  /** On `config`: the path of the option at fault, such as `auth.privateKey` or `jump[0].host`. */
  declare readonly option?: string;
  /** On `host-key-*`: the key that the host showed. `pinnedHostKeys` takes it as it is. */
  declare readonly hostKey?: HostKey;
  /** On an `exec` that failed, these four hold what came until then. The first two are not enumerable. */
  declare readonly stdout?: Buffer;
  declare readonly stderr?: Buffer;
  declare readonly exitCode?: number | null;
  declare readonly signal?: string | null;
  /** These four are set on the errors of a socket, as on those of a `net.Socket`. */
  declare readonly syscall?: string;
  declare readonly errno?: number;
  declare readonly address?: string;
  declare readonly port?: number;

  constructor(reason: Reason, message: string, options: TunnelErrorOptions = {}) {
    super(printable(message), options.cause === undefined ? undefined : { cause: options.cause });
    const [code, retryable] = KINDS[reason];
    this.reason = reason;
    this.code = options.code ?? code;
    this.retryable = options.retryable ?? retryable;
    this.phase = options.phase;
    this.host = options.host;
    if (options.candidates) this.candidates = options.candidates;
    if (options.option !== undefined) this.option = options.option;
    if (options.hostKey) this.hostKey = options.hostKey;
  }

  /** For logs. It leaves out `cause`, `stdout` and `stderr`, which may hold a secret. A host key's `blob` is in base64. */
  toJSON(): Record<string, unknown> {
    const { name, message, reason, code, retryable, phase, host, option, candidates, hostKey: key } = this;
    const { syscall, errno, address, port, exitCode, signal } = this;
    const hostKey = key && {
      type: key.type,
      blob: key.blob.toString('base64'),
      fingerprint: key.fingerprint,
      host: key.host,
    };
    return {
      ...{ name, message, reason, code, retryable, phase, host, option, candidates, hostKey },
      ...{ syscall, errno, address, port, exitCode, signal },
    };
  }

  /**
   * The message, for a line that has named the host already.
   * @internal
   */
  get withoutHostName(): string {
    return NAMELESS.get(this) ?? this.message;
  }
}

export interface NamedHost {
  name: string;
  /** How messages name it: its name and, where that does not say it, its address. */
  label: string;
  /** `host:port`. */
  address: string;
}

/** A failure that concerns one host. Its message starts with that host's label. */
export function hostError(
  { name, label, address }: NamedHost,
  reason: Reason,
  message: string,
  options?: TunnelErrorOptions,
): TunnelError {
  const error = new TunnelError(reason, `${label}: ${message}`, { ...options, host: name });
  NAMELESS.set(error, printable(label === name ? message : `${address}: ${message}`));
  return error;
}

/** The same failure, with a new message or details. */
export function restate(error: TunnelError, message: string, changes: TunnelErrorOptions = {}): TunnelError {
  return new TunnelError(error.reason, message, { ...detailsOf(error), ...changes });
}

/** What an error passes on to one that it causes. */
export function detailsOf(error: TunnelError): TunnelErrorOptions {
  const { phase, host, code, retryable, option, hostKey } = error;
  return { phase, host, code, retryable, option, hostKey, cause: error };
}

/** Under jest, `Error` is not the class of the errors that Node's own modules make. */
export function isError(value: unknown): value is Error {
  return value instanceof Error || isNativeError(value) || value instanceof DOMException;
}

export function messageOf(thrown: unknown): string {
  if (isError(thrown)) return thrown.message || (codeOf(thrown) ?? thrown.name);
  return typeof thrown === 'string' ? thrown : `a thrown ${typeof thrown}`;
}

export function codeOf(thrown: unknown): string | undefined {
  const code = (thrown as { code?: unknown } | null | undefined)?.code;
  return typeof code === 'string' ? code : undefined;
}

export function asError(thrown: unknown): Error {
  return isError(thrown) ? thrown : new Error(messageOf(thrown), { cause: thrown });
}

const NETWORK_CODES =
  /^(?:ECONN(?:RESET|REFUSED|ABORTED)|ETIMEDOUT|EPIPE|ENOTFOUND|EAI_AGAIN|E(?:HOST|NET)(?:UNREACH|DOWN)|UND_ERR_(?:SOCKET|\w+_TIMEOUT))$/;

/** Whether what a caller's function threw may pass by itself: it says so, or it is a failure of the network. */
export function isTransient(thrown: unknown): boolean {
  const { retryable, cause } = Object(thrown) as { retryable?: unknown; cause?: unknown };
  if (typeof retryable === 'boolean') return retryable;
  return [thrown, cause].some((each) => NETWORK_CODES.test(codeOf(each) ?? ''));
}

/**
 * What a message says of a throw from a caller's function, whose text may hold a secret: at most the code of a network
 * failure. A TunnelError's own message keeps this rule, so it is quoted. It may name the program's other hosts, though,
 * which a message `forStranger` must not.
 */
export function quoteThrown(thrown: unknown, forStranger = false): string {
  if (thrown instanceof TunnelError && !forStranger) return thrown.message;
  const code = codeOf(thrown) ?? '';
  return NETWORK_CODES.test(code) ? code : "see this error's cause";
}
