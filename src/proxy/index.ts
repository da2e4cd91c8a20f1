export type { BoundAddress } from '../core/address.js';
export type { BoundListener } from '../core/dialer.js';
export { forwardLocal, forwardRemote, type ForwardOptions } from './forward.js';
export type { ListeningHost } from './listener.js';
export { serveHttpConnect, type HttpConnectListener, type HttpConnectOptions } from './http-connect.js';
export type { Credentials, ProxyOptions, Target } from './access.js';
export { serveSocks5 } from './socks5.js';
