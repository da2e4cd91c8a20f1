/** The command line is wrong, so trying again cannot help. Exits 2. */
export class UsageError extends Error {
  /** Each is printed on a line of its own. */
  readonly problems: string[];

  constructor(...problems: string[]) {
    super(problems.join('\n'));
    this.problems = problems;
  }
}
