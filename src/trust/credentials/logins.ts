// What callers give as `auth`, and what a login draws from it.

export type Credential =
  | { privateKey: string | Buffer; passphrase?: string; certificate?: string | Buffer }
  /** `publicKeys`, lines of .pub or -cert.pub files, limits what is offered to these, in this order. */
  | { agent: string; publicKeys?: string[] }
  /**
   * A function is called only if the host takes a password, and has `deadlines.promptMs`. What it or a prompt throws is
   * retryable as for an `auth` function, until the host has refused a credential.
   */
  | { password: string | (() => string | Promise<string>) }
  /** The first prompt of a round has the round's `name` and `instructions`, if the host sent any. */
  | {
      keyboardInteractive(
        prompts: { prompt: string; echo: boolean; name?: string; instructions?: string }[],
      ): string[] | Promise<string[]>;
    };

export interface Prompt {
  prompt: string;
  echo: boolean;
  name?: string;
  instructions?: string;
}

/** What only ssh's configuration can say of a credential's use. */
export interface LoginRules {
  /** RequiredRSASize. */
  minRsaBits?: number;
  /** PubkeyAcceptedAlgorithms, best first. */
  keyAlgorithms?: string[];
  /** PubkeyAuthentication unbound: a signature does not cover the host's key. */
  unbound?: boolean;
  /** KbdInteractiveDevices. */
  devices?: string;
  /** The configuration chooses the methods, so a password must not turn to keyboard-interactive. */
  keepsToMethod?: boolean;
  /** The configuration rules keyboard-interactive out, even a round that asks nothing. */
  noKeyboardInteractive?: boolean;
  /** One of the further tries that NumberOfPasswordPrompts allows. */
  isRetry?: boolean;
  /** Asks a person to replace an expired password. An empty answer declines. */
  askNewPassword?: (notice: string) => Promise<string>;
}

/** Where a credential holds its rules. As a symbol it is no option, and yet survives a caller's copy. */
export const RULES = Symbol('login rules');

/** Where a list of credentials holds, for each method that it leaves out on purpose, the reason. */
export const WITHHELD = Symbol('withheld methods');

/** The host's proof of a connection's first key exchange, by which an agent knows whom it signs for. */
export interface SessionProof {
  /** As the host showed it, which may be a certificate. */
  hostKey: Buffer;
  sessionId: Buffer;
  signature: Buffer;
}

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
  /** Its agent knows of the session, and may insist that a signature covers the host's key. */
  readonly hostBound?: boolean;
  /** The whole signature blob. `rsaAlgorithm` matters to RSA keys only. */
  sign(data: Buffer, rsaAlgorithm: RsaAlgorithm, signal: AbortSignal): Promise<Buffer>;
}

export type RsaAlgorithm = 'rsa-sha2-512' | 'rsa-sha2-256' | 'ssh-rsa';

export type Login = { rules?: LoginRules } &
  /** `signers` runs only if the login gets this far. If it rejects, its message says why this was skipped. */
  (
    | { method: 'publickey'; signers(signal: AbortSignal, session?: SessionProof): Promise<Signer[]> }
    | { method: 'password'; password: string | (() => unknown) }
    | {
        method: 'keyboard-interactive';
        answer(prompts: Prompt[]): string[] | Promise<string[]>;
      }
  );

export type Logins = Login[] & { withheld?: ReadonlyMap<string, string> };

/** A checked `auth` option: yields the logins for one attempt, in order. */
export type LoginSource = (context: { host: string; signal: AbortSignal }) => Promise<Logins>;

/** Waits for keys to be decrypted. It rejects with a `config` error that names a bad one, or the signal's reason. */
export type UnlockKeys = (signal: AbortSignal) => Promise<void>;
