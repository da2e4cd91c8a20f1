import { createHmac, randomBytes } from 'node:crypto';

/** Without it, a digest that leaked would let a password be guessed offline. */
const KEY = randomBytes(32);

function comparable(value: unknown): unknown {
  if (value instanceof Uint8Array) return Buffer.from(value).toString('latin1');
  if (typeof value === 'function') return true;
  if (typeof value !== 'object' || value === null) return value;
  const fields = Object.entries(value).filter(([, field]) => field !== undefined);
  return fields.map(([name, field]) => [name, comparable(field)]).sort();
}

/** Tells whether a checked `auth` option has changed. All functions count as equal, since callers make them anew. */
export function digestOfAuth(auth: unknown): string {
  return createHmac('sha256', KEY)
    .update(JSON.stringify(comparable(typeof auth === 'function' ? auth : [auth].flat())))
    .digest('base64');
}
