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

/** A key that the host has proved to hold. */
export interface HostKey {
  /** Such as `ssh-ed25519`, `ecdsa-sha2-nistp256` or `ssh-rsa`. */
  type: string;
  /** The key as SSH sends it. Its base64 is the last field of a known_hosts line. */
  blob: Buffer;
  /** `SHA256:...`, as `ssh-keygen -l` prints it. */
  fingerprint: string;
  /**
   * The certificate in which the key came, if any. It is well formed, and nothing more is known of it.
   * @internal
   */
  certificate?: Buffer;
  /**
   * Set if the host-key algorithms allow this type of key only in a certificate.
   * @internal
   */
  needsCertificate?: boolean;
  /**
   * The key as the host sent it, if that is not its canonical form.
   * @internal
   */
  sentBlob?: Buffer;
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
