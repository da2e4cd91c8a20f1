// Both ends of the uses that keep a socket: exchanges as a database driver makes them, and HTTP with keep-alive.
import { get } from 'node:http';
import type { Agent, IncomingMessage } from 'node:http';
import type { Duplex } from 'node:stream';
import type { Listening } from '../../test/fixtures/listen.js';
import { seededChunks, seededStream, startHttp } from '../../test/fixtures/targets.js';
import { LOOPBACK } from '../rig/sockets.js';
import { Overdue, within } from '../rig/time.js';
import { endingOf, headOf, PATIENCE_MS, receive } from './streams.js';
import type { Ending, Order } from './streams.js';

/** A socket to an echo that its target never ends, so that any end without an error is a silent cut. */
export class KeptSocket {
  readonly #socket: Duplex;
  /** What has been sent, and has not come back. */
  #owed: Buffer = Buffer.alloc(0);
  /** It may come between exchanges, and then the next one reports it. */
  #failure: Ending | undefined;
  #settle: ((ending: Ending) => void) | undefined;

  constructor(socket: Duplex) {
    this.#socket = socket;
    socket.on('data', (chunk: Buffer) => this.#check(chunk));
    socket.on('error', (error) => this.#fail(endingOf(error)));
    for (const event of ['end', 'close']) socket.on(event, () => this.#fail('silently short'));
    socket.write(headOf({ kind: 'echo', bytes: 0, seed: 0 }));
  }

  /** Sends the bytes of this seed, and waits until just those are back. */
  async exchange({ bytes, seed }: Pick<Order, 'bytes' | 'seed'>): Promise<Ending> {
    if (this.#failure) return this.#failure;
    const watchdog = setTimeout(() => this.#fail('hung'), PATIENCE_MS);
    const ending = new Promise<Ending>((resolve) => (this.#settle = resolve));
    this.#owed = Buffer.concat([...seededChunks(bytes, seed)]);
    this.#socket.write(Buffer.from(this.#owed));
    return ending.finally(() => clearTimeout(watchdog));
  }

  /** Gives what went wrong since the last exchange, if anything. */
  close(): Ending | undefined {
    const failure = this.#failure;
    this.#socket.destroy();
    return failure;
  }

  #check(chunk: Buffer): void {
    if (!chunk.equals(this.#owed.subarray(0, chunk.length))) this.#fail('wrong');
    this.#owed = this.#owed.subarray(chunk.length);
    if (this.#owed.length === 0) this.#settle?.('whole');
  }

  #fail(ending: Ending): void {
    this.#failure ??= ending;
    this.#settle?.(this.#failure);
  }
}

/** Answers `/<bytes>/<seed>`, and never closes an idle socket. */
export async function startWebTarget(): Promise<Listening> {
  const web = await startHttp((request, response) => {
    const [, bytes = 0, seed] = (request.url ?? '').split('/').map(Number);
    seededStream(bytes, seed).pipe(response);
  });
  Object.assign(web.server, { keepAliveTimeout: 0, headersTimeout: 0, requestTimeout: 0 });
  return web;
}

export function httpRequest(
  agent: Agent,
  port: number,
  order: Order,
  onNewSocket: (socket: Duplex) => void,
): Promise<Ending> {
  const request = get({ host: LOOPBACK, port, agent, path: `/${order.bytes}/${order.seed}` });
  const answered = new Promise<{ ending: Promise<Ending> }>((resolve, reject) => {
    request.on('error', reject);
    request.on('socket', (socket) => request.reusedSocket || onNewSocket(socket));
    request.on('response', (response: IncomingMessage) => resolve({ ending: receive(response, order) }));
  });
  return within(PATIENCE_MS, 'a request', answered).then(
    ({ ending }) => ending,
    (error: unknown) => {
      request.destroy();
      return error instanceof Overdue ? 'hung' : endingOf(error);
    },
  );
}
