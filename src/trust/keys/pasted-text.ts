// Undoes what environment variables, forms, YAML, JSON and editors do to a key on its way here.
import { KeyProblem } from './key-problem.js';

/** A 16,384-bit RSA key takes 13 KiB, and this leaves room for it as base64 of UTF-16, after a chain of certificates. */
export const MAX_KEY_BYTES = 128 * 1024;

/** Room for a token as a password. A change of password, which holds two, still fits the packet that every host takes. */
const MAX_SECRET_BYTES = 16 * 1024;
export const TOO_LONG = `is longer than ${MAX_SECRET_BYTES / 1024} KiB`;

/** Whether a password, a passphrase, or the answers to one round of prompts are past their limit. */
export function isTooLong(...secrets: string[]): boolean {
  const sum = (size: (secret: string) => number): number =>
    secrets.reduce((all, each) => all + size(each), 0);
  // Lengths come first, since counting the bytes of a huge string takes time.
  return (
    sum(({ length }) => length) > MAX_SECRET_BYTES ||
    sum((each) => Buffer.byteLength(each)) > MAX_SECRET_BYTES
  );
}

/** Keys are ASCII, so dropping NULs and byte-order marks reads UTF-16 too, even if it was taken for UTF-8. */
export function withoutEncodingMarks(text: string): string {
  return text.replace(/[\0\u200b\u2060\ufeff\ufffd]/g, '');
}

export function checkSize(input: string | Buffer): void {
  if (Buffer.byteLength(input) > MAX_KEY_BYTES) {
    throw new KeyProblem(`is larger than ${MAX_KEY_BYTES / 1024} KiB, which no key or certificate is`);
  }
}

export function pastedText(input: string | Buffer): string {
  checkSize(input);
  return withoutEncodingMarks(input.toString())
    .replace(/\\u00([0-7][\da-f])/gi, (_, hex: string) => String.fromCharCode(parseInt(hex, 16)))
    .replace(/\\+([nrt]?)/g, (_, letter: string) => (letter ? '\n' : ''))
    .replace(/["'`\u2018\u2019\u201c\u201d]/g, '')
    .replace(/[\u2010-\u2015\u2212]/g, '-');
}

/** Line breaks may have become spaces, or nothing, so no reader may depend on them. */
export function squeeze(text: string): string {
  return text.replace(/\s+/g, '');
}

/** Unlike Buffer.from, this does not skip over what is not base64. */
export function decodeBase64(text: string): Buffer | undefined {
  return /^[\w+/-]+={0,2}$/.test(text) ? Buffer.from(text, 'base64') : undefined;
}

export function refusePath(input: string | Buffer): void {
  const text = input
    .toString()
    .trim()
    .replace(/^["']|["']$/g, '');
  const path =
    /^(?:~|\.{0,2}[/\\]|[a-z]:[/\\]|\$\{?HOME|file:)|\.ssh[/\\]|(?:^|[/\\])id_|\.(?:pem|key|ppk|pub)$/i;
  if (text.length > 1024 || text.includes('\n') || !path.test(text)) return;
  throw new KeyProblem("looks like a path. Give the file's contents: fs.readFileSync(path)");
}
