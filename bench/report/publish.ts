import { mkdirSync, readFileSync, writeFileSync } from 'node:fs';
import { availableParallelism, cpus, loadavg, release, totalmem, type } from 'node:os';
import { join, relative } from 'node:path';
import { format, resolveConfig } from 'prettier';
import { CACHE, ROOT } from '../rig/paths.js';

const loadAtStart = loadavg()[0] ?? 0;

export function versionOf(name: string): string {
  const directory = name === 'tunnelpool' ? ROOT : join(ROOT, 'node_modules', name);
  const { version } = JSON.parse(readFileSync(join(directory, 'package.json'), 'utf8')) as {
    version: string;
  };
  return `${name} ${version}`;
}

function provenance(script: string, programs: string[]): string {
  const flags = process.argv.slice(2).filter((flag) => flag !== '--save');
  const command = ['npm run', script, ...(flags.length ? ['--', ...flags] : [])].join(' ');
  const machine =
    `${availableParallelism()} cores of ${cpus()[0]?.model ?? 'an unknown CPU'}, ` +
    `${Math.round(totalmem() / 2 ** 30)} GiB, ${type()} ${release().replace(/[-+].*/, '')}`;
  const versions = [`Node ${process.versions.node}`, versionOf('tunnelpool'), versionOf('ssh2'), ...programs];
  return (
    `Measured by \`${command}\` on ${machine}, with a load average of ${loadAtStart.toFixed(1)} at the start.\n` +
    `Versions: ${versions.join(', ')}.`
  );
}

export function writeResult(name: string, content: string): string {
  mkdirSync(CACHE, { recursive: true });
  writeFileSync(join(CACHE, name), content);
  return relative(process.cwd(), join(CACHE, name));
}

async function rewriteSection(page: string, script: string, text: string): Promise<void> {
  const filepath = join(ROOT, page);
  const [begin, end] = [`<!-- begin: npm run ${script} -->`, `<!-- end: npm run ${script} -->`];
  const old = readFileSync(filepath, 'utf8');
  const [from, to] = [old.indexOf(begin), old.indexOf(end)];
  if (from < 0 || to < from) throw new Error(`${page} needs the line ${begin}, and later the line ${end}`);
  const content = `${old.slice(0, from)}${begin}\n\n${text}\n\n${old.slice(to)}`;
  writeFileSync(filepath, await format(content, { ...(await resolveConfig(filepath)), filepath }));
}

export interface Report {
  script: string;
  /** A flag whose runs have a section and a file of their own. */
  variant?: string;
  /** Versions of the other programs that took part. */
  programs: string[];
  /** For the page, which shows results only. */
  markdown: string;
  /** The same with targets and verdicts, which the terminal shows in its place. */
  judged?: string;
  data: unknown;
  /** The page whose generated section to rewrite, if any. */
  saveTo: string | undefined;
}

/** Prints a report, keeps its data as JSON, and puts it in the docs if asked. */
export async function publish({
  script,
  variant,
  programs,
  markdown,
  judged,
  data,
  saveTo,
}: Report): Promise<void> {
  const measured = provenance(script, programs);
  console.log(`\n${judged ?? markdown}\n\n${measured}\n`);
  const name = [script.replace(':', '-'), variant].filter(Boolean).join('-');
  const json = JSON.stringify({ measured, date: new Date(), data }, null, 2);
  console.log(`Wrote ${writeResult(`${name}.json`, json)}`);
  if (!saveTo) return;
  await rewriteSection(saveTo, variant ? `${script} -- --${variant}` : script, `${markdown}\n\n${measured}`);
  console.log(`Wrote ${saveTo}`);
}
