import { ignore } from '../../core/callback.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import type { ByteStream, ByteSink } from '../../socket/byte-stream.js';
import type { RawChannel, SessionRequests } from '../connection.js';
import { type BulkMeter } from '../flow/bulk-meter.js';
import type { SendScheduler, Upload } from '../flow/send-scheduler.js';
import { type WindowLease } from '../flow/window-budget.js';
import type { HostSettings } from '../settings.js';
import type { SilenceDetector } from '../silence.js';
import type { PoolResources } from '../resources.js';
import type { WindowNudge } from '../flow/host-delay.js';
import { ReceiveBuffer } from '../flow/receive-buffer.js';
import type { WindowTuner } from '../flow/window-tuner.js';
import { ReceiveWindow } from '../flow/receive-window.js';
import { Delivery } from './delivery.js';

/** What a channel needs of its tunnel. */
export interface ChannelContext {
  settings: HostSettings;
  resources: PoolResources;
  scheduler: SendScheduler;
  /** Only for a host that delays small packets. */
  nudge: WindowNudge | undefined;
  silence: SilenceDetector;
  tuner: WindowTuner;
  meter: BulkMeter;
  /** Whether a drain has to wait for it may have changed. */
  changed(channel: Channel): void;
  violated(message: string): void;
}

type State =
  | { name: 'open' }
  /**
   * We closed it after writing, and the host has yet to confirm that. It is `abandoned` if its owner destroyed it in the
   * middle of a write, and so knows that the stream is not whole.
   */
  | { name: 'flushing'; closeSent: boolean; abandoned: boolean; error?: TunnelError }
  | { name: 'gone'; error?: TunnelError };

type OutputName = 'stdout' | 'stderr';

const NO_SINK: ByteSink = {
  data: () => true,
  eof: ignore,
  progress: ignore,
  queuedBytes: () => 0,
  failAfterEnd: ignore,
  fail: ignore,
};

/** One SSH channel, with flow control in both directions, and a cut that is told apart from an end. */
export class Channel implements ByteStream, Upload {
  /** Whether a drain, or the end of its tunnel, has cut off bytes that were written to it. */
  lostBytes = false;
  readonly #raw: RawChannel;
  readonly #context: ChannelContext;
  readonly #window: ReceiveWindow;
  readonly #unread = new ReceiveBuffer();
  readonly #delivery = new Delivery();
  #state: State = { name: 'open' };
  #sink = NO_SINK;
  #onOutput: ((name: OutputName, chunk: Buffer) => void) | undefined;
  #onHostClose: (() => void)[] | undefined;
  #wanted = true;
  #delivering = false;
  #eof: 'no' | 'received' | 'delivered' = 'no';
  /** Set once a drain's time is up, while it may still send the bytes that were written by then. */
  #overtime: { error: TunnelError; bytesLeft: number } | undefined;
  #hasEnded = false;
  #write: { rest: Buffer; done: () => void } | undefined;
  /** It has written since the host's EOF, and has not ended. */
  #uploadingHalfOpen = false;
  #ref = true;
  /** In both directions, since the meter last heard of its end. */
  #movedBytes = 0;
  #onEnd: ((error?: TunnelError) => void)[] = [];

