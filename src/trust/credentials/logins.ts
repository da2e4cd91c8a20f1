// What callers give as `auth`, and what a login draws from it.

export type Credential =
  | { privateKey: string | Buffer; passphrase?: string; certificate?: string | Buffer }
  /** `publicKeys`, lines of .pub or -cert.pub files, limits what is offered to these, in this order. */
  | { agent: string; publicKeys?: string[] }
  /** A function is called only if the host takes a password, and has `deadlines.promptMs`. */
  | { password: string | (() => string | Promise<string>) }
  | { keyboardInteractive(prompts: { prompt: string; echo: boolean }[]): string[] | Promise<string[]> };

/** Credentials are tried in order. */
export type Auth = Credential | Credential[];

/** Runs for every attempt. `host` is the name of the host, or of the jump host. */
export type AuthFunction = (context: { host: string; signal: AbortSignal }) => Auth | Promise<Auth>;

/** One public key or certificate to offer, and the means to prove that we hold it. */
export interface Signer {
  /** How an error names it, with no secret: `ssh-ed25519 key SHA256:...`, and that it has expired, if so. */
  readonly label: string;
  /** The type that opens `publicBlob`, such as `ssh-rsa` or `ssh-ed25519-cert-v01@openssh.com`. */
  readonly keyType: string;
  readonly publicBlob: Buffer;
  /** Whether to ask the host first if it would take the key. An agent's signature may cost a touch. */
  readonly askFirst: boolean;
  /** The whole signature blob. `rsaAlgorithm` matters to RSA keys only. */
  sign(data: Buffer, rsaAlgorithm: RsaAlgorithm, signal: AbortSignal): Promise<Buffer>;
}

export type RsaAlgorithm = 'rsa-sha2-512' | 'rsa-sha2-256' | 'ssh-rsa';

export type Login =
  /** `signers` runs only if the login gets this far. If it rejects, its message says why this was skipped. */
  | { method: 'publickey'; signers(signal: AbortSignal): Promise<Signer[]> }
  | { method: 'password'; password: string | (() => unknown) }
  | {
      method: 'keyboard-interactive';
      answer(prompts: { prompt: string; echo: boolean }[]): string[] | Promise<string[]>;
    };

/** A checked `auth` option: yields the logins for one attempt, in order. */
export type LoginSource = (context: { host: string; signal: AbortSignal }) => Promise<Login[]>;

/** Waits for keys to be decrypted. It rejects with a `config` error that names a bad one, or the signal's reason. */
export type UnlockKeys = (signal: AbortSignal) => Promise<void>;
