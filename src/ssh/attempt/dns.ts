// Resolves a host's name. The deadline is the attempt's: this ends when its signal aborts.
import { isPromise } from 'node:util/types';
import { lookup as systemLookup, type LookupAddress } from 'node:dns';
import { isIP, type LookupFunction } from 'node:net';
import { orAbort } from '../../core/time/deadline.js';

/** The system's resolver gives up by itself. A caller's own may never answer, and must not bar a host for good. */
const CUSTOM_LOOKUP_SHARED_MS = 60_000;

/** The codes of a lookup that was answered, but with no address. */
export const NO_SUCH_NAME: readonly unknown[] = ['ENOTFOUND', 'ENODATA', 'EBADNAME'];
/** The codes of a lookup that the name server failed or refused. */
export const SERVER_FAILED: readonly unknown[] = ['EAI_AGAIN', 'EAI_FAIL', 'ESERVFAIL', 'EREFUSED'];

type Lookups = Map<string, { startedAt: number; found: Promise<string[]> }>;
/** A lookup cannot be cancelled and holds a thread, so all who want one name share the one in flight. */
const inFlight = new WeakMap<object, Lookups>();

function ask(
  lookup: (...args: Parameters<LookupFunction>) => unknown,
  hostname: string,
  family: number,
): Promise<string[]> {
  return new Promise((resolve, reject) => {
    const options = { all: true, ...(family !== 0 && { family }) };
    const returned = lookup(hostname, options, (error, found: string | LookupAddress[] | undefined) => {
      const all = Array.isArray(found) ? found.map(({ address }) => address) : [found ?? ''];
      const addresses = all.filter((address) => isIP(address) !== 0);
      if (!error && addresses.length > 0) resolve(addresses);
      else reject(error ?? Object.assign(new Error('the lookup gave no address'), { code: 'ENOTFOUND' }));
    });
    if (isPromise(returned)) returned.catch(reject);
  });
}

/** `family` is 4 or 6, or 0 for both. */
export async function resolveName(
  hostname: string,
  family: number,
  custom: LookupFunction | undefined,
  signal: AbortSignal,
): Promise<string[]> {
  if (isIP(hostname)) return [hostname];
  signal.throwIfAborted();
  const lookup = custom ?? systemLookup;
  const lookups = inFlight.get(lookup) ?? (new Map() as Lookups);
  inFlight.set(lookup, lookups);
  const query = `${family} ${hostname}`;
  let running = lookups.get(query);
  if (!running || (custom && performance.now() - running.startedAt > CUSTOM_LOOKUP_SHARED_MS)) {
    const found = ask(lookup, hostname, family);
    const forget = (): boolean => lookups.get(query)?.found === found && lookups.delete(query);
    found.then(forget, forget);
    lookups.set(query, (running = { startedAt: performance.now(), found }));
  }
  return orAbort(running.found, signal);
}
