// Resolves a stranger's name. Node runs only two `dns.lookup` calls at once and cannot cancel them, so two names that
// hang would hold up every other. A Resolver needs no thread, but it knows only DNS, so the rest is done here.
import dns from 'node:dns';
import { readFile } from 'node:fs/promises';
import { isIP } from 'node:net';
import { domainToASCII } from 'node:url';
import { onAbort } from '../../core/abort.js';
import { canonicalHost } from '../../core/address.js';
import { asError, codeOf } from '../../core/errors.js';
import { isHostLocal, withDottedIPv4 } from '../../core/ip-address.js';
import { NO_SUCH_NAME } from './dns.js';

const HOSTS_FILE =
  process.platform === 'win32' ? `${process.env.SystemRoot}\\System32\\drivers\\etc\\hosts` : '/etc/hosts';
/** Some name servers never answer a query for IPv6. This is how long IPv4 addresses wait for one. */
const IPV6_WAIT_MS = 250;

/** The addresses that need no DNS: a number, a name in the hosts file, or `localhost` (RFC 6761). */
async function localAddressesOf(name: string): Promise<string[]> {
  const address = withDottedIPv4(name);
  if (isIP(address)) return [address];
  const text = await readFile(HOSTS_FILE, 'latin1').catch(() => '');
  const lines = text
    .toLowerCase()
    .split('\n')
    .filter((line) => line.includes(name));
  const listed = lines.flatMap((line) => {
    const [first = '', ...names] = line.replace(/#.*/, '').trim().split(/\s+/);
    return names.includes(name) && isIP(first) ? first : [];
  });
  if (listed.length > 0) return [...new Set(listed)];
  return isHostLocal({ host: name, port: 0 }) ? ['127.0.0.1', '::1'] : [];
}

/** `family` is 4 or 6, or 0 for both. The deadline is the attempt's: the queries end when its signal aborts. */
export async function queryName(hostname: string, family: number, signal: AbortSignal): Promise<string[]> {
  if (isIP(hostname)) return [hostname];
  const name = canonicalHost(domainToASCII(hostname) || hostname);
  const local = (await localAddressesOf(name)).filter((address) => [0, isIP(address)].includes(family));
  if (local.length > 0) return local;
  signal.throwIfAborted();

  // `cancel` ends all of a resolver's queries, so each name has its own. It asks whom `dns.setServers` has named.
  const resolver = new dns.promises.Resolver();
  const servers = dns.promises.getServers();
  // That list lacks the zone of a link-local server, so it must not replace the system's own for nothing.
  if (servers.join() !== resolver.getServers().join()) resolver.setServers(servers);
  const unwatch = onAbort(signal, () => resolver.cancel());
  const errors: Error[] = [];
  const orNone = (query: Promise<string[]>): Promise<string[]> =>
    query.catch((error: unknown) => {
      errors.push(asError(error));
      return [];
    });
  const ipv6 = family === 4 ? [] : orNone(resolver.resolve6(name));
  const ipv4 = family === 6 ? [] : await orNone(resolver.resolve4(name));
  const timer = ipv4.length > 0 ? setTimeout(() => resolver.cancel(), IPV6_WAIT_MS) : undefined;
  const found = [...ipv4, ...(await ipv6)];
  clearTimeout(timer);
  unwatch();
  if (found.length > 0) return found;

  // These are the codes of `dns.lookup`. A Resolver's ECONNREFUSED would read as the host's own refusal.
  const cause = errors.find((error) => !NO_SUCH_NAME.includes(codeOf(error)));
  const message = cause?.message ?? `DNS has no address for ${name}`;
  throw Object.assign(new Error(message, { cause }), { code: cause ? 'EAI_AGAIN' : 'ENOTFOUND' });
}
