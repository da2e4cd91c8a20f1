// DNS and the TCP connect. Deadlines are the attempt's: these end when its signal aborts.
import { lookup as systemLookup, type LookupAddress } from 'node:dns';
import { connect, isIP, type LookupFunction, type Socket } from 'node:net';
import { onAbort } from '../../core/abort.js';
import { ignore } from '../../core/callback.js';
import { boundedWait } from '../../core/time/deadline.js';
import { asError } from '../../core/errors.js';
import { largeReads } from './large-reads.js';

/** How long one address has before the next is tried beside it (RFC 8305). */
const NEXT_ADDRESS_MS = 250;
/** The system's resolver gives up by itself. A caller's own may never answer, and must not bar a host for good. */
const CUSTOM_LOOKUP_SHARED_MS = 60_000;

type Answer = (result: string[] | Error) => void;
interface Lookup {
  startedAt: number;
  waiting: Set<Answer>;
}
const inFlight = new WeakMap<object, Map<string, Lookup>>();

/** A lookup cannot be cancelled and holds a thread, so all who want one name share the one in flight. */
function joinLookup(hostname: string, custom: LookupFunction | undefined, answer: Answer): () => void {
  const lookup = custom ?? systemLookup;
  const lookups = inFlight.get(lookup) ?? new Map<string, Lookup>();
  inFlight.set(lookup, lookups);
  const running = lookups.get(hostname);
  if (running && !(custom && performance.now() - running.startedAt > CUSTOM_LOOKUP_SHARED_MS)) {
    running.waiting.add(answer);
    return () => running.waiting.delete(answer);
  }

  const started: Lookup = { startedAt: performance.now(), waiting: new Set([answer]) };
  lookups.set(hostname, started);
  const finish: Answer = (result) => {
    if (lookups.get(hostname) === started) lookups.delete(hostname);
    for (const each of started.waiting) each(result);
  };
  try {
    const returned = (lookup as (...args: Parameters<LookupFunction>) => unknown)(
      hostname,
      { all: true },
      (error, found: string | LookupAddress[] | undefined) => {
        const all = Array.isArray(found) ? found.map(({ address }) => address) : [found ?? ''];
        const addresses = all.filter((address) => isIP(address) !== 0);
        const none = (): Error =>
          Object.assign(new Error('the lookup gave no address'), { code: 'ENOTFOUND' });
        finish(error ?? (addresses.length > 0 ? addresses : none()));
      },
    );
    if (returned instanceof Promise) returned.catch((error: unknown) => finish(asError(error)));
  } catch (error) {
    finish(asError(error));
  }
  return () => started.waiting.delete(answer);
}

export function resolveName(
  hostname: string,
  lookup: LookupFunction | undefined,
  signal: AbortSignal,
): Promise<string[]> {
  if (isIP(hostname)) return Promise.resolve([hostname]);
  return boundedWait({
    signal,
    start: (resolve, reject) =>
      joinLookup(hostname, lookup, (result) => (Array.isArray(result) ? resolve(result) : reject(result))),
  });
}

/**
 * Connects to the first address that answers. Node's own selection gives up on an address after 250 ms,
 * which on a long link can be the only one that works. The socket is paused, and destroyed when `signal` aborts.
 */
export function connectTcp(addresses: string[], port: number, signal: AbortSignal): Promise<Socket> {
  const untried = [...addresses];
  const racing = new Set<Socket>();
  let timer: NodeJS.Timeout | undefined;
  let firstError: Error | undefined;

  return boundedWait({
    signal,
    start(resolve, reject) {
      const tryNext = (): void => {
        clearTimeout(timer);
        const host = untried.shift();
        if (host === undefined) return;
        const onread = largeReads((chunk) => socket.emit('data', chunk));
        const socket: Socket = connect({ host, port, noDelay: true, onread }).pause();
        racing.add(socket);
        if (untried.length > 0) timer = setTimeout(tryNext, NEXT_ADDRESS_MS);
        const failed = (error: Error): void => {
          racing.delete(socket);
          firstError ??= error;
          tryNext();
          if (racing.size === 0) reject(firstError);
        };
        socket.once('error', failed).once('connect', () => {
          racing.delete(socket);
          socket.off('error', failed).on('error', ignore);
          onAbort(signal, () => socket.destroy());
          resolve(socket);
        });
      };
      tryNext();
      return () => {
        untried.length = 0;
        clearTimeout(timer);
        for (const socket of racing) socket.destroy();
      };
    },
  });
}
