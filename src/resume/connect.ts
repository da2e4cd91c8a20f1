import { openTunnel } from '../ssh/attempt/attempt.js';
import { connectWith } from '../ssh/connect.js';
import { HEDGE_MS } from '../ssh/silence.js';
import type { Host, Tunnel } from '../ssh/types.js';
import { openResumable } from './resumption.js';

/** As `connect`, but it takes a host with `resume`, to check that this works there. Nothing brings it a second carrier. */
export function connectForCheck(host: Host): Promise<Tunnel> {
  return connectWith(host, undefined, (settings, options) =>
    openResumable(openTunnel, settings, options, HEDGE_MS),
  );
}
