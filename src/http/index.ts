export { httpAgent, httpsAgent } from './agents.js';
export { httpProbe } from './probe.js';
export { type Connector, type Origin, undiciConnector } from './undici-connector.js';
