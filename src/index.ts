export type { Address } from './core/address.js';
export type { Dialer, DialOptions, Listener, Probe } from './core/dialer.js';
export { TunnelError, type HostState, type Phase } from './core/errors.js';
