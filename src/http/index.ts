export { httpAgent, httpsAgent } from './agents.js';
export { httpProbe } from './probe.js';
export { undiciConnector } from './undici-connector.js';
