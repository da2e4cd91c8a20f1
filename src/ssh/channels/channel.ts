import { ignore } from '../../core/callback.js';
import { hostError, type TunnelError } from '../../core/errors.js';
import type { ByteStream, ByteSink, TunnelNews } from '../../socket/byte-stream.js';
import type { ChannelEvents, RawChannel, SessionRequests } from '../connection.js';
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
   * middle of a write, and so knows that the stream is not whole, or no longer wants it delivered.
   */
  | { name: 'flushing'; closeSent: boolean; abandoned: boolean; error?: TunnelError }
  | { name: 'gone'; error?: TunnelError };

/** A drain's time is up, and the socket may still send what was written by then. */
interface Overtime {
  error: TunnelError;
  /** All that its owner had written by then. */
  writtenBytes: number;
  spareWrites: number;
  /** No write has been under way since the last check. */
  idle: boolean;
}

/** TLS on top of a socket keeps its backlog out of our sight, and hands it down in a few writes, with its goodbye. */
const SPARE_WRITES = 4;

type OutputName = 'stdout' | 'stderr';

const NO_SINK: ByteSink = {
  data: () => true,
  eof: ignore,
  progress: ignore,
  writtenBytes: () => 0,
  failAfterEnd: ignore,
  fail: ignore,
  news: ignore,
};

/**
 * One SSH channel, with flow control in both directions, and a cut that is told apart from an end.
 *
 * - In: the mux calls `hostSent`. A chunk waits in `#unread` until the sink (a TunnelSocket) wants it, and only then does
 *   `#window` let the host send more.
 * - Out: `write` keeps the chunk and joins the scheduler's line. At each turn, `send` gives the mux a part of it.
 *   `#delivery` then follows those bytes until the host has passed them on.
 */
export class Channel implements ByteStream, ChannelEvents, Upload {
  /** Whether a drain, or the end of its tunnel, has cut off bytes that were written to it. */
  lostBytes = false;
  /** Whether it has received nothing since its last write. */
  awaitsReply = false;
  draining = false;
  readonly #raw: RawChannel;
  readonly #context: ChannelContext;
  readonly #window: ReceiveWindow;
  readonly #unread = new ReceiveBuffer();
  readonly #delivery: Delivery;
  #state: State = { name: 'open' };
  #sink = NO_SINK;
  #onOutput: ((name: OutputName, chunk: Buffer) => void) | undefined;
  #onHostClose: (() => void)[] | undefined;
  #sinkWantsMore = true;
  #feedingSink = false;
  #eof: 'no' | 'received' | 'told' = 'no';
  #overtime: Overtime | undefined;
  #sentEof = false;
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
    this.#delivery = new Delivery(context.scheduler);
    this.#window = new ReceiveWindow((bytes) => raw.grant(bytes), lease);
    raw.listen(this);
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

