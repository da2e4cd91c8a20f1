import type { Profiler } from 'node:inspector';

export type Profile = Profiler.Profile;

/** The functions with the most time of their own, as shares of the whole sample. */
export function hottest({ nodes, samples = [] }: Profile, count = 18): string {
  const parents = new Map(nodes.flatMap((node) => (node.children ?? []).map((id) => [id, node] as const)));
  const place = ({ callFrame: { functionName, url, lineNumber } }: Profiler.ProfileNode): string =>
    `${functionName || '(anonymous)'} ${url && `${url.split('/').slice(-2).join('/')}:${lineNumber + 1}`}`;
  const names = new Map(
    nodes.map((node) => {
      // Native code has no file, so its caller says what it is.
      const caller = node.callFrame.url ? undefined : parents.get(node.id);
      return [node.id, caller?.callFrame.url ? `${place(node)}< ${place(caller)}` : place(node)];
    }),
  );
  const hits = new Map<string | undefined, number>();
  for (const id of samples) hits.set(names.get(id), (hits.get(names.get(id)) ?? 0) + 1);
  return [...hits]
    .sort(([, a], [, b]) => b - a)
    .slice(0, count)
    .map(([name = '', own]) => `${((own * 100) / samples.length).toFixed(1).padStart(9)}%  ${name}`)
    .join('\n');
}
