// What lies under a TunnelSocket: an SSH channel, or the stream of another dialer.

export interface ByteSink {
  /** Returns whether it wants more. If not, it calls `resume` once it does. */
  data(chunk: Buffer): boolean;
  /** The real end, after every byte. */
  eof(): void;
  /** Part of the pending write has been sent. */
  progress(): void;
  /** What was written is cut, but what is left to read is whole. */
  failAfterEnd(error: Error): void;
  /** The stream is cut, or a write cannot be delivered. A pending write is never completed. */
  fail(error: Error): void;
}

export interface ByteStream {
  /** The name of the host that carries it. */
  readonly via: string | undefined;
  attach(sink: ByteSink): void;
  /** One at a time. */
  write(chunk: Buffer, done: () => void): void;
  end(done: () => void): void;
  resume(): void;
  /** Whether a drain waits for it. */
  setRef(ref: boolean): void;
  close(): void;
}
