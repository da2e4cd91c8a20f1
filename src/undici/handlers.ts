// undici has had two kinds of handler. Version 8 takes only the newer, while the fetch of Node 20 to 24 brings the older.
import type { IncomingHttpHeaders } from 'node:http';
import type { Duplex } from 'node:stream';
import type { Dispatcher } from 'undici';

export type Controller = Dispatcher.DispatchController;

/** The newer kind, with the hooks that undici's types leave out. */
export interface Handler extends Pick<
  Dispatcher.DispatchHandler,
  | 'onRequestStart'
  | 'onRequestUpgrade'
  | 'onResponseStart'
  | 'onResponseData'
  | 'onResponseEnd'
  | 'onResponseError'
> {
  onResponseStarted?(): void;
  onBodySent?(...chunk: unknown[]): void;
  onRequestSent?(): void;
}

interface OlderHandler extends Handler {
  onConnect?(abort: (reason: Error) => void, context: unknown): void;
  onUpgrade?(status: number, headers: Buffer[], socket: Duplex): void;
  onHeaders?(status: number, headers: Buffer[], resume: () => void, statusText: string): unknown;
  onData?(chunk: Buffer): unknown;
  onComplete?(trailers: Buffer[]): void;
  onError?(error: Error): void;
}

/** Names and values in turn. undici has them as they came, but not in every version, nor for HTTP/2. */
function listOf(raw: unknown, parsed: IncomingHttpHeaders): Buffer[] {
  if (Array.isArray(raw)) return raw as Buffer[];
  return Object.entries(parsed)
    .filter(([name]) => !name.startsWith(':'))
    .flatMap(([name, values = []]) => [values].flat().flatMap((value) => [name, value]))
    .map((text) => Buffer.from(text, 'latin1'));
}

export function newerHandler(given: object): Handler {
  const handler = given as OlderHandler;
  if (handler.onRequestStart) return handler;
  return {
    onRequestStart: (controller, context) => handler.onConnect?.((why) => controller.abort(why), context),
    onBodySent: (...chunk) => handler.onBodySent?.(...chunk),
    onRequestSent: () => handler.onRequestSent?.(),
    onRequestUpgrade: ({ rawHeaders }, status, headers, socket) =>
      handler.onUpgrade?.(status, listOf(rawHeaders, headers), socket),
    onResponseStarted: () => handler.onResponseStarted?.(),
    onResponseStart(controller, status, headers, statusText = '') {
      const list = listOf(controller.rawHeaders, headers);
      const wanted = handler.onHeaders?.(status, list, () => controller.resume(), statusText);
      // fetch returns false for a 1xx, and never resumes.
      if (wanted === false && status >= 200) controller.pause();
    },
    onResponseData(controller, chunk) {
      if (handler.onData?.(chunk) === false) controller.pause();
    },
    onResponseEnd: ({ rawTrailers }, trailers) => handler.onComplete?.(listOf(rawTrailers, trailers)),
    onResponseError: (_, error) => handler.onError?.(error),
  };
}
