import { createHmac, randomBytes } from 'node:crypto';
import { FIELDS } from './keyring.js';

/** Without it, a digest that leaked would let a password be guessed offline. */
const KEY = randomBytes(32);

function comparable(value: unknown): unknown {
  if (value instanceof Uint8Array) return Buffer.from(value).toString('latin1');
  if (Array.isArray(value)) return value.map(comparable);
  // By name, as a login reads them, since a field may be a getter or inherited.
  if (typeof value === 'object' && value) return FIELDS.map((name) => comparable(Reflect.get(value, name)));
  return typeof value === 'function' || value;
}

/** Tells whether a checked `auth` option has changed. All functions count as equal, since callers make them anew. */
export function digestOfAuth(auth: unknown): string {
  return createHmac('sha256', KEY)
    .update(JSON.stringify(comparable(typeof auth === 'function' ? auth : [auth].flat())))
    .digest('base64');
}
