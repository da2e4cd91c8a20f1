// Finds what a program written against one API report would miss in another.
// It walks the two from their exports, and knows at each type who makes the value. What the caller makes may
// widen, and may gain nothing that is required. What the library makes may gain members, and may not widen.
import { join } from 'node:path';
import ts from 'typescript';

/** Callers only hand these back, so a new member asks nothing of them. */
const MADE_BY_LIBRARY = ['Listener', 'Remote', 'Tunnel', 'TunnelError', 'TunnelPool', 'TunnelSocket'];
const OTHER = { caller: 'library', library: 'caller' };

/** A report's code as a module, in which only what says `export` is exported. */
function codeOf(report) {
  const [, code] = /^```ts\n([^]*)^```/m.exec(report);
  return `${code.replace(/^(?=abstract |class |const |enum |function |namespace )/gm, 'declare ')}\nexport {};`;
}

/** One program for all reports, since loading Node's types takes most of the time. */
function compile(reports) {
  const pathOf = (index) => join(import.meta.dirname, `report-${index}.d.ts`);
  const code = new Map(reports.map((report, index) => [pathOf(index), codeOf(report)]));
  const options = {
    strict: true,
    module: ts.ModuleKind.NodeNext,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
    typeRoots: [join(import.meta.dirname, '../node_modules/@types')],
  };
  const host = ts.createCompilerHost(options);
  const { readFile } = host;
  host.readFile = (path) => code.get(path) ?? readFile(path);
  const program = ts.createProgram([...code.keys()], options, host);
  const files = [...code.keys()].map((path) => program.getSourceFile(path));
  // A name that does not resolve would be `any`, and would match everything.
  const errors = files.flatMap((file) => ts.getPreEmitDiagnostics(program, file));
  if (errors.length) throw new Error(ts.formatDiagnostics(errors, host));
  return { checker: program.getTypeChecker(), files };
}

/** Each method gives a list of breaks, each starting with its path from the types that it was given. */
class Comparison {
  #checker;
  #files;
  #results = new Map();

  constructor(checker, files) {
    this.#checker = checker;
    this.#files = new Set(files);
  }

  modules(before, after) {
    const checker = this.#checker;
    const exportsOf = (file) => checker.getExportsOfModule(checker.getSymbolAtLocation(file));
    const resolved = (symbol) =>
      symbol.flags & ts.SymbolFlags.Alias ? checker.getAliasedSymbol(symbol) : symbol;
    const present = new Map(exportsOf(after).map((symbol) => [symbol.name, resolved(symbol)]));
    return exportsOf(before).flatMap((symbol) =>
      under(symbol.name, this.#exports(resolved(symbol), present.get(symbol.name))),
    );
  }

  #exports(old, now) {
    const checker = this.#checker;
    const { Value, Type } = ts.SymbolFlags;
    if (!now || [Value, Type].some((kind) => old.flags & kind && !(now.flags & kind))) return [': is gone'];
    if (old.flags & Value)
      return this.#types(checker.getTypeOfSymbol(old), checker.getTypeOfSymbol(now), 'library');
    // Who makes a type shows where a function uses it. Here it has to hold for one side at least.
    const types = [old, now].map((symbol) => checker.getDeclaredTypeOfSymbol(symbol));
    return this.#types(...types, 'library').length ? this.#types(...types, 'caller') : [];
  }

  #types(old, now, maker) {
    if (old === now) return [];
    // The caller still chooses which of several such values to hand back, so a union is judged member by member.
    if (!now.isUnion() && MADE_BY_LIBRARY.includes(old.symbol?.name) && this.#isOurs(old.symbol))
      maker = 'library';
    const key = `${old.id} ${now.id} ${maker}`;
    if (!this.#results.has(key)) {
      // A type that contains itself is taken to hold while it is being compared.
      this.#results.set(key, []);
      this.#results.set(key, this.#compare(old, now, maker));
    }
    return this.#results.get(key);
  }

