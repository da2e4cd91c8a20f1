// Compares the public API of each entry point with its report in .ci/api/. With --write it refreshes the reports.
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor';
import { mkdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const write = process.argv.includes('--write');
const packageJsonFullPath = join(root, 'package.json');
const { name, exports } = JSON.parse(readFileSync(packageJsonFullPath, 'utf8'));
mkdirSync(join(root, '.ci/api'), { recursive: true });

for (const [subpath, file] of Object.entries(exports)) {
  if (!file.endsWith('.js')) continue;
  const types = join(root, file.replace(/\.js$/, '.d.ts'));
  const report = join(name, subpath).replace('/', '-');
  const config = ExtractorConfig.prepare({
    packageJsonFullPath,
    configObject: {
      projectFolder: root,
      mainEntryPointFilePath: types,
      newlineKind: 'lf',
      compiler: { overrideTsconfig: { extends: './tsconfig.json', files: [types], include: [] } },
      apiReport: {
        enabled: true,
        reportFileName: report,
        reportFolder: join(root, '.ci/api'),
        reportTempFolder: join(root, '.cache/api'),
        // A type that users reach but cannot name is part of the API too.
        includeForgottenExports: true,
      },
      messages: { compilerMessageReporting: { default: { logLevel: 'error' } } },
    },
  });
  const { succeeded } = Extractor.invoke(config, {
    localBuild: write,
    printApiReportDiff: !write,
    messageCallback: (message) => (message.handled = message.logLevel === 'info'),
  });
  if (!succeeded) {
    console.error(
      `.ci/api/${report}.api.md is not the API of the build. If the change is meant: npm run api`,
    );
    process.exitCode = 1;
  }
}