  constructor(raw: RawChannel, lease: WindowLease, context: ChannelContext) {
    this.#raw = raw;
    this.#context = context;
    this.#window = new ReceiveWindow((bytes) => raw.grant(bytes), lease);
    raw.listen({
      data: (chunk) => (this.#onOutput ? this.#receiveOutput('stdout', chunk) : this.#receive(chunk)),
      extendedData: (chunk) => this.#receiveOutput('stderr', chunk),
      eof: () => {
        if (this.#state.name !== 'open') return;
        this.#eof = 'received';
        // Its reader may well dial the next socket before it closes this one.
        this.#countEnd();
        // Extended data is not bound to end with the main stream.
        if (!this.#onOutput) this.#window.end();
        this.#deliver();
      },
      granted: (bytes) => this.#granted(bytes),
      room: () => context.scheduler.enqueue(this),
      close: () => {
        this.cut();
        this.#onHostClose?.splice(0).forEach((callback) => callback());
      },
    });
  }

  get settings(): HostSettings {
    return this.#context.settings;
  }

  get via(): string {
    return this.#context.settings.name;
  }

  get requests(): SessionRequests {
    return this.#raw;
  }

  get open(): boolean {
    return this.#state.name === 'open';
  }

  get gone(): boolean {
    return this.#state.name === 'gone';
  }

  get holdsDrain(): boolean {
    return this.#ref && !this.gone;
  }

  /** Whether its close may yet be confirmed, and somebody cares. */
  get awaitsHost(): boolean {
    const state = this.#state;
    return state.name === 'flushing' ? !state.abandoned : state.name === 'open';
  }

  /** Whether written bytes are on their way to the target, as far as we know. */
  get delivering(): boolean {
    return this.#undelivered && !this.#delivery.stalled;
  }

  /** Calls back when the channel is no longer open, whichever side ends it. An error means that it was cut. */
  onEnd(callback: (error?: TunnelError) => void): void {
    if (this.#state.name === 'open') this.#onEnd.push(callback);
    else callback();
  }

  attach(sink: ByteSink): void {
    this.#sink = sink;
  }

  /** Calls back when both sides have closed it. That may be long after our own close, and never if the tunnel is lost. */
  onHostClose(callback: () => void): void {
    (this.#onHostClose ??= []).push(callback);
  }

  /** For a command, in place of a sink. The callback copies each chunk, which takes up window until it is `consumed`. */
  onOutput(callback: (name: OutputName, chunk: Buffer) => void): void {
    this.#onOutput = callback;
  }

  consumed(bytes: number): void {
    this.#window.consumed(bytes);
  }

  write(chunk: Buffer, done: () => void): void {
    if (this.#state.name !== 'open') {
      this.#failWrite();
      return;
    }
    this.#write = { rest: chunk, done };
    const overtime = this.#overtime;
    if (overtime && overtime.bytesLeft <= 0) this.evict(overtime.error, false);
    else this.#context.scheduler.enqueue(this);
  }

  send(maxBytes: number): void {
    const write = this.#write;
    if (!write) return;
    const offered = write.rest.length > maxBytes ? write.rest.subarray(0, maxBytes) : write.rest;
    const taken = this.#raw.write(offered);
    this.#delivery.sent(taken);
    if (this.#overtime) this.#overtime.bytesLeft -= taken;
    if (taken > 0) this.#context.silence.wrote();
    this.#uploadingHalfOpen = this.#eof !== 'no';
    this.#context.resources.traffic.bytesWritten += taken;
    this.#context.scheduler.sent(taken);
    this.#count(taken);
    if (taken === write.rest.length) {
      this.#write = undefined;
      write.done();
      return;
    }
    write.rest = write.rest.subarray(taken);
    if (taken > 0) this.#sink.progress();
    const { scheduler, nudge } = this.#context;
    // Otherwise the host's window is full, and `room` brings it back.
    if (taken === offered.length) scheduler.enqueue(this);
    else nudge?.blocked(scheduler.sentBytes);
  }

  end(done: () => void): void {
    if (this.#uploadingHalfOpen && this.#state.name !== 'open' && this.#state.error) {
      this.#failWrite();
      return;
    }
    this.#uploadingHalfOpen = false;
    this.#hasEnded = true;
    if (this.#state.name === 'open') this.#raw.eof();
    done();
  }

  resume(): void {
    this.#wanted = true;
    this.#deliver();
  }

  confirmAlive(): boolean | Promise<boolean> {
    return this.#state.name === 'open' && this.#context.silence.confirm();
  }

  setRef(ref: boolean): void {
    this.#ref = ref;
    this.#context.changed(this);
  }

  close(): void {
    this.#detach();
    if (this.#state.name === 'open') this.#flush(this.#write !== undefined);
  }

  /** Closes it with no regard for what was written. */
  abort(): void {
    this.#detach();
    if (this.#state.name !== 'open') return;
    this.#raw.close();
    this.#leave({ name: 'gone' });
  }

  /** Closes it under its owner, who is told why. If `patient`, a socket first sends what was written until now. */
  evict(error: TunnelError, patient: boolean): void {
    const delivery = this.#delivery;
    if (this.#state.name !== 'open') {
      if (!patient) this.#sendClose();
    } else if (this.#onOutput) {
      // The close alone would end its stdin, and a command would take half of its input for the whole.
      this.#raw.signal('TERM');
      this.#raw.close();
      this.cut(error);
    } else if (patient && !delivery.stalled && (this.#write ?? delivery.backedUp)) {
      if (this.#overtime) return;
      this.#overtime = { error, bytesLeft: this.#sink.queuedBytes() };
      delivery.watch(() => {
        // With nothing left to take, the host has not stalled, and may yet confirm the close.
        delivery.stalled = this.#write !== undefined || delivery.backedUp;
        this.evict(error, false);
      });
    } else {
      const writing = this.#write !== undefined;
      this.lostBytes = writing;
      this.#flush(false, error);
      if (!patient) this.#sendClose();
      this.#tellOwner(error, writing);
    }
  }

  /** The host has had the time to confirm its close, and has not. */
  doubtDelivery(): void {
    if (this.#state.name !== 'flushing' || this.#undelivered) return;
    this.#delivery.inDoubt = true;
    this.#watchFlush();
  }

  /** The host closed the channel or, with an error, the tunnel is gone. */
  cut(error?: TunnelError): void {
    const before = this.#state;
    if (before.name === 'gone') return;
    const writing = this.#write !== undefined;
    if (error && this.#undelivered) this.lostBytes = true;
    this.#delivery.stop();
    this.#leave({ name: 'gone', error: (before.name === 'flushing' ? before.error : undefined) ?? error });
    if (before.name === 'open') this.#tellOwner(error, writing);
  }

  /** A command's own result tells of its input. */
  get #undelivered(): boolean {
    if (!this.awaitsHost || this.#onOutput) return false;
    return this.#write !== undefined || this.#delivery.inDoubt || this.#delivery.backedUp || !!this.#overtime;
  }

  #tellOwner(error: TunnelError | undefined, writing: boolean): void {
    if (error && this.#eof === 'no') this.#sink.fail(error);
    else if (writing) this.#failWrite();
    else if (error && this.#uploadingHalfOpen) this.#sink.failAfterEnd(error);
  }

  #detach(): void {
    this.#sink = NO_SINK;
    while (this.#unread.shift());
    this.#window.release();
  }

  #flush(abandoned: boolean, error?: TunnelError): void {
    const { hasSent, backedUp, stalled } = this.#delivery;
    // After our close, sshd grants no window, and we could not tell a slow target from one that is stuck.
    const closeSent = !backedUp || abandoned || stalled;
    if (closeSent) this.#raw.close();
    else this.#raw.eof();
    this.#delivery.stop();
    this.#overtime = undefined;
    this.#leave(hasSent ? { name: 'flushing', closeSent, abandoned, error } : { name: 'gone', error });
    this.#watchFlush();
  }

  #watchFlush(): void {
    if (!this.#undelivered) return;
    this.#delivery.watch(() => {
      this.#sendClose();
      this.#context.changed(this);
    });
  }

  #sendClose(): void {
    const state = this.#state;
    if (state.name !== 'flushing' || state.closeSent) return;
    state.closeSent = true;
    this.#raw.close();
  }

  #granted(bytes: number): void {
    this.#delivery.granted(bytes);
    if (this.#delivery.backedUp) return;
    this.#sendClose();
    // One that has ended its upload may wait for the target to end too.
    if (this.#overtime && !this.#write && !this.#hasEnded) this.evict(this.#overtime.error, false);
  }

  #leave(state: Exclude<State, { name: 'open' }>): void {
    this.#state = state;
    this.#write = undefined;
    this.#window.end();
    this.#countEnd();
    for (const callback of this.#onEnd.splice(0)) callback(state.error);
    this.#context.changed(this);
  }

  #count(bytes: number): void {
    this.#movedBytes += bytes;
    this.#context.meter.add(bytes);
  }

  #countEnd(): void {
    this.#context.meter.ended(this.#movedBytes);
    this.#movedBytes = 0;
  }

  #failWrite(): void {
    const message = 'the target closed the stream before it took all that was written';
    const error = this.#state.name === 'open' ? undefined : this.#state.error;
    this.#sink.fail(error ?? hostError(this.settings, 'lost', message, { phase: 'stream' }));
  }

  #admit(chunk: Buffer): boolean {
    if (this.#state.name !== 'open') return false;
    if (!this.#window.received(chunk.length)) {
      this.#context.violated('the host sent more than its window allows');
      return false;
    }
    this.#context.resources.traffic.bytesRead += chunk.length;
    this.#context.tuner.received(this.#window, chunk.length);
    this.#count(chunk.length);
    return true;
  }

  #receiveOutput(name: OutputName, chunk: Buffer): void {
    if ((name === 'stderr' || this.#eof === 'no') && this.#admit(chunk)) {
      if (this.#onOutput) this.#onOutput(name, chunk);
      else this.consumed(chunk.length);
    }
  }

  #receive(chunk: Buffer): void {
    if (this.#eof !== 'no' || chunk.length === 0 || !this.#admit(chunk)) return;
    this.#delivery.inDoubt = false;
    this.#unread.push(chunk);
    this.#deliver();
  }

  #deliver(): void {
    if (this.#delivering) return;
    this.#delivering = true;
    while (this.#wanted) {
      const chunk = this.#unread.shift();
      if (!chunk) break;
      // Cleared first, since the sink may call `resume` before it returns.
      this.#wanted = false;
      if (this.#sink.data(chunk)) this.#wanted = true;
      this.#window.consumed(chunk.length);
    }
    this.#delivering = false;
    if (this.#eof === 'received' && this.#unread.empty) {
      this.#eof = 'delivered';
      this.#sink.eof();
    }
  }
}