  get unreadBytes(): number {
    return this.#window.unreadBytes;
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

  /** Whether written bytes, or the signal that stops a command, are on their way, as far as we know. */
  get delivering(): boolean {
    return (this.#onOutput ? this.#state.name === 'flushing' : this.#undelivered) && !this.#delivery.givenUp;
  }

  /** Calls back when the channel is no longer open, whichever side ends it. An error means that it was cut. */
  onEnd(callback: (error?: TunnelError) => void): void {
    if (this.#state.name === 'open') this.#onEnd.push(callback);
    else callback();
  }

  attach(sink: ByteSink): void {
    this.#sink = sink;
  }

  tell(news: TunnelNews): void {
    this.draining ||= news === 'draining';
    this.#sink.news(news);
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
    if (overtime) overtime.idle = false;
    const isLate = overtime && this.#delivery.sentBytes >= overtime.writtenBytes;
    if (isLate && overtime.spareWrites-- === 0) this.#cutOff(overtime.error, true);
    else this.#enqueue();
  }

  send(maxBytes: number): void {
    const write = this.#write;
    if (!write) return;
    const offered = write.rest.length > maxBytes ? write.rest.subarray(0, maxBytes) : write.rest;
    const taken = this.#raw.write(offered);
    if (taken > 0) this.#context.silence.wrote();
    this.awaitsReply = true;
    this.#uploadingHalfOpen = this.#eof !== 'no';
    this.#context.resources.traffic.bytesWritten += taken;
    this.#context.scheduler.sent(taken);
    this.#delivery.sent(taken);
    this.#count(taken);
    if (taken === write.rest.length) {
      this.#write = undefined;
      write.done();
      return;
    }
    write.rest = write.rest.subarray(taken);
    if (taken > 0) this.#sink.progress();
    const { scheduler, nudge } = this.#context;
    // Otherwise the host's window is full, and `hostHasRoom` brings it back.
    if (taken === offered.length) this.#enqueue();
    else nudge?.blocked(scheduler.sentBytes);
  }

  end(done: () => void): void {
    if (this.#uploadingHalfOpen && this.#state.name !== 'open' && this.#state.error) {
      this.#failWrite();
      return;
    }
    this.#uploadingHalfOpen = false;
    this.#sentEof = true;
    if (this.#state.name === 'open') this.#raw.eof();
    done();
  }

  resume(): void {
    this.#sinkWantsMore = true;
    this.#feedSink();
  }

  confirmAlive(): boolean | Promise<boolean> {
    return this.#state.name === 'open' && this.#context.silence.confirm();
  }

  setRef(ref: boolean): void {
    this.#ref = ref;
    this.#context.changed(this);
  }

  close(unwanted = false): void {
    this.#detach();
    if (this.#state.name !== 'open') return;
    const abandoned = unwanted || this.#write !== undefined;
    this.#flush(!abandoned && this.#underWay, abandoned);
  }

  /** Closes a command's channel, with no regard for what was written. */
  abort(): void {
    this.#detach();
    if (this.#state.name === 'open') this.#closeCommand();
  }

  /** Closes it under its owner, who is told why. If `patient`, a socket first sends what was written until now. */
  evict(error: TunnelError, patient: boolean): void {
    if (this.#state.name !== 'open') {
      if (!patient) this.#sendClose();
    } else if (this.#onOutput) {
      // The close alone would end its stdin, and a command would take half of its input for the whole.
      this.#raw.signal('TERM');
      this.#closeCommand(error);
    } else if (patient && (this.#hasUnsent || this.#awaitsEnd)) {
      const writtenBytes = this.#sink.writtenBytes();
      this.#overtime ??= { error, writtenBytes, spareWrites: SPARE_WRITES, idle: false };
      this.#watch();
    } else {
      this.#cutOff(error, patient);
    }
  }

  /** The host has had the time to confirm its close, and has not. */
  doubtDelivery(): void {
    if (this.#state.name !== 'flushing') return;
    this.#delivery.inDoubt = true;
    this.#watch();
  }

  hostSent(chunk: Buffer): void {
    if (this.#onOutput) {
      this.#receiveOutput('stdout', chunk);
      return;
    }
    this.#delivery.targetAnswered();
    if (this.#eof !== 'no' || chunk.length === 0 || !this.#admit(chunk)) return;
    this.#delivery.inDoubt = false;
    this.#unread.push(chunk);
    this.#feedSink();
  }

  hostSentStderr(chunk: Buffer): void {
    this.#receiveOutput('stderr', chunk);
  }

  hostEnded(): void {
    if (this.#state.name !== 'open') return;
    this.#eof = 'received';
    // Its reader may well dial the next socket before it closes this one.
    this.#countEnd();
    // Stderr is not bound to end with the main stream.
    if (!this.#onOutput) this.#window.end();
    this.#feedSink();
  }

  hostGranted(bytes: number): void {
    this.#delivery.granted(bytes);
  }

  hostHasRoom(): void {
    this.#enqueue();
  }

  hostClosed(): void {
    this.cut();
    this.#onHostClose?.splice(0).forEach((callback) => callback());
  }

  /** The host closed the channel or, with an error, the tunnel is gone. */
  cut(error?: TunnelError): void {
    const before = this.#state;
    if (before.name === 'gone') return;
    const writing = this.#write !== undefined;
    if (error && this.#undelivered) this.lostBytes = true;
    this.#leave({ name: 'gone', error: (before.name === 'flushing' ? before.error : undefined) ?? error });
    if (before.name === 'open') this.#tellOwner(error, writing);
  }

  /** A command's own result tells of its input. */
  get #undelivered(): boolean {
    if (!this.awaitsHost || this.#onOutput) return false;
    return this.#hasUnsent || this.#delivery.inDoubt || this.#delivery.backedUp || !!this.#overtime;
  }

  /**
   * Whether our close should wait. After it, sshd grants no window, so we could not tell a slow target from one that is
   * stuck. It also resets a target that writes, which then loses what it has not read.
   */
  get #underWay(): boolean {
    return this.#delivery.backedUp || (this.#ref && this.#delivery.answering);
  }

  /** One that has ended its upload may wait for the target to end too. */
  get #awaitsEnd(): boolean {
    return this.#sentEof && this.#underWay;
  }

  get #hasUnsent(): boolean {
    return this.#write !== undefined || this.#sink.writtenBytes() > this.#delivery.sentBytes;
  }

  #enqueue(): void {
    if (this.#write) this.#delivery.queued();
    this.#context.scheduler.enqueue(this);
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

  #closeCommand(error?: TunnelError): void {
    this.#raw.close();
    // Its signal queues behind all that was sent. If the tunnel closed first, its stdin would just end.
    this.#delivery.sent(0);
    if (this.#sentEof || !this.#delivery.onLink) this.#leave({ name: 'gone', error });
    else this.#leave({ name: 'flushing', closeSent: true, abandoned: false, error });
    this.#watch();
  }

  /** Ends a socket under its owner. If `patient`, what it has sent may still take its time. */
  #cutOff(error: TunnelError, patient: boolean): void {
    const writing = this.#write !== undefined;
    this.lostBytes = this.#hasUnsent;
    this.#flush(patient && this.#underWay, false, error);
    this.#tellOwner(error, writing);
  }

  /** If it `lingers`, it sends an EOF, and leaves the close for later. */
  #flush(lingers: boolean, abandoned: boolean, error?: TunnelError): void {
    if (lingers) this.#raw.eof();
    else this.#raw.close();
    if (lingers || this.#overtime) this.#delivery.inDoubt = true;
    this.#overtime = undefined;
    const hasSent = this.#delivery.sentBytes > 0;
    this.#leave(
      hasSent ? { name: 'flushing', closeSent: !lingers, abandoned, error } : { name: 'gone', error },
    );
    this.#watch();
  }

  #watch(): void {
    if (this.delivering) this.#delivery.watch(() => this.#check());
  }

  #check(): void {
    const [delivery, overtime] = [this.#delivery, this.#overtime];
    if (overtime) {
      const isDone = overtime.idle && !this.#awaitsEnd;
      overtime.idle = !this.#write;
      if (isDone || delivery.stalled) this.#cutOff(overtime.error, !delivery.stalled);
    } else if (this.#onOutput && (!delivery.onLink || delivery.givenUp)) {
      this.cut();
    } else if (delivery.givenUp) {
      this.#context.changed(this);
    } else if (delivery.stalled || !this.#underWay) {
      this.#sendClose();
    }
  }

  #sendClose(): void {
    const state = this.#state;
    if (state.name !== 'flushing' || state.closeSent) return;
    state.closeSent = true;
    this.#raw.close();
  }

  #leave(state: Exclude<State, { name: 'open' }>): void {
    this.#state = state;
    if (state.name === 'gone') this.#delivery.stop();
    this.#write = undefined;
    this.#window.end();
    this.#countEnd();
    for (const callback of this.#onEnd.splice(0)) callback(state.error);
    this.#context.changed(this);
  }

  #count(bytes: number): void {
    this.#context.silence.moved();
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

  /** Charges a chunk to the window, and counts it. False if it is to be dropped. */
  #admit(chunk: Buffer): boolean {
    if (this.#state.name !== 'open') return false;
    if (!this.#window.received(chunk.length)) {
      this.#context.violated('the host sent more than its window allows');
      return false;
    }
    this.awaitsReply = false;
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

  #feedSink(): void {
    if (this.#feedingSink) return;
    this.#feedingSink = true;
    while (this.#sinkWantsMore) {
      const chunk = this.#unread.shift();
      if (!chunk) break;
      // Cleared first, since the sink may call `resume` before it returns.
      this.#sinkWantsMore = false;
      if (this.#sink.data(chunk)) this.#sinkWantsMore = true;
      this.#window.consumed(chunk.length);
    }
    this.#feedingSink = false;
    if (this.#eof === 'received' && this.#unread.empty) {
      this.#eof = 'told';
      this.#sink.eof();
    }
  }
}
