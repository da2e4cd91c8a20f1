import { tracingChannel } from 'node:diagnostics_channel';
import { type Endpoint, formatAddress } from './address.js';
import { TunnelError } from './errors.js';

interface DialTrace {
  target: string;
  host?: string;
}

const dials = tracingChannel<unknown, DialTrace>('tunnelpool:dial');

/** Runs a dial, and tells the subscribers of `tunnelpool:dial`, if there are any. */
export function traceDial<Socket extends { via?: string }>(
  target: Endpoint,
  dial: () => Promise<Socket>,
): Promise<Socket> {
  if (!dials.hasSubscribers) return dial();
  const trace: DialTrace = { target: formatAddress(target) };
  return dials.tracePromise(async () => {
    try {
      const socket = await dial();
      trace.host = socket.via;
      return socket;
    } catch (error) {
      if (error instanceof TunnelError) trace.host = error.host;
      throw error;
    }
  }, trace);
}
