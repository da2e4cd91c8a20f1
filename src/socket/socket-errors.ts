// A socket's errors: TunnelErrors with the fields that Node puts on the errors of a net.Socket.
import { constants } from 'node:os';
import type { Endpoint } from '../core/address.js';
import { restate, TunnelError } from '../core/errors.js';

const ERRNOS: Partial<Record<string, number>> = constants.errno;

/** For an error that nobody else holds. */
function addFields(error: TunnelError, syscall: string): TunnelError {
  const errno = ERRNOS[error.code];
  return Object.assign(error, { syscall }, errno && { errno: -errno });
}

/** Many sockets and dials may share one error, so the fields go on a copy, which is like it in all else. */
function copyWith(error: TunnelError, syscall: string, code: string = error.code): TunnelError {
  const copy = restate(error, error.message, { cause: error.cause });
  Object.defineProperty(copy, 'withoutHostName', { value: error.withoutHostName });
  return addFields(Object.assign(copy, error, { stack: error.stack, code }), syscall);
}

/**
 * A dialer's own errors stay as they are, even of a subclass, which a copy would lose. So does one that a socket further
 * down has described.
 */
function lacksFields(error: unknown): error is TunnelError {
  return error instanceof TunnelError && error.constructor === TunnelError && error.syscall === undefined;
}

/** What a failed dial reports. A bad argument and the reason of the caller's signal pass unchanged. */
export function connectError<Thrown>(
  error: Thrown,
  to: Endpoint,
  signal?: AbortSignal,
): Thrown | TunnelError {
  if (!lacksFields(error) || error.reason === 'config' || error === signal?.reason) return error;
  const target = 'path' in to ? { address: to.path } : { address: to.host, port: to.port };
  return Object.assign(copyWith(error, 'connect'), target);
}

/** What an open socket reports. As in TCP, a write that is cut after the peer's EOF is a broken pipe. */
export function streamError(error: Error, syscall: 'read' | 'write', afterEof: boolean): Error {
  if (!lacksFields(error)) return error;
  const brokenPipe = syscall === 'write' && afterEof && error.code === 'ECONNRESET';
  return copyWith(error, syscall, brokenPipe ? 'EPIPE' : error.code);
}

/** For a write that comes once the target's EOF has closed the socket. */
export function writeAfterEofError(host: string | undefined): TunnelError {
  const details = { code: 'EPIPE', phase: 'stream', host } as const;
  return addFields(new TunnelError('lost', 'the target has ended the stream', details), 'write');
}

/** For a write that `destroy` drops. */
export function droppedWriteError(host: string | undefined): TunnelError {
  return addFields(new TunnelError('closed', 'the socket was destroyed', { phase: 'stream', host }), 'write');
}
