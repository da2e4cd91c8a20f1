import './webassembly.js';

export { createDispatcher } from './dispatcher.js';
