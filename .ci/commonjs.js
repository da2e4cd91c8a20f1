// The second step of the build. It adds dist/commonjs/, for loaders whose require() cannot load ESM, such as jest's.
// By the conditions `module-sync` and `module` in package.json, Node and bundlers take the ESM for require() too. So a
// process has one TunnelError, however its parts load the package, unless it runs with --no-experimental-require-module.
import { mkdirSync, readdirSync, readFileSync, writeFileSync } from 'node:fs';
import { dirname, join, posix } from 'node:path';
import { build } from 'esbuild';

const root = join(import.meta.dirname, '..');
const read = (path) => readFileSync(join(root, path), 'utf8');
const manifestOf = (folder) => JSON.parse(read(join(folder, 'package.json')));
function write(path, ...lines) {
  mkdirSync(dirname(join(root, path)), { recursive: true });
  writeFileSync(join(root, path), `${lines.join('\n')}\n`);
}

const { exports, dependencies, peerDependencies } = manifestOf('.');
const entryPoints = Object.entries(exports).filter(([, conditions]) => conditions.require);

for (const [subpath, { types, require, default: esm }] of entryPoints) {
  const pathOfEsm = posix.relative(posix.dirname(require), esm);
  write(
    require,
    '// Bun and Deno can require ESM, and do not go by `module-sync`.',
    `if (process.versions.bun || process.versions.deno) module.exports = require('${pathOfEsm}');`,
    `else module.exports = require('./library.cjs')['${subpath}']();`,
  );
  write(
    types.require,
    '// @ts-ignore Under "module": "node16", TypeScript takes it that CommonJS cannot load ESM.',
    `export * from '${pathOfEsm}';`,
  );
}

// The entry points share one file, and so their classes. Each loads when it is asked for, since one needs prom-client.
const loaders = entryPoints.map(
  ([subpath, { default: esm }]) => `exports['${subpath}'] = () => require('${esm}');`,
);
// A dependency that is ESM only has to come along.
const commonjs = Object.keys(dependencies).filter(
  (name) => manifestOf(`node_modules/${name}`).type !== 'module',
);
const { outputFiles, metafile } = await build({
  absWorkingDir: root,
  stdin: { contents: loaders.join('\n'), resolveDir: root },
  bundle: true,
  platform: 'node',
  format: 'cjs',
  external: [...commonjs, ...Object.keys(peerDependencies)],
  banner: { js: "'use strict';" },
  // The output names its inputs, which must not depend on where node_modules really is.
  preserveSymlinks: true,
  metafile: true,
  write: false,
});

const packages = Object.keys(metafile.inputs).flatMap(
  (path) => /^.*node_modules\/(?:@[^/]+\/)?[^/]+/.exec(path) ?? [],
);
const licences = [...new Set(packages)].sort().map((folder) => {
  const { name, version } = manifestOf(folder);
  const file = readdirSync(join(root, folder)).find((each) => /^licen[cs]e/i.test(each));
  return `/*! This file includes ${name} ${version}.\n\n${read(join(folder, file))}*/`;
});
write('dist/commonjs/library.cjs', outputFiles[0].text, ...licences);
