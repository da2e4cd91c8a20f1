// Compares the public API of each entry point with its report in .ci/api/. With --write it refreshes the reports.
// It fails for a type that a public signature names, and that neither its entry point nor the root exports.
import { Extractor, ExtractorConfig } from '@microsoft/api-extractor';
import { mkdirSync, readFileSync } from 'node:fs';
import { join } from 'node:path';

const root = join(import.meta.dirname, '..');
const write = process.argv.includes('--write');
const packageJsonFullPath = join(root, 'package.json');
const { name, exports } = JSON.parse(readFileSync(packageJsonFullPath, 'utf8'));
mkdirSync(join(root, '.ci/api'), { recursive: true });

/** A report has each declaration of its entry point, and `export` before those that can be imported. */
const exportsName = (report, type) => new RegExp(`^export (?:abstract )?\\w+ ${type}\\b`, 'm').test(report);

const reports = new Map();
for (const [subpath, conditions] of Object.entries(exports)) {
  if (!conditions.types) continue;
  const types = join(root, conditions.types.default);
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
  const unexported = new Set();
  const { succeeded } = Extractor.invoke(config, {
    localBuild: write,
    printApiReportDiff: !write,
    messageCallback(message) {
      if (message.messageId === 'ae-forgotten-export') unexported.add(/"(\w+)"/.exec(message.text)[1]);
      message.handled = ['info', 'none'].includes(message.logLevel);
    },
  });
  reports.set(`${report}.api.md`, readFileSync(config.reportTempFilePath, 'utf8'));
  const forgotten = [...unexported].filter((type) => !exportsName(reports.get(`${name}.api.md`), type));
  if (forgotten.length > 0) {
    console.error(`${join(name, subpath)} names types that are not exported: ${forgotten.sort().join(', ')}`);
    process.exitCode = 1;
  }
  if (!succeeded) {
    console.error(
      `.ci/api/${report}.api.md is not the API of the build. If the change is meant: npm run api`,
    );
    process.exitCode = 1;
  }
}
