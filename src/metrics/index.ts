export { type AnyRegistry, registerMetrics } from './register.js';
