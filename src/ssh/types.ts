import type { LookupFunction } from 'node:net';
import type { Readable, Writable } from 'node:stream';
import type { Address } from '../core/address.js';
import type { BoundListener, CloseOptions, Dialer, DialOptions } from '../core/dialer.js';
import type { Phase, TunnelError } from '../core/errors.js';
import type { HostKeyPolicy } from '../trust/host-keys/policy.js';
import type { Auth } from '../trust/credentials/logins.js';
import type { TunnelSocket } from '../socket/tunnel-socket.js';

/** An SSH server: `"[user@]host[:port]"`, or the same with options of its own. */
export type Host = string | HostOptions;

/** These override the pool's options, field by field. */
export interface HostOptions extends TunnelOptions {
  host: string;
  /** Default: `"host:port"`. */
  name?: string;
  /** Target hosts that only the hosts which list them can reach. */
  serves?: string[];
  /** In a pool, as in its options. */
  resume?: Resume;
}

/** `forMs` is how long a tunnel may be without a connection. Default: 2 minutes. */
export type Resume = boolean | { forMs?: number };

export interface TunnelOptions {
  /** Default: 22. */
  port?: number;
  /** Default: the user of this process. */
  username?: string;
  /** Tried in order. A function runs for every attempt. Default: `$SSH_AUTH_SOCK`, then `~/.ssh/id_*`. */
  auth?: Auth | ((context: { host: string; signal: AbortSignal }) => Auth | Promise<Auth>);
  /** Default: `knownHosts()`. */
  hostKeys?: HostKeyPolicy;
  /** Like `ssh -J`. These are opened and closed with the tunnel. */
  jump?: Host[];
  /** Reaches the host, or the first jump host. You own it, and you close it. */
  via?: Dialer;
  /** As in `net.connect`. */
  lookup?: LookupFunction;
  /**
   * Judges each IP address that this process is about to connect to, whether it was given or resolved. If it passes
   * none, the attempt fails with `config`, and nothing was sent. `isPublicAddress` fits here.
   */
  allowAddress?(address: string): boolean;
  /**
   * Each list replaces the default one, best first. `mlkem768x25519-sha256` is preferred, and needs OpenSSH 9.9. There is no
   * `sntrup761x25519`, and group exchange needs a prime of 2,048 to 8,192 bits.
   */
  algorithms?: { kex?: string[]; cipher?: string[]; hostKey?: string[]; mac?: string[] };
  deadlines?: {
    /** Default: 10 s. */
    resolveMs?: number;
    /** Default: 10 s. */
    connectMs?: number;
    /** Default: 10 s. */
    versionMs?: number;
    /** Default: 10 s. */
    handshakeMs?: number;
    /** Default: 15 s. */
    authMs?: number;
    /** For a `keyboardInteractive` answer, in place of `authMs`. Default: 120 s. */
    promptMs?: number;
    /** For a whole dial that gives no `timeoutMs`. Default: 30 s. */
    dialMs?: number;
    /** In a pool, how long a dial or a command waits while no host can take it. Default: until its deadline. */
    waitMs?: number;
  };
  /**
   * A ping follows `intervalMs` of silence (15 s). The tunnel is lost after `timeoutMs` more (10 s). With `false` no ping
   * is sent, so only TCP notices a dead link.
   */
  keepalive?:
    | false
    | {
        intervalMs?: number;
        timeoutMs?: number;
        /** In a pool, how long after its ping a silent tunnel is lost, once another answers. Default: `timeoutMs`. */
        replacedMs?: number;
      };
  /** When to change the keys, if the host has not done so. */
  rekey?: {
    /** In either direction. Default, and at most: the cipher's safe limit, 64 GiB for AES and 1 GiB for any other. */
    bytes?: number;
    /** Default: no limit. */
    afterMs?: number;
  };
  /**
   * Runs the command `true` on each new tunnel to OpenSSH before 10, which then stops delaying small packets. It shows in
   * the host's logs, and starts a forced command. Default: false.
   */
  hostNoDelay?: boolean;
  /**
   * Hears what a verified host, or a jump host, has to say during a login, such as a link to sign in at. Control
   * characters other than line feeds and tabs come escaped. With `fromCommand`, the text is a proxy command's stderr.
   */
  onBanner?(text: string, context: { host: string; fromCommand?: true }): void;
}

