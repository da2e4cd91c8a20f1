export interface Call {
  id: number;
  name: string;
  args: unknown[];
}
export type Reply = { id: number; value: unknown } | { id: number; error: string };

/** The other end of `startChild`: answers the parent's calls for as long as the parent lives. */
export function serve(api: Record<string, (...args: never[]) => unknown>): void {
  async function answer({ id, name, args }: Call): Promise<Reply> {
    try {
      const called = api[name];
      if (!called) throw new Error(`no function is named ${name}`);
      return { id, value: await called(...(args as never[])) };
    } catch (error) {
      return { id, error: error instanceof Error ? (error.stack ?? error.message) : String(error) };
    }
  }
  process.on('message', (call: Call) => void answer(call).then((reply) => process.send?.(reply)));
  // This process leads its own group, so this takes along any ssh that it started.
  process.on('disconnect', () => process.kill(-process.pid, 'SIGKILL'));
}
