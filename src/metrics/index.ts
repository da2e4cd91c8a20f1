export { registerMetrics } from './register.js';
