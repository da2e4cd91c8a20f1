// Copies a file from or to a host. To a remote command a lost tunnel looks like the end of its input, so `upload` checks
// the size. A copy that fails leaves a .part file.
import { createReadStream, createWriteStream } from 'node:fs';
import { rename, stat } from 'node:fs/promises';
import { text } from 'node:stream/consumers';
import { pipeline } from 'node:stream/promises';
import type { Remote } from 'tunnelpool';

const quote = (path: string): string => `'${path.replaceAll("'", `'\\''`)}'`;

export async function download(host: Remote, from: string, to: string): Promise<void> {
  const cat = await host.spawn(`cat < ${quote(from)}`);
  const saved = pipeline(cat.stdout, createWriteStream(`${to}.part`));
  const [{ exitCode }, complaint] = await Promise.all([cat.exited, text(cat.stderr), saved]);
  if (exitCode !== 0) throw new Error(`Could not read ${from}: ${complaint}`);
  await rename(`${to}.part`, to);
}

export async function upload(host: Remote, from: string, to: string): Promise<void> {
  const [{ size }, part] = [await stat(from), quote(`${to}.part`)];
  const isWhole = `[ $(wc -c < ${part}) -eq ${size} ]`;
  const cat = await host.spawn(`cat > ${part} && ${isWhole} && mv -- ${part} ${quote(to)}`);
  // If the command ends early, its stderr says why. If the file cannot be read, `exited` rejects.
  pipeline(createReadStream(from), cat.stdin).catch(() => {});
  const [{ exitCode }, complaint] = await Promise.all([cat.exited, text(cat.stderr)]);
  if (exitCode !== 0) throw new Error(`Could not write ${to}: ${complaint || 'its size is wrong'}`);
}
