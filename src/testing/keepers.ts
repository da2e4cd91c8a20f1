// Plays the part of keeper.py in this process, so that `resume` works on a host that runs no command.
import type { Duplex } from 'node:stream';
import type { ServerChannel } from 'ssh2';
import { ignore } from '../core/callback.js';
import { backgroundTimer, type Cancel } from '../core/time/clock.js';
import { KEEPER_SOURCE } from '../resume/keeper-source.js';
import { ResumableStream } from '../resume/stream.js';

/** The client sends the keeper's source, which is skipped, and then a line of orders. */
const SOURCE_BYTES = Buffer.byteLength(KEEPER_SOURCE);
const MAX_ORDERS_BYTES = 1024;
/** A name, the carrier's number, the count of bytes received, and `forMs`. */
const ORDERS = /^(\S+) (\d{1,15}) (\d{1,15}) (\d{1,10}) /;

interface Keeper {
  stream: ResumableStream;
  /** Of the latest carrier. */
  number: number;
  carrier?: ServerChannel;
  cancelExpiry?: Cancel;
}

export class Keepers {
  readonly #keepers = new Map<string, Keeper>();
  readonly #serveSsh: (stream: Duplex) => void;

  constructor(serveSsh: (stream: Duplex) => void) {
    this.#serveSsh = serveSsh;
  }

  /** `channel` is the session of the keeper's command, on `connection`. */
  serve(channel: ServerChannel, connection: Duplex): void {
    let input = Buffer.alloc(0);
    const readOrders = (chunk: Buffer): void => {
      input = Buffer.concat([input, chunk]);
      const end = input.indexOf('\n', SOURCE_BYTES);
      if (end < 0 && input.length < SOURCE_BYTES + MAX_ORDERS_BYTES) return;
      channel.off('data', readOrders);
      const [, name, ...numbers] = ORDERS.exec(input.toString('latin1', SOURCE_BYTES, end)) ?? [];
      const [number = 0, received = 0, forMs = 0] = numbers.map(Number);
      if (name === undefined || connection.destroyed) {
        channel.end();
        return;
      }
      const keeper = this.#keepers.get(name) ?? (number === 1 ? this.#start(name) : undefined);
      // The answer's folder and machine mean nothing to the client.
      channel.write(`${name}:${keeper ? 'ready' : 'gone'}:00:00\n`);
      if (!keeper || number <= keeper.number) {
        channel.end();
        return;
      }
      keeper.number = number;
      carry(keeper, channel, received, forMs)(input.subarray(end + 1));
    };
    channel.on('data', readOrders);
  }

  close(): void {
    for (const { stream } of this.#keepers.values()) stream.destroy();
  }

  #start(name: string): Keeper {
    const stream = new ResumableStream();
    const keeper: Keeper = { stream, number: 0 };
    this.#keepers.set(name, keeper);
    stream.on('error', ignore).on('end', () => stream.destroy());
    stream.on('close', () => {
      this.#keepers.delete(name);
      keeper.cancelExpiry?.();
      keeper.carrier?.end();
    });
    this.#serveSsh(stream);
    return keeper;
  }
}

/** Makes `channel` the carrier, in place of any other. Returns what takes the bytes that were read with its orders. */
function carry(
  keeper: Keeper,
  channel: ServerChannel,
  received: number,
  forMs: number,
): (chunk: Buffer) => void {
  const { stream } = keeper;
  keeper.cancelExpiry?.();
  keeper.carrier?.close();
  keeper.carrier = channel;
  const take = stream.attach({
    write: (frame, done) => {
      if (channel.writable) channel.write(frame, done);
    },
    consumed: ignore,
  });
  // A stream waits for a first frame to say where to go on from. To a keeper, the orders say that.
  const firstFrame = Buffer.alloc(12);
  firstFrame.writeBigUInt64BE(BigInt(received));
  take(firstFrame);
  stream.acknowledge();
  channel.on('data', take).on('end', () => {
    if (keeper.carrier !== channel || stream.destroyed) return;
    stream.detach();
    keeper.cancelExpiry = backgroundTimer(forMs, () => stream.destroy());
  });
  return take;
}
