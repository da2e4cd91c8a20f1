import type { HostKey } from '../../core/host-key.js';

export type { HostKey };

/** The host whose key is in question. */
export interface HostKeyContext {
  /** The host's name in the pool. */
  host: string;
  /** Its DNS name or IP address, as given. */
  hostname: string;
  port: number;
  /** Aborts when the attempt is given up. */
  signal: AbortSignal;
}

/** Where a context holds its `Route`. As a symbol it is no public field, and yet survives a caller's copy. */
export const ROUTE = Symbol('route');

/** What ssh's settings for one host cannot know, since the caller adds it with `jump` or `via`. */
export interface Route {
  /** This process has connected to the host itself. */
  isDirect: boolean;
  /** It is a jump host, and the policy is that of the host behind it. */
  isInherited: boolean;
}

export interface HostKeyRefusal {
  reason: 'host-key-unknown' | 'host-key-changed' | 'host-key-revoked';
  /** Ends the error's message, after the host and its fingerprint: where the key was sought, and the cure. */
  detail: string;
}

/** Decides which hosts to trust. Both methods run under `deadlines.handshakeMs`. */
export interface HostKeyPolicy {
  /** The key types on record for this host. They are asked for first, or a known host might look changed. */
  keyTypes?(context: HostKeyContext): string[] | Promise<string[]>;
  /** Only `true` accepts the host. No credential is sent before it does. */
  verify(key: HostKey, context: HostKeyContext): boolean | HostKeyRefusal | Promise<boolean | HostKeyRefusal>;
}

/** Trusts every host, and so whoever sits between you and it. For tests. */
export function insecureAcceptAnyHostKey(): HostKeyPolicy {
  return { verify: () => true };
}
