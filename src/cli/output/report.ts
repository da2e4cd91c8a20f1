// Everything that the command says on stderr.

export type Verbosity = 'quiet' | 'normal' | 'verbose' | 'debug';

const MAX_HELD_LINES = 1000;

/** Hosts and clients choose some of our words. The escapes are JSON's, so they suit `--json` too. */
export function escapeControls(text: string): string {
  return text.replace(
    /[\p{Cc}\p{Zl}\p{Zp}\p{Bidi_Control}]/gu,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, '0')}`,
  );
}

export function messageOf(thrown: unknown): string {
  return thrown instanceof Error ? thrown.message : String(thrown);
}

export function causeCodeOf(thrown: unknown): unknown {
  return thrown instanceof Error ? (thrown.cause as { code?: unknown } | undefined)?.code : undefined;
}

export function formatMs(ms: number): string {
  return ms < 1000 ? `${Math.round(ms)} ms` : `${(ms / 1000).toFixed(1)} s`;
}

class Report {
  verbosity: Verbosity = 'normal';
  #held: string[] | undefined;
  readonly #warned = new Set<string>();

  fatal(line: string): void {
    this.#write(`tunnelpool: ${line}`);
  }

  /** Once only, however many destinations share the cause. */
  warn(line: string): void {
    if (this.#warned.has(line)) return;
    this.#warned.add(line);
    this.info(`warning: ${line}`);
  }

  info(line: string): void {
    if (this.verbosity !== 'quiet') this.#write(`${new Date().toISOString()} ${line}`);
  }

  detail(line: string): void {
    if (this.verbosity !== 'normal') this.info(line);
  }

  /** Keeps lines back while a person answers a prompt. Returns what lets them through. */
  hold(): () => void {
    const held: string[] = (this.#held = []);
    return () => {
      this.#held = undefined;
      for (const line of held) this.#write(line);
    };
  }

  #write(line: string): void {
    if (this.#held && this.#held.length < MAX_HELD_LINES) this.#held.push(line);
    else process.stderr.write(`${escapeControls(line)}\n`);
  }
}

export const report = new Report();
