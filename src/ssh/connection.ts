// What a tunnel needs of a logged-in SSH connection. transport/ provides it. Every callback comes
// later than the call that caused it, and none comes once the connection has failed or been ended.
import type { Endpoint } from '../core/address.js';

/** What a channel leads to: a target, or a session for one command. */
export type ChannelRequest = Endpoint | 'session';

/** `code` is the reason of RFC 4254, section 5.1. */
export interface Refusal {
  code: number;
  description: string;
}

export interface Failure {
  /** `protocol` if the peer broke the rules, `hangup` if the connection ended. */
  kind: 'hangup' | 'protocol';
  message: string;
  /** The host's own words, if it sent a DISCONNECT. */
  description?: string;
  cause?: unknown;
}

export interface ChannelEvents {
  /** The chunk is borrowed for the time of the call. */
  hostSent(chunk: Buffer): void;
  /** A second stream under the same window, which carries a command's stderr. */
  hostSentStderr(chunk: Buffer): void;
  hostEnded(): void;
  /** The host has widened its window, as it does for bytes that it has passed on. */
  hostGranted(bytes: number): void;
  /** The host's window has room again, after a short write. */
  hostHasRoom(): void;
  /** The host closed the channel. `hostEnded` came first. */
  hostClosed(): void;
}

/** The requests of a session's channel (RFC 4254, section 6). */
export interface SessionRequests {
  /** The longest command that this kind of host survives. */
  readonly maxCommandBytes: number;
  exec(command: string, answered: (refused: boolean) => void): void;
  onExit(exited: (code: number | null, signal: string | null) => void): void;
  /** `name` is one of RFC 4254's, such as `TERM`. The host gives no answer. */
  signal(name: string): void;
}

export interface RawChannel extends SessionRequests {
  /** Call it in the callback that hands the channel over. */
  listen(events: ChannelEvents): void;
  /** Sends as many bytes as the host's window takes, and returns that number. */
  write(chunk: Buffer): number;
  /** Lets the host send more bytes. */
  grant(bytes: number): void;
  eof(): void;
  close(): void;
}

export interface ConnectionEvents {
  /** Bytes arrived, whatever they hold. */
  heard(bytes: number): void;
  /** The host has made room for more of an upload, which shows that our bytes reach it. */
  windowAdjusted(): void;
  /** `congested` may have turned false. */
  drained(): void;
  failed(failure: Failure): void;
  /** Somebody connected to an address that the host listens at. Not calling `accept` at once refuses them. */
  incoming(at: Endpoint, from: Endpoint, accept: (windowBytes: number) => RawChannel): void;
}

export interface Connection {
  readonly congested: boolean;
  attach(events: ConnectionEvents): void;
  /** Unless the tunnel is idle, the reply is acknowledged at once, lest it hold up what follows. */
  ping(replied: () => void, idle: boolean): void;
  /** `windowBytes` is how much the host may send before the first `grant`. */
  open(request: ChannelRequest, windowBytes: number, answered: (result: RawChannel | Refusal) => void): void;
  /** Answers with the address that was bound, or with nothing if the host refused. */
  listen(at: Endpoint | number, answered: (bound: Endpoint | undefined) => void): void;
  unlisten(at: Endpoint, answered: () => void): void;
  /** Says goodbye if the connection still works. Resolves in a moment, with everything released. */
  end(): Promise<void>;
  /** Drops the connection at once. */
  destroy(): void;
}
