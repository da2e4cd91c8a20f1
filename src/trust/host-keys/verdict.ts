import { isTransient, quoteThrown, type Reason, TunnelError } from '../../core/errors.js';
import { MIN_RSA_BITS, rsaBitsOf } from '../keys/public-key.js';
import type { HostKey, HostKeyContext, HostKeyPolicy, HostKeyRefusal } from './policy.js';

const VERDICTS = new Map<unknown, string>([
  ['host-key-unknown', 'is unknown'],
  ['host-key-changed', 'has changed'],
  ['host-key-revoked', 'is revoked'],
]);

export interface Objection {
  reason: Reason;
  message: string;
  cause?: unknown;
  retryable?: boolean;
  option?: string;
}

/** The policy's own failure refuses the host too. */
export function policyFailure(cause: unknown): Objection {
  const reason = cause instanceof TunnelError ? cause.reason : 'host-key-unknown';
  return {
    reason,
    // Our own policies throw nothing but `config` errors.
    message: `the hostKeys policy failed: ${quoteThrown(cause, reason !== 'config')}`,
    option: reason === 'config' ? 'hostKeys' : undefined,
    cause,
    retryable: isTransient(cause),
  };
}

/** Why the policy refuses this key, or nothing after an explicit yes. */
export async function objectionTo(
  key: HostKey,
  policy: HostKeyPolicy,
  context: HostKeyContext,
): Promise<Objection | undefined> {
  const subject = `its host key ${key.type} ${key.fingerprint}`;
  const bits = rsaBitsOf(key.blob) ?? Infinity;
  if (bits < MIN_RSA_BITS) {
    const message = `${subject} has ${bits} bits, and no RSA key under ${MIN_RSA_BITS} is trusted. Give the host a new key`;
    return { reason: 'host-key-unknown', message };
  }
  let verdict: unknown;
  try {
    verdict = await policy.verify(key, context);
  } catch (cause) {
    const failure = policyFailure(cause);
    return { ...failure, message: `${subject} is unverified, as ${failure.message}` };
  }
  if (verdict === true) return undefined;
  const { reason, detail } = (verdict ?? {}) as Partial<HostKeyRefusal>;
  const state = VERDICTS.get(reason);
  if (reason && state) return { reason, message: `${subject} ${state}. ${detail ?? ''}`.trim() };
  return {
    reason: 'host-key-unknown',
    message: `${subject} is unknown. The hostKeys policy did not return true`,
  };
}
