export { forwardLocal, forwardRemote, type ForwardOptions } from './forward.js';
export { serveHttpConnect, type HttpConnectOptions } from './http-connect.js';
export type { ProxyOptions } from './access.js';
export { serveSocks5 } from './socks5.js';
