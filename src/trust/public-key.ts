import { createHash } from 'node:crypto';
import { Reader } from './encoding.js';
import type { HostKey } from './host-key-policy.js';

export function fingerprintOf(blob: Buffer): string {
  return `SHA256:${createHash('sha256').update(blob).digest('base64').replace(/=+$/, '')}`;
}

export function hostKeyOf(blob: Buffer): HostKey {
  return { type: new Reader(blob).text(), blob, fingerprint: fingerprintOf(blob) };
}
