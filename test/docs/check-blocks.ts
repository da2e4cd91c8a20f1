// Finds what is wrong in the fenced blocks of Markdown pages. It runs none of them.
import { spawnSync } from 'node:child_process';
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { basename, join } from 'node:path';
import ts from 'typescript';
import { parseAllDocuments } from 'yaml';
import { parseArguments } from '../../dist/cli/args/arguments.js';
import { tempDir } from '../fixtures/processes.js';
import { which } from '../fixtures/programs.js';

export interface Block {
  page: string;
  /** The line of its opening fence. */
  line: number;
  language: string;
  code: string;
}

const root = join(import.meta.dirname, '../..');
export const systemdAnalyze: string | undefined = which('systemd-analyze');

export function blocksOf(page: string, text: string): Block[] {
  const blocks: Block[] = [];
  let open: { block: Block; fence: string; indent: number } | undefined;
  for (const [index, line] of text.split('\n').entries()) {
    const [, margin = '', fence, rest = ''] =
      /^([ >]*(?:[-*] |\d+\. )?)(`{3,}|~{3,})([^`]*)$/.exec(line) ?? [];
    if (open && fence?.startsWith(open.fence) && rest.trim() === '') open = undefined;
    else if (open) open.block.code += `${line.slice(open.indent)}\n`;
    else if (fence) {
      open = {
        block: { page, line: index + 1, language: rest.trim(), code: '' },
        fence,
        indent: margin.length,
      };
      blocks.push(open.block);
    }
  }
  if (open) throw new Error(`${page}:${open.block.line}: this block is never closed`);
  return blocks;
}

const TOKEN = /#.*|\d*[<>]+&? *[^\s;&|()]+|[\n;&|()]|(?:'[^']*'|"(?:\\.|[^"\\])*"|\\.|[^\s;&|()<>'"\\])+/g;

/** The words of each command, without quotes, comments and redirections. Nothing is expanded. */
function commandsOf(script: string): string[][] {
  const commands: string[][] = [[]];
  for (const token of script.replaceAll('\\\n', ' ').match(TOKEN) ?? []) {
    if (/^[\n;&|()]/.test(token)) commands.push([]);
    else if (!/^(#|\d*[<>])/.test(token))
      commands.at(-1)?.push(token.replace(/'([^']*)'|"((?:\\.|[^"\\])*)"|\\(.)/g, '$1$2$3'));
  }
  return commands;
}

const BEFORE_A_PROGRAM = /^(\w+=.*|.*\/env|env|exec|nohup|npx|sudo|time|if|then|else|while|until|do|!)$/;

/** Throws what the command would say of its arguments. Returns whether these words run it. */
function checkCommand(words: string[]): boolean {
  const at = words.findIndex((word) => !BEFORE_A_PROGRAM.test(word));
  if (basename(words[at] ?? '') !== 'tunnelpool') return false;
  parseArguments(words.slice(at + 1));
  return true;
}

function checkScript(code: string): void {
  const { status, stderr, error } = spawnSync('bash', ['-n'], { input: code, encoding: 'utf8' });
  if (status !== 0) throw error ?? new Error(stderr);
  commandsOf(code).forEach(checkCommand);
}

function checkUnit(code: string): void {
  const lines = code.replaceAll('\\\n', ' ').match(/(?<=^ExecStart=).*/gm) ?? [];
  if (!lines.flatMap(commandsOf).filter(checkCommand).length) throw new Error('no ExecStart runs tunnelpool');
  if (!systemdAnalyze) return;
  const unit = join(tempDir(), 'block.service');
  // systemd looks for each program, and this machine need not have them.
  writeFileSync(unit, code.replace(/^(Exec\w+=)\S+/gm, '$1/bin/sh'));
  const { status, stderr } = spawnSync(systemdAnalyze, ['verify', '--man=no', unit], { encoding: 'utf8' });
  // A misspelt setting is only a warning to it, and it also warns of the machine's own units.
  if (status !== 0 || stderr.includes(basename(unit))) throw new Error(stderr);
}

function checkYaml(code: string): void {
  const [error] = parseAllDocuments(code).flatMap(({ errors }) => errors);
  if (error) throw error;
}

const TYPED = ['ts', 'js'];
const CHECKS = new Map<string, (code: string) => unknown>([
  ['sh', checkScript],
  ['ini', checkUnit],
  ['json', JSON.parse],
  ['yaml', checkYaml],
  // For output and diagrams.
  ['text', () => undefined],
]);

function problemsOf({ language, code }: Block): string[] {
  const check = CHECKS.get(language);
  if (!check) return [`the language is "${language}". Use one of ${[...TYPED, ...CHECKS.keys()].join(', ')}`];
  try {
    check(code);
    return [];
  } catch (error) {
    return [(error as Error).message.trim()];
  }
}

/** A first line such as `// pool.ts` names the file, so that other blocks of its page can import it. */
function fileNameOf({ line, language, code }: Block): string {
  const name = /^\/\/ ([\w.-]+)\.[cm]?[jt]s\n/.exec(code)?.[1] ?? `block-${line}`;
  const isCommonJs = language === 'js' && /\brequire\(|\bmodule\.exports\b/.test(code);
  return `${name}.${isCommonJs ? 'cjs' : language}`;
}

/** One program for all blocks, since loading the libraries' types takes most of the time. */
function typeProblems(blocks: Block[], folder: string): [Block, string][] {
  const files = new Map<string, Block>();
  for (const block of blocks) {
    const path = join(folder, block.page, fileNameOf(block));
    if (files.has(path)) throw new Error(`${block.page} has two blocks named ${basename(path)}`);
    mkdirSync(join(folder, block.page), { recursive: true });
    writeFileSync(path, block.code);
    files.set(path, block);
  }
  const given = join(import.meta.dirname, 'given.d.ts');
  const program = ts.createProgram([given, ...files.keys()], {
    strict: true,
    allowJs: true,
    checkJs: true,
    noEmit: true,
    module: ts.ModuleKind.NodeNext,
    moduleDetection: ts.ModuleDetectionKind.Force,
    target: ts.ScriptTarget.ES2023,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
    typeRoots: [join(root, 'node_modules/@types')],
  });
  const errorsIn = (path: string): string[] => {
    const file = program.getSourceFile(path);
    return [...program.getSyntacticDiagnostics(file), ...program.getSemanticDiagnostics(file)].map(
      ({ messageText }) => ts.flattenDiagnosticMessageText(messageText, '\n'),
    );
  };
  // A name that does not resolve would be `any`, and would let every use of it pass.
  if (errorsIn(given).length > 0) throw new Error(`${given}: ${errorsIn(given).join('\n')}`);
  return [...files].flatMap(([path, block]) => errorsIn(path).map((text): [Block, string] => [block, text]));
}

/** Each problem, after the page and line of its block. */
export function checkBlocks(blocks: Block[]): string[] {
  const isTyped = ({ language }: Block): boolean => TYPED.includes(language);
  // In the checkout, `tunnelpool` is the built package, and the development dependencies are in reach.
  mkdirSync(join(root, '.cache'), { recursive: true });
  const folder = mkdtempSync(join(root, '.cache/docs-'));
  try {
    return [
      ...typeProblems(blocks.filter(isTyped), folder),
      ...blocks
        .filter((block) => !isTyped(block))
        .flatMap((block) => problemsOf(block).map((text): [Block, string] => [block, text])),
    ].map(([{ page, line }, text]) => `${page}:${line}: ${text}`);
  } finally {
    rmSync(folder, { recursive: true });
  }
}
