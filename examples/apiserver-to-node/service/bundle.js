// Bundles the service into one file, so that its image needs only Node.
import { build } from 'esbuild';

await build({
  absWorkingDir: import.meta.dirname,
  entryPoints: ['main.ts'],
  outfile: 'dist/egress.mjs',
  bundle: true,
  platform: 'node',
  format: 'esm',
  target: 'node20',
  // ssh2 works without its native parts.
  external: ['*.node', 'cpu-features'],
  // The CommonJS packages in the bundle use __dirname and require().
  define: { __dirname: 'import.meta.dirname' },
  banner: {
    js: "import { createRequire as requireFrom } from 'node:module'; const require = requireFrom(import.meta.url);",
  },
});
