export type { BoundAddress } from '../core/address.js';
export type { BoundListener } from '../core/dialer.js';
export { forwardLocal, forwardRemote, type ForwardOptions, type ListeningHost } from './forward.js';
export { serveHttpConnect, type HttpConnectOptions } from './http-connect.js';
export type { Credentials, ProxyOptions, Target } from './access.js';
export { serveSocks5 } from './socks5.js';
