import {
  codeOf,
  hostError,
  type Reason,
  type TunnelError,
  type TunnelErrorOptions,
} from '../../core/errors.js';
import { logger } from '../../core/log.js';
import { formatMs } from '../../core/text.js';
import { within } from '../../core/time/deadline.js';
import type { HostSettings } from '../settings.js';
import type { PhasesMs } from '../types.js';

const log = logger('ssh');

const PHASES = {
  resolve: ['resolveMs', 'the DNS lookup'],
  connect: ['connectMs', 'the TCP connect'],
  version: ['versionMs', 'the version exchange'],
  handshake: ['handshakeMs', 'the handshake'],
  auth: ['authMs', 'the login'],
} as const;
type AttemptPhase = keyof typeof PHASES;
/** `option` is a path within this host's own entry. */
type Details = Pick<TunnelErrorOptions, 'cause' | 'retryable' | 'option' | 'hostKey'>;

/** Marks a `via` that runs a proxy command, and so gives a `CommandStream`. */
export const RUNS_COMMAND = Symbol.for('tunnelpool.runsCommand');

export interface CommandStream {
  /** The end of the command's stderr. */
  readonly diagnostics: string | undefined;
  /** Hears stderr as it comes. */
  onText: ((text: string) => void) | undefined;
  /** `onText` was given a link, at which a person may be signing in. */
  readonly showedLink: boolean;
}

/** Whether the way to this host starts with a proxy command. */
export function startsWithCommand({ jump, via }: HostSettings): boolean {
  return jump ? startsWithCommand(jump) : via !== undefined && RUNS_COMMAND in via;
}

/** The phase that an attempt is in, which decides each step's deadline and names each error. */
export class Phases {
  current: AttemptPhase = 'resolve';
  /** The stream of a `via` may know why it is stuck: a proxy command has its stderr here. */
  carrier: Partial<CommandStream> | undefined;
  readonly settings: HostSettings;
  /** Aborts if the attempt fails. */
  readonly signal: AbortSignal;
  readonly #phasesMs: PhasesMs;
  #startedAt = 0;

  constructor(settings: HostSettings, signal: AbortSignal, phasesMs: PhasesMs) {
    this.settings = settings;
    this.signal = signal;
    this.#phasesMs = phasesMs;
  }

  enter(phase: AttemptPhase): void {
    this.signal.throwIfAborted();
    this.current = phase;
    this.#startedAt = performance.now();
    log(`${this.settings.label}: ${phase} begins`);
  }

  complete(detail: string): void {
    const ms = performance.now() - this.#startedAt;
    this.#phasesMs[this.current] = ms;
    log(`${this.settings.label}: ${this.current} done in ${formatMs(ms)}: ${detail}`);
  }

  /** Races a step against the phase's deadline. `late` gives the message. */
  wait<T>(step: Promise<T>, late: (time: string) => string, deadline?: 'promptMs'): Promise<T> {
    const ms = this.settings.deadlines[deadline ?? PHASES[this.current][0]];
    return within(ms, this.signal, step, () => this.error('timeout', late(formatMs(ms))));
  }

  /** Such as "the handshake failed: …". */
  failure(reason: Reason, why: string, cause?: unknown): TunnelError {
    return this.error(reason, `${PHASES[this.current][1]} failed: ${why}`, { cause });
  }

  error(reason: Reason, message: string, details: Details = {}): TunnelError {
    const said = reason === 'timeout' || reason === 'protocol' ? this.carrier?.diagnostics : undefined;
    if (typeof said === 'string') message += ` (${said})`;
    const code = reason === 'unreachable' ? codeOf(details.cause) : undefined;
    const option = details.option && this.settings.optionPrefix + details.option;
    return hostError(this.settings, reason, message, { ...details, phase: this.current, code, option });
  }
}
