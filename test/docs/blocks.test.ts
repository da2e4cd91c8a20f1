// Every fenced block of the docs, and some with planted faults, which show that each check can fail.
import { readFileSync } from 'node:fs';
import { basename, dirname, join } from 'node:path';
import t from 'tap';
import { blocksOf, checkBlocks, systemdAnalyze } from './check-blocks.js';
import { pages, root } from './pages.js';

const fenced = (language, code) => `\`\`\`${language}\n${code}\n\`\`\`\n`;
const unit = (lines) => fenced('ini', `[Service]\n${lines}`);

const sound = [
  fenced('ts', '// port.ts\nexport const port = 80;'),
  fenced('ts', "import { port } from './port.js';\nawait pool.dial({ host: 'db', port });"),
  fenced('js', "const { createPool } = require('tunnelpool');\nmodule.exports = createPool({ hosts });"),
  fenced('sh', `A=1 tunnelpool -o 'User ops' \\\n  -L "80:web:80" bastion >log 2>&1 & # not --this`),
  fenced('sh', 'journalctl -u tunnelpool --follow'),
  fenced('yaml', 'a: 1\n---\na: 2'),
  fenced('json', '{ "a": 1 }'),
  fenced('text', 'a ──> b'),
  unit('ExecStart=/usr/local/bin/tunnelpool \\\n  -L 80:web:80 bastion\nRestart=always'),
].join('\n');

/** A page, and what the check must say of it. */
const faults = {
  'a wrong type': [fenced('ts', 'await pool.dial(80);'), /not assignable/],
  'a wrong type in JavaScript': [fenced('js', 'await tunnel.dail();'), /'dail' does not exist/],
  'a wrong name in CommonJS': [fenced('js', "require('tunnelpool/http').agent();"), /'agent' does not exist/],
  'bad syntax': [fenced('ts', 'const a = (1;'), /'\)' expected/],
  'a name from another block': [fenced('ts', 'const a = 1;') + fenced('ts', 'a;'), /Cannot find name 'a'/],
  'a file from another page': [fenced('ts', "import { port } from './port.js';"), /Cannot find module/],
  'a block in a list': [fenced('ts', 'pool.dail();').replace(/^/gm, '   '), /'dail' does not exist/],
  'a bad script': [fenced('sh', 'if true; then'), /syntax error/],
  'a bad flag': [fenced('sh', 'cd /tmp && A=1 npx tunnelpool bastion \\\n  --nonsense'), /--nonsense/],
  'bad JSON': [fenced('json', '{ a: 1 }'), /JSON/],
  'bad YAML': [fenced('yaml', 'a: 1\n---\na: 1\na: 2'), /unique/],
  'a bad flag in a unit': [unit('ExecStart=/usr/bin/env tunnelpool --nonsense bastion'), /--nonsense/],
  'a unit that starts nothing': [unit('Restart=always'), /no ExecStart/],
  ...(systemdAnalyze && {
    'a misspelt setting': [unit('ExecStart=tunnelpool -D 1080 bastion\nRestrat=always'), /Restrat/],
  }),
  'no language': [fenced('', 'words'), /the language is ""/],
  'an unknown language': [fenced('python', 'pass'), /the language is "python"/],
};

/** The examples that a page links to and imports, as if its reader had copied them beside its blocks. */
function copiesOf(page, text) {
  const linked = new Set(text.match(/(?<=\]\()[./]*examples\/[^)]+\.ts(?=\))/g));
  return [...linked]
    .filter((link) => text.includes(`from './${basename(link, '.ts')}.js'`))
    .map((link) => {
      const code = `// ${basename(link)}\n${readFileSync(join(root, dirname(page), link), 'utf8')}`;
      return { page, line: 0, language: 'ts', code };
    });
}

const blocks = pages.flatMap((page) => {
  const text = readFileSync(join(root, page), 'utf8');
  return [...blocksOf(page, text), ...copiesOf(page, text)];
});
const problems = checkBlocks([
  ...blocks,
  ...blocksOf('sound', sound),
  ...Object.entries(faults).flatMap(([name, [text]]) => blocksOf(name, text)),
]);
const problemsOn = (page) => problems.filter((problem) => problem.startsWith(`${page}:`));

t.test('every block of the docs passes', async (t) => {
  t.ok(
    blocks.some(({ page }) => page === 'README.md'),
    'blocks are found',
  );
  for (const page of pages) t.strictSame(problemsOn(page), [], page);
});

t.test('a sound block passes, and a fault is named', async (t) => {
  t.strictSame(problemsOn('sound'), []);
  for (const [name, [, said]] of Object.entries(faults)) t.match(problemsOn(name).join('\n'), said, name);
  t.throws(() => blocksOf('page', '\n```ts\n'), /page:2: this block is never closed/);
});