  #compare(old, now, maker) {
    const checker = this.#checker;
    const both = (test) => test(old) && test(now);
    if (now.flags & (ts.TypeFlags.Any | ts.TypeFlags.Unknown))
      return maker === 'caller' ? [] : this.#changed(old, now);
    if (both((type) => type.flags & ts.TypeFlags.IndexedAccess))
      return this.#types(old.objectType, now.objectType, maker);
    if (old.isTypeParameter() || now.isTypeParameter()) {
      const bound = (type) =>
        type.isTypeParameter() ? (checker.getBaseConstraintOfType(type) ?? checker.getUnknownType()) : type;
      return this.#types(bound(old), bound(now), maker);
    }
    if (old.isUnion() || now.isUnion()) return this.#unions(old, now, maker);
    if (both((type) => this.#hasShape(type))) return this.#shapes(old, now, maker);

    // What is left is a primitive, or a type of the platform such as Promise<T>.
    const [given, taken] = maker === 'caller' ? [old, now] : [now, old];
    const isReadonly = (array) => array.symbol.name === 'ReadonlyArray';
    const areArrays = both((type) => checker.isArrayType(type)) && (isReadonly(taken) || !isReadonly(given));
    if (areArrays || (old.target && old.target === now.target)) {
      const [olds, nows] = [old, now].map((type) => checker.getTypeArguments(type));
      return olds.flatMap((type, index) => (nows[index] ? this.#types(type, nows[index], maker) : []));
    }
    return checker.isTypeAssignableTo(given, taken) ? [] : this.#changed(old, now);
  }

  #unions(old, now, maker) {
    const [olds, nows] = [old, now].map((type) => (type.isUnion() ? type.types : [type]));
    const holds = (a, b) => this.#types(a, b, maker).length === 0;
    const lost = olds.filter((a) => !nows.some((b) => holds(a, b)));
    const gained = nows.filter((b) => !olds.some((a) => holds(a, b)));
    if (lost.length === 1 && gained.length === 1) return this.#types(lost[0], gained[0], maker);
    return [
      ...lost.map((type) => `: no longer includes ${this.#text(type)}`),
      ...(maker === 'library' ? gained.map((type) => `: may now be ${this.#text(type)}`) : []),
    ];
  }

  #shapes(old, now, maker) {
    const checker = this.#checker;
    const [olds, nows] = [old, now].map(
      (type) => new Map(checker.getPropertiesOfType(type).map((member) => [member.escapedName, member])),
    );
    const demanded = [...nows].filter(
      ([name, member]) => maker === 'caller' && !olds.has(name) && !isOptional(member),
    );
    return [
      ...[...olds].flatMap(([name, member]) =>
        under(`.${member.name}`, this.#members(member, nows.get(name), maker)),
      ),
      ...demanded.map(([, member]) => `.${member.name}: is new and required`),
      ...checker.getIndexInfosOfType(old).flatMap(({ keyType, type }) => {
        const match = checker.getIndexInfosOfType(now).find((info) => info.keyType === keyType);
        return under('[]', match ? this.#types(type, match.type, maker) : [': is gone']);
      }),
      ...[ts.SignatureKind.Call, ts.SignatureKind.Construct].flatMap((kind) =>
        this.#overloads(...[old, now].map((type) => checker.getSignaturesOfType(type, kind)), maker),
      ),
    ];
  }

  #members(old, now, maker) {
    if (!now) return [': is gone'];
    const isInherited = old.valueDeclaration && !this.#isOurs(old);
    if (isInherited && old.valueDeclaration === now.valueDeclaration) return [];
    if (isOptional(old) && !isOptional(now)) return [': is no longer optional'];
    if (maker === 'library' && isReadonly(now) && !isReadonly(old)) return [': is now read-only'];
    return this.#types(this.#checker.getTypeOfSymbol(old), this.#checker.getTypeOfSymbol(now), maker);
  }

  /** Each old signature needs a new one that stands in for it. */
  #overloads(olds, nows, maker) {
    return olds.flatMap((old) => {
      const tries = nows.map((now) => this.#signatures(old, now, maker));
      return tries.sort((a, b) => a.length - b.length)[0] ?? ['(): is gone'];
    });
  }

  #signatures(old, now, maker) {
    const typeOf = (symbol) => this.#checker.getTypeOfSymbol(symbol);
    const required = ({ parameters }) =>
      parameters.filter(({ valueDeclaration: node }) => !node.questionToken && !node.dotDotDotToken).length;
    return [
      ...(maker === 'library' && required(now) > required(old) ? ['(): requires more arguments'] : []),
      ...old.parameters.flatMap((parameter, index) => {
        const match = now.parameters[index];
        const breaks = match ? this.#types(typeOf(parameter), typeOf(match), OTHER[maker]) : [': is gone'];
        return under(`(${parameter.name})`, breaks);
      }),
      ...under('()', this.#types(old.getReturnType(), now.getReturnType(), maker)),
    ];
  }

  #isOurs(symbol) {
    return symbol?.declarations?.some((node) => this.#files.has(node.getSourceFile())) ?? false;
  }

  /** Whether it is known by its members, and not by a name of the platform's. */
  #hasShape(type) {
    if (type.isIntersection()) return true;
    const isObject = type.flags & ts.TypeFlags.Object;
    return isObject && (type.objectFlags & ts.ObjectFlags.Mapped || this.#isOurs(type.symbol));
  }

  #changed(old, now) {
    return [`: was ${this.#text(old)}, and is ${this.#text(now)}`];
  }

  #text(type) {
    return this.#checker.typeToString(type);
  }
}

const under = (path, breaks) => breaks.map((text) => path + text);
const isOptional = (symbol) => Boolean(symbol.flags & ts.SymbolFlags.Optional);

function isReadonly({ flags, valueDeclaration: node }) {
  if (flags & ts.SymbolFlags.GetAccessor) return !(flags & ts.SymbolFlags.SetAccessor);
  return Boolean(node && ts.getCombinedModifierFlags(node) & ts.ModifierFlags.Readonly);
}

/** For each `[before, after]` pair of API Extractor's reports, what is gone or narrowed, shortest path first. */
export function breaksIn(pairs) {
  const reports = [...new Set(pairs.flat())];
  const { checker, files } = compile(reports);
  return pairs.map((pair) => {
    const [before, after] = pair.map((report) => files[reports.indexOf(report)]);
    const breaks = new Comparison(checker, files).modules(before, after);
    return [...new Set(breaks)].sort((a, b) => a.length - b.length);
  });
}
