// Resolves a host's name. The deadline is the attempt's: this ends when its signal aborts.
import { isPromise } from 'node:util/types';
import { lookup as systemLookup, type LookupAddress } from 'node:dns';
import { isIP, type LookupFunction } from 'node:net';
import { boundedWait } from '../../core/time/deadline.js';
import { asError } from '../../core/errors.js';

/** The system's resolver gives up by itself. A caller's own may never answer, and must not bar a host for good. */
const CUSTOM_LOOKUP_SHARED_MS = 60_000;

/** The codes of a lookup that was answered, but with no address. */
export const NO_SUCH_NAME: readonly unknown[] = ['ENOTFOUND', 'ENODATA', 'EBADNAME'];

type Answer = (result: string[] | Error) => void;
interface Lookup {
  startedAt: number;
  waiting: Set<Answer>;
}
const inFlight = new WeakMap<object, Map<string, Lookup>>();

/** A lookup cannot be cancelled and holds a thread, so all who want one name share the one in flight. */
function joinLookup(
  hostname: string,
  family: number,
  custom: LookupFunction | undefined,
  answer: Answer,
): () => void {
  const lookup = custom ?? systemLookup;
  const lookups = inFlight.get(lookup) ?? new Map<string, Lookup>();
  inFlight.set(lookup, lookups);
  const query = `${family} ${hostname}`;
  const running = lookups.get(query);
  if (running && !(custom && performance.now() - running.startedAt > CUSTOM_LOOKUP_SHARED_MS)) {
    running.waiting.add(answer);
    return () => running.waiting.delete(answer);
  }

  const started: Lookup = { startedAt: performance.now(), waiting: new Set([answer]) };
  lookups.set(query, started);
  const finish: Answer = (result) => {
    if (lookups.get(query) === started) lookups.delete(query);
    for (const each of started.waiting) each(result);
  };
  try {
    const returned = (lookup as (...args: Parameters<LookupFunction>) => unknown)(
      hostname,
      { all: true, ...(family !== 0 && { family }) },
      (error, found: string | LookupAddress[] | undefined) => {
        const all = Array.isArray(found) ? found.map(({ address }) => address) : [found ?? ''];
        const addresses = all.filter((address) => isIP(address) !== 0);
        const none = (): Error =>
          Object.assign(new Error('the lookup gave no address'), { code: 'ENOTFOUND' });
        finish(error ?? (addresses.length > 0 ? addresses : none()));
      },
    );
    if (isPromise(returned)) returned.catch((error: unknown) => finish(asError(error)));
  } catch (error) {
    finish(asError(error));
  }
  return () => started.waiting.delete(answer);
}

/** `family` is 4 or 6, or 0 for both. */
export function resolveName(
  hostname: string,
  family: number,
  lookup: LookupFunction | undefined,
  signal: AbortSignal,
): Promise<string[]> {
  if (isIP(hostname)) return Promise.resolve([hostname]);
  return boundedWait({
    signal,
    start: (resolve, reject) =>
      joinLookup(hostname, family, lookup, (result) =>
        Array.isArray(result) ? resolve(result) : reject(result),
      ),
  });
}
