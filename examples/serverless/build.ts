// Bundles handler.ts and all its dependencies into one file. Run it in their folder: npx tsx build.ts
// For `format: 'cjs'`, leave out `define` and `banner`.
import { build } from 'esbuild';

await build({
  entryPoints: ['handler.ts'],
  outfile: 'out/handler.mjs',
  bundle: true,
  platform: 'node',
  format: 'esm',
  // ssh2's native add-ons are optional.
  external: ['*.node', 'cpu-features'],
  // ssh2 is CommonJS, and uses __dirname and require.
  define: { __dirname: 'import.meta.dirname' },
  banner: {
    js: "import { createRequire as bannerRequire } from 'node:module'; const require = bannerRequire(import.meta.url);",
  },
});
