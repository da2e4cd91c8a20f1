/** A key that the host has proved to hold. */
export interface HostKey {
  /** Such as `ssh-ed25519`, `ecdsa-sha2-nistp256` or `ssh-rsa`. */
  type: string;
  /** The key as SSH sends it. Its base64 is the last field of a known_hosts line. */
  blob: Buffer;
  /** `SHA256:...`, as `ssh-keygen -l` prints it. */
  fingerprint: string;
  /** Set in `error.hostKey`: the name of the host that showed it. For a jump host, that differs from `error.host`. */
  host?: string;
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
}
