// The life of a proxy's client, which SOCKS5 and HTTP CONNECT share: greet, check, dial, answer.
import { type Duplex, finished } from 'node:stream';
import { formatAddress } from '../core/address.js';
import { afterWallTime } from '../core/time/clock.js';
import { messageOf, TunnelError } from '../core/errors.js';
import { logger } from '../core/log.js';
import type { Access, Target } from './access.js';
import { dialFailure } from './client-errors.js';
import { Greeting, Refusal } from './greeting.js';
import type { Client } from './listener.js';

const log = logger('proxy');

/** How long a refused client has to read its answer and hang up. */
const LINGER_MS = 2000;

export interface Protocol {
  /** Rejects with a Refusal. */
  greet(greeting: Greeting, admits: Access['admits']): Promise<Target>;
  accepted: Buffer;
  /** The answer to a dial that failed. It is not given the error's text, which may hold a secret. */
  failed(failure: Pick<TunnelError, 'reason' | 'code'>, to: Target): Buffer;
}

function refuse(socket: Duplex, reply: Buffer): void {
  if (socket.destroyed) return;
  // To close with unread bytes sends a reset, which can overtake the answer.
  socket.end(reply).resume();
  finished(
    socket,
    afterWallTime(LINGER_MS, () => socket.destroy()),
  );
}

export async function serveClient(client: Client, protocol: Protocol, access: Access): Promise<void> {
  const { socket } = client;
  const greeting = new Greeting(socket, client.signal);
  let to: Target | undefined;
  try {
    to = await protocol.greet(greeting, access.admits).finally(() => greeting.end());
    if (!access.allows(to)) {
      const error = new TunnelError('target-prohibited', `this proxy does not allow ${formatAddress(to)}`);
      client.report(error);
      throw error;
    }
    await client.connectTo(to, protocol.accepted);
  } catch (error) {
    log(`refused a client: ${messageOf(error)}`);
    const reply = to ? protocol.failed(dialFailure(to, error), to) : error instanceof Refusal && error.reply;
    if (!reply) throw error;
    // A check that the port is open connects, and leaves without a word.
    if (error instanceof Refusal && (socket.bytesRead || socket.readable)) {
      client.report(new TunnelError(error.reason, `refused a client: ${error.message}`));
    }
    refuse(socket, reply);
  }
}
