// Our changes to ssh2's key exchange. ssh2 makes an object for each exchange, the first and every rekey, stores it
// in `_protocol._kex`, and then starts it. A setter there adapts each one, for this connection alone.
import { DiffieHellman, fixedGroup, type Group, offeredGroup } from './diffie-hellman.js';
import { checkExchange } from './ssh2-contract.js';

interface Exchange {
  /** Called before each use of the two fields below, which it fills the first time. */
  generateKeys(): void;
  _dh: DiffieHellman | null;
  _public: Buffer | null;
}

type KeyExchange = Exchange &
  (
    | { type: '25519' | 'ecdh' }
    | { type: 'group'; groupName: string }
    /** The host has sent its prime and generator by the time that keys are wanted. */
    | { type: 'groupex'; _prime: Buffer; _generator: Buffer }
  );

/** Call it before ssh2 has read anything. */
export function hookKeyExchange(protocol: object): void {
  let current: KeyExchange | undefined;
  Object.defineProperty(protocol, '_kex', {
    get: () => current,
    set(exchange: KeyExchange) {
      checkExchange(exchange);
      adapt(exchange);
      current = exchange;
    },
  });
}

function adapt(exchange: KeyExchange): void {
  if (exchange.type === 'group') {
    replaceDiffieHellman(exchange, () => fixedGroup(exchange.groupName));
  } else if (exchange.type === 'groupex') {
    replaceDiffieHellman(exchange, () => offeredGroup(exchange._prime, exchange._generator));
  }
}

/** ssh2's own Diffie-Hellman blocks the event loop: see diffie-hellman.ts. */
function replaceDiffieHellman(exchange: Exchange, group: () => Group): void {
  exchange.generateKeys = (): void => {
    exchange._dh ??= new DiffieHellman(group());
    exchange._public = exchange._dh.publicValue;
  };
}
