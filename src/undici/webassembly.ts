// Without WebAssembly undici ends the process as it loads, with an error that names no cause. So this loads first.
import { configError } from '../core/check.js';

if (!('WebAssembly' in globalThis))
  throw configError(
    'undici needs WebAssembly. Run Node without --jitless, or use httpAgent (tunnelpool/http)',
  );
