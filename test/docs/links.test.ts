// Every link of the docs leads to a file of this repository, and to a heading that the file has.
import { existsSync, readFileSync } from 'node:fs';
import { dirname, join } from 'node:path';
import t from 'tap';
import { pages, root } from './pages.js';

const proseOf = (file) => readFileSync(file, 'utf8').replace(/^```.*?^```$/gms, '');

/** As GitHub names them. */
const anchorsOf = (file) =>
  [...proseOf(file).matchAll(/^#+ (.*)/gm)].map(([, heading]) =>
    heading
      .toLowerCase()
      .replace(/[^\w -]/g, '')
      .replaceAll(' ', '-'),
  );

function isBroken(page, link) {
  const [path, anchor] = link.split('#');
  const file = path ? join(root, dirname(page), path) : join(root, page);
  return !existsSync(file) || (anchor !== undefined && !anchorsOf(file).includes(anchor));
}

const linksOf = (page) =>
  [...proseOf(join(root, page)).matchAll(/\]\((?!https?:)([^)]+)\)/g)].map(([, link]) => link);

t.test('no link is broken', async (t) => {
  for (const page of pages)
    t.strictSame(
      linksOf(page).filter((link) => isBroken(page, link)),
      [],
      page,
    );
  t.ok(isBroken('README.md', 'docs/api.md#nowhere') && isBroken('README.md', 'docs/nowhere.md'));
});

t.test('the README leads to every page of the manual', async (t) => {
  const unlisted = pages.filter((page) => page.startsWith('docs/') && !linksOf('README.md').includes(page));
  t.strictSame(unlisted, []);
});
