// A step of the build. It makes a module of keeper.py, since a bundler would leave a file behind. The file itself is
// shipped beside it, for whoever wants to read what runs on their host.
import { readFileSync, writeFileSync } from 'node:fs';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const source = readFileSync(join(root, 'src/resume/keeper.py'), 'utf8');
writeFileSync(join(root, 'dist/resume/keeper.py'), source);
writeFileSync(
  join(root, 'dist/resume/keeper-source.js'),
  `export const KEEPER_SOURCE = ${JSON.stringify(source)};\n`,
);
