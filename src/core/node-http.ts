/**
 * `node:http`, without an `import` of it. On Node 22 that also loads Node's own undici, which ends a process that has no
 * WebAssembly.
 */
export const nodeHttp = (): typeof import('node:http') => process.getBuiltinModule('node:http');
