/** The command line is wrong, so trying again cannot help. Exits 2. */
export class UsageError extends Error {}
