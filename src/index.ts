export type { Address, BoundAddress, Endpoint } from './core/address.js';
export type { BoundListener, CloseOptions, Dialer, DialOptions, Probe } from './core/dialer.js';
export {
  type Candidate,
  type HostState,
  type Phase,
  type Reason,
  TunnelError,
  type TunnelErrorOptions,
} from './core/errors.js';
export { isPublicAddress } from './core/ip-address.js';
export { createPool } from './pool/pool.js';
export { createOnDemandPool } from './pool/on-demand/on-demand-pool.js';
export type {
  CheckOptions,
  CheckResult,
  HostStatus,
  OnDemandPool,
  OnDemandPoolOptions,
  PoolEmitter,
  PoolEvents,
  PoolOptions,
  TunnelPool,
} from './pool/types.js';
export { connect } from './ssh/connect.js';
export { createSocket, type SocketConnectOptions, TunnelSocket } from './socket/tunnel-socket.js';
export type {
  ConnectOptions,
  ExecOptions,
  ExecResult,
  Host,
  HostOptions,
  PhasesMs,
  Remote,
  RemoteCommand,
  Resume,
  SpawnOptions,
  Tunnel,
  TunnelOptions,
  WindowLimits,
} from './ssh/types.js';
export {
  type HostKey,
  type HostKeyContext,
  type HostKeyPolicy,
  type HostKeyRefusal,
  insecureAcceptAnyHostKey,
} from './trust/host-keys/policy.js';
export { hostAuthorities } from './trust/host-keys/host-authorities.js';
export { knownHosts, type KnownHostsOptions } from './trust/host-keys/known-hosts.js';
export type { Auth, Credential } from './trust/credentials/logins.js';
export { pinnedHostKeys } from './trust/host-keys/pinned-host-keys.js';
export {
  type GeneratedKeyPair,
  generateKeyPair,
  type GenerateKeyPairOptions,
  publicKeyOf,
} from './trust/keys/user-keys.js';
