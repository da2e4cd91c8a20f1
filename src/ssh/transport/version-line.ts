import { clip } from '../../core/text.js';

/** The most that a host may send up to the end of its version line. */
export const MAX_GREETING_BYTES = 64 * 1024;

/** As in ssh, any minor version of 2 will do, and any name of the software that is not empty. */
const VERSION_LINE = /^SSH-(0*2\.\d+|1\.99)-[^\r\0]+$/;

/** A host that writes through a terminal, or in text mode, doubles its CR. */
function withoutReturns(line: string): string {
  let end = line.length;
  while (line[end - 1] === '\r') end--;
  return line.slice(0, end);
}

export type Greeting =
  | { state: 'partial' }
  | { state: 'refused'; problem: string }
  /** `rest` is whatever followed the line. */
  | { state: 'whole'; line: string; rest: Buffer };

/** Finds the host's version line, which other lines may precede (RFC 4253, 4.2). */
export class VersionLineReader {
  #bytes = 0;
  #line = '';
  #firstOtherLine: string | undefined;

  /** The start of what the peer said that was no version line, if anything. */
  get otherText(): string | undefined {
    const partial = 'SSH-'.startsWith(this.#line.slice(0, 4)) ? undefined : clip(this.#line, 100);
    return this.#firstOtherLine ?? partial;
  }

  push(chunk: Buffer): Greeting {
    const allowed = chunk.subarray(0, MAX_GREETING_BYTES - this.#bytes);
    this.#bytes += allowed.length;
    let start = 0;
    for (let end = allowed.indexOf('\n'); end >= 0; end = allowed.indexOf('\n', start)) {
      const line = withoutReturns(this.#line + allowed.toString('latin1', start, end));
      this.#line = '';
      start = end + 1;
      if (VERSION_LINE.test(line)) return { state: 'whole', line, rest: chunk.subarray(start) };
      if (line.startsWith('SSH-') && line !== 'SSH-') {
        return { state: 'refused', problem: `its version line "${clip(line, 100)}" is not that of SSH 2` };
      }
      if (line !== '') this.#firstOtherLine ??= clip(line, 100);
    }
    this.#line += allowed.toString('latin1', start);
    if (this.#bytes < MAX_GREETING_BYTES) return { state: 'partial' };
    return {
      state: 'refused',
      problem: `it sent ${MAX_GREETING_BYTES / 1024} KiB and no SSH version line. Is this another service?`,
    };
  }
}