export interface WindowLimits {
  /** The largest receive window of one socket. Default: 16 MiB, and 64 KiB at least. */
  windowBytes?: number;
  /** How much all sockets together may grow past the windows that they opened with. Default: 256 MiB. */
  totalWindowBytes?: number;
}

export interface ConnectOptions extends TunnelOptions {
  /** Cancels the attempt. It has no effect on the tunnel once that is open. */
  signal?: AbortSignal;
  limits?: WindowLimits;
}

export interface SpawnOptions {
  /** Gives the command up, whether it waits or runs. */
  signal?: AbortSignal;
  /** From the call to the command's end. Without it, a command waits `dialMs` for its turn, and then has no deadline. */
  timeoutMs?: number;
}

export interface ExecOptions extends SpawnOptions {
  stdin?: string | Buffer;
  /** The most bytes of stdout, and of stderr. Default: 16 MiB, and 500 MiB at most. */
  maxBuffer?: number;
}

export interface ExecResult<Output = string> {
  stdout: Output;
  stderr: Output;
  exitCode: number | null;
  /** Such as `SIGKILL`, or `SIGUNKNOWN` if the host does not name it. */
  signal: string | null;
}

/** A command that runs on a host. If it is cut, its streams fail and `exited` rejects. Neither needs a listener. */
export interface RemoteCommand {
  stdin: Writable;
  /** Read it, or call `resume`: the command stalls while much lies unread. Destroying it stops the command. */
  stdout: Readable;
  /** If stdout is read and nobody takes this, it fails once more than 1 MiB lies unread, and the command goes on. */
  stderr: Readable;
  /** Asks the host to send a signal, which it may ignore. Default: `SIGTERM`. */
  kill(signal?: string): void;
  /** Resolves once the command has ended and all of its output has arrived. An exit code other than 0 is no rejection. */
  exited: Promise<{ exitCode: number | null; signal: string | null }>;
}

/** One host: a `Tunnel`, or `pool.host(name)`. */
export interface Remote extends Dialer {
  dial(to: Address, options?: DialOptions): Promise<TunnelSocket>;
  /** Runs a command, and gives its output as bytes. */
  exec(command: string, options: ExecOptions & { encoding: 'buffer' }): Promise<ExecResult<Buffer>>;
  /**
   * Runs a command of up to 32,000 bytes (9,000 on Dropbear) in the user's shell on the host. An exit code other than 0 is no
   * rejection. Bytes of stderr that are not UTF-8 are replaced.
   */
  exec(command: string, options?: ExecOptions & { encoding?: 'utf8' }): Promise<ExecResult>;
  /** Starts a command in the user's shell on the host, and gives its streams. */
  spawn(command: string, options?: SpawnOptions): Promise<RemoteCommand>;
  /**
   * Has the host listen, like `ssh -R`. A bare port binds loopback, and port 0 takes a free one. At a unix path, the newest
   * listener gets the connections. A tunnel carries at most 4,096 accepted sockets, and a listener refuses more while those
   * that have ended hold 64 MiB unread.
   */
  listen(at: Address | number, onSocket: (socket: TunnelSocket) => void): Promise<BoundListener>;
}

export type PhasesMs = Partial<Record<Phase, number>>;

/** One authenticated SSH connection. It never reconnects. */
export interface Tunnel extends Remote, AsyncDisposable {
  readonly info: { serverVersion: string; fingerprint: string; phasesMs: PhasesMs };
  /** The round trip, in ms. */
  ping(): Promise<number>;
  close(options?: CloseOptions): Promise<void>;
  /** Gives the cause of its loss, or nothing after `close`. It never rejects. */
  readonly closed: Promise<TunnelError | undefined>;
}
