// The command line that all benchmarks share.
import { parseArgs } from 'node:util';

class UsageError extends Error {}

export class Flags {
  readonly #values: Record<string, string | boolean | undefined>;

  constructor(values: Record<string, string | boolean | undefined>) {
    this.#values = values;
  }

  has(name: string): boolean {
    return this.#values[name] !== undefined;
  }

  number(name: string, fallback: number, kind: 'number' | 'whole number' = 'number'): number {
    const value = Number(this.#values[name] ?? fallback);
    if (value > 0 && (kind === 'number' ? Number.isFinite(value) : Number.isInteger(value))) return value;
    throw new UsageError(`--${name} must be a ${kind} above 0, not "${String(this.#values[name])}"`);
  }

  list<Name extends string>(name: string, choices: readonly Name[]): Name[] {
    if (!this.has(name)) return [...choices];
    return [...new Set(String(this.#values[name]).split(','))].map((given) => {
      const choice = choices.find((each) => each === given);
      if (choice === undefined)
        throw new UsageError(`--${name} has no "${given}". Choose from ${choices.join(',')}`);
      return choice;
    });
  }
}

/**
 * Runs `main` and exits, with 0 if it gives true. `usage` has a line for each flag, which takes a value if its key
 * has a second word.
 */
export async function command(
  usage: Record<string, string>,
  main: (flags: Flags) => Promise<boolean>,
): Promise<never> {
  const lines = Object.entries({ ...usage, help: 'print this' });
  const options = Object.fromEntries(
    lines.map(([key]) => [
      key.replace(/ .*/, ''),
      { type: key.includes(' ') ? 'string' : 'boolean' } as const,
    ]),
  );
  const help = lines.map(([key, text]) => `  --${key.padEnd(18)}${text}`).join('\n');
  let exitCode = 0;
  try {
    const flags = new Flags(parseArgs({ options }).values);
    if (flags.has('help')) console.log(help);
    else if (process.platform !== 'linux')
      throw new UsageError('The benchmarks read /proc, so they need Linux');
    else if (!(await main(flags))) exitCode = 1;
  } catch (error) {
    const misuse =
      error instanceof UsageError || /^ERR_PARSE_ARGS/.test(String((error as { code?: string }).code));
    console.error(misuse ? `${(error as Error).message}\n\n${help}` : error);
    exitCode = misuse ? 2 : 1;
  }
  await new Promise((resolve) => process.stdout.write('', resolve));
  process.exit(exitCode);
}
