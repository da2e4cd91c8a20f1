// The arguments of -L, -R and -D, read as ssh reads them.
import { checkHostname, checkTargetHost, formatAddress, type Endpoint } from '../../core/address.js';
import { UsageError } from './usage-error.js';

/** With no host the default applies, and `*` is every interface. */
export type Bind = { host?: string; port: number } | { path: string };

export interface Forward {
  /** As the user wrote it, such as `-L 5432:db:5432`. */
  label: string;
  side: 'local' | 'remote';
  listen: Bind;
  to: Endpoint | 'socks' | 'http-connect';
}

export type ForwardFlag = '-L' | '-R' | '-D';

const SHAPES = {
  '-L': '[addr:]port:host:port, where either side may be the path of a unix socket',
  '-R': '[addr:]port:host:port, where either side may be the path of a unix socket, or [addr:]port for SOCKS',
  '-D': '[addr:]port',
};

/** Colons divide fields, except in brackets or after a backslash. */
function fieldsOf(label: string, spec: string): string[] {
  const text = spec.trim().replace(/\$\{([^}]*)\}/g, (_, name: string) => {
    const value = process.env[name];
    if (value === undefined) throw new UsageError(`${label}: \${${name}} is not set`);
    return value;
  });
  const field = /(?:\[([^\]]*)\]|(?!\[)((?:\\.|[^:\\])*))(:|$)/y;
  const fields: string[] = [];
  for (;;) {
    const match = field.exec(text);
    if (!match) throw new UsageError(`${label}: a bracket or a backslash is left open`);
    fields.push(match[1] ?? (match[2] ?? '').replace(/\\(.)/g, '$1'));
    if (match[3] === '') return fields;
  }
}

const isPath = (field: string | undefined): field is string => field?.includes('/') ?? false;

export function portOf(label: string, field: string, min: number): number {
  if (/^\d{1,5}$/.test(field.trim()) && Number(field) >= min && Number(field) <= 65535) return Number(field);
  throw new UsageError(`${label}: "${field}" is not a port from ${min} to 65535`);
}

function bindOf(label: string, fields: string[]): Bind | undefined {
  const [first, second] = fields;
  if (first === undefined || fields.length > 2) return undefined;
  if (second === undefined) return isPath(first) ? { path: first } : { port: portOf(label, first, 0) };
  return isPath(first)
    ? undefined
    : { host: first === '' || first === '*' ? '*' : hostOf(label, first), port: portOf(label, second, 0) };
}

function wrongShape(label: string, shape: string, fields: string[]): UsageError {
  const hint = fields.length > 4 || label.includes('::') ? '. An IPv6 address needs brackets' : '';
  return new UsageError(`${label}: expected ${shape}${hint}`);
}

/** `[addr:]port`, or a path. */
export function parseBind(flag: string, spec: string): Bind {
  const label = `${flag} ${spec}`;
  const fields = fieldsOf(label, spec);
  const bind = bindOf(label, fields);
  if (!bind) throw wrongShape(label, '[addr:]port, or the path of a unix socket', fields);
  return bind;
}

/** `host:port`, or a path. */
export function parseTarget(flag: string, spec: string): Endpoint {
  const label = `${flag} ${spec}`;
  const fields = fieldsOf(label, spec);
  const [host, port, ...rest] = fields;
  if (isPath(host) && port === undefined) return { path: host };
  if (!host || host.startsWith('/') || port === undefined || rest.length > 0) {
    throw wrongShape(label, 'host:port, or the path of a unix socket', fields);
  }
  return { host: hostOf(label, host, checkTargetHost), port: portOf(label, port, 1) };
}

/** Catches at the start what would else fail at every dial. */
function hostOf(label: string, field: string, check = checkHostname): string {
  try {
    return check(label, field.trim());
  } catch {
    throw new UsageError(`${label}: "${field}" is not a host name or an IP address`);
  }
}

export function parseForward(flag: ForwardFlag, spec: string, label = `${flag} ${spec}`): Forward {
  const fields = fieldsOf(label, spec);
  const side = flag === '-R' ? 'remote' : 'local';
  const [last = '', beforeLast = ''] = fields.toReversed();
  const toPath = fields.length > 1 && isPath(last);
  const isSocks = !toPath && fields.length <= 2;
  if (isSocks ? flag === '-L' : flag === '-D') throw wrongShape(label, SHAPES[flag], fields);

  const listen = bindOf(label, isSocks ? fields : fields.slice(0, toPath ? -1 : -2));
  if (!listen) throw wrongShape(label, SHAPES[flag], fields);
  if (isSocks) return { label, side, listen, to: 'socks' };
  // Only the SSH host interprets the target of a -L. That of a -R is looked up here.
  const check = side === 'local' ? checkTargetHost : checkHostname;
  const to = toPath
    ? { path: last }
    : { host: hostOf(label, beforeLast, check), port: portOf(label, last, 1) };
  return { label, side, listen, to };
}

/** The forwards among the lines of `ssh -G`. */
export function forwardsOf(settings: ReadonlyMap<string, readonly string[]>): Forward[] {
  const escape = (end: string): string => (isPath(end) ? end.replace(/[\\:[]/g, '\\$&') : end);
  const pairs = (keyword: string): { listen: string; to: string }[] =>
    (settings.get(keyword) ?? []).map((line) => {
      // Paths are not quoted, and may hold spaces.
      const [, listen = line, to = ''] =
        /^(\d+|\[[^\]]*\]:\d+) (.*)$/.exec(line) ?? /^(.*?) (\[.*\]:\d+|\S*\/.*)$/.exec(line) ?? [];
      return { listen, to };
    });
  const parse = (flag: ForwardFlag, keyword: string, ...ends: string[]): Forward =>
    parseForward(flag, ends.map(escape).join(':'), [keyword, ...ends].join(' '));

  const local = pairs('localforward');
  return [
    ...local.map(({ listen, to }) => parse('-L', 'LocalForward', listen, to)),
    ...pairs('remoteforward').map(({ listen, to }) =>
      parse('-R', 'RemoteForward', listen, ...(to === '[socks]:0' ? [] : [to])),
    ),
    // ssh prints a LocalForward to a unix socket a second time, as a DynamicForward.
    ...(settings.get('dynamicforward') ?? [])
      .filter((listen) => !local.some((forward) => forward.listen === listen && isPath(forward.to)))
      .map((listen) => parse('-D', 'DynamicForward', listen)),
  ];
}

/** What a forward does with a connection. */
export function formatPurpose({ to }: Forward): string {
  if (to === 'socks') return 'SOCKS5 proxy';
  return to === 'http-connect' ? 'HTTP CONNECT proxy' : `forward to ${formatAddress(to)}`;
}
