// What lies under a TunnelSocket: an SSH channel, or the stream of another dialer.

/** What a socket is told of its tunnel: that it will be closed, or has stopped answering. The second may come again. */
export type TunnelNews = 'draining' | 'silent';

export interface ByteSink {
  /** Returns whether it wants more. If not, it calls `resume` once it does. */
  data(chunk: Buffer): boolean;
  /** The real end, after every byte. */
  eof(): void;
  /** Part of the pending write has been sent. */
  progress(): void;
  /** How many bytes its owner has written in all, whether they are sent or not. */
  writtenBytes(): number;
  /** What was written is cut, but what is left to read is whole. */
  failAfterEnd(error: Error): void;
  /** The stream is cut, or a write cannot be delivered. A pending write is never completed. */
  fail(error: Error): void;
  news(news: TunnelNews): void;
}

export interface ByteStream {
  /** The name of the host that carries it. */
  readonly via: string | undefined;
  readonly draining: boolean;
  attach(sink: ByteSink): void;
  /** One at a time. */
  write(chunk: Buffer, done: () => void): void;
  end(done: () => void): void;
  resume(): void;
  /** Whether what carries it still answers. It may have to ask first. */
  confirmAlive(): boolean | Promise<boolean>;
  /** Whether a drain waits for it. */
  setRef(ref: boolean): void;
  /** If it is `abandoned`, nobody wants what was written, and a drain neither waits for that nor reports its loss. */
  close(abandoned: boolean): void;
}

/** Small writes are joined up to this size, so that they share a packet. */
const JOIN_BYTES = 16 * 1024;

/** Writes chunks in order. A large one is not copied: a thousand sockets may be queueing the same buffer. */
export function writeAll(stream: ByteStream, chunks: Buffer[], progress: () => void, done: () => void): void {
  let at = 0;
  const writeNext = (): void => {
    const from = at;
    let bytes = chunks[at++]?.length ?? 0;
    for (let next; (next = chunks[at]) && bytes + next.length <= JOIN_BYTES; at++) bytes += next.length;
    const only = at - from === 1 ? chunks[from] : undefined;
    const written = (): void => {
      progress();
      writeNext();
    };
    stream.write(only ?? Buffer.concat(chunks.slice(from, at), bytes), at < chunks.length ? written : done);
  };
  writeNext();
}
