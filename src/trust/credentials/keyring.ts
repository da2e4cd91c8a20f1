import { isPromise } from 'node:util/types';
import { createHash } from 'node:crypto';
import {
  checkArray,
  checkFunction,
  checkObject,
  checkString,
  configError,
  optionError,
  optional,
  wrongValue,
} from '../../core/check.js';
import { agentSigners } from './agent.js';
import { checkCertifies, readCertificate, readIdentity, type Identity } from '../keys/certificate.js';
import { defaultLogins } from './default-logins.js';
import { encode } from '../../core/encoding.js';
import type { KeyPair } from '../keys/key-pair.js';
import { KeyProblem, PassphraseProblem } from '../keys/key-problem.js';
import { keySigners } from './key-signers.js';
import {
  type Login,
  type LoginRules,
  type Logins,
  type LoginSource,
  RULES,
  type Signer,
  type UnlockKeys,
  WITHHELD,
} from './logins.js';
import { checkSize, isTooLong, TOO_LONG } from '../keys/pasted-text.js';
import { KeyReading } from '../keys/work/key-reading.js';
import { dropOldest, WeakCache } from '../../core/weak-cache.js';

const KINDS = ['privateKey', 'agent', 'password', 'keyboardInteractive'] as const;
const EXTRAS = [
  ['passphrase', 'privateKey'],
  ['certificate', 'privateKey'],
  ['publicKeys', 'agent'],
] as const;
export const FIELDS = [...KINDS, ...EXTRAS.map(([field]) => field)];
/** Of credentials, and of an agent's `publicKeys`. */
const MAX_ITEMS = 1024;
const RECENT_KEYS = 64;
const MAX_REMEMBERED_HOSTS = 16_384;

const alreadyRead = new WeakMap<object, KeyReading>();

/** Spares every keyring from decrypting this very Buffer again. Nobody may change it afterwards. */
export function noteKeyIn(contents: Buffer, reading: KeyReading): void {
  alreadyRead.set(contents, reading);
}

/** The keys that turn up in one `auth` option while it is checked. */
interface FoundKeys {
  readings: KeyReading[];
  /** One for each that is still to be decrypted. */
  unlocks: UnlockKeys[];
}

/** Runs them in order, so that the first bad key is the one reported. It gives nothing if there are none. */
export function unlockAll(unlocks: (UnlockKeys | undefined)[]): UnlockKeys | undefined {
  if (!unlocks.some(Boolean)) return undefined;
  return async (signal) => {
    for (const unlock of unlocks) await unlock?.(signal);
  };
}

function checkContents(name: string, value: unknown): string | Buffer {
  if (typeof value === 'string') return value;
  if (value instanceof Uint8Array) return Buffer.from(value.buffer, value.byteOffset, value.byteLength);
  throw wrongValue(name, "the file's contents, as a string or a Buffer", value);
}

function checkList<T>(name: string, value: unknown, each: (name: string, item: unknown) => T): T[] {
  if (Array.isArray(value) && value.length > MAX_ITEMS)
    throw optionError(name, `has over ${MAX_ITEMS} items`);
  return checkArray(name, value, each);
}

function named<T>(name: string, read: () => T): T {
  try {
    return read();
  } catch (thrown) {
    throw thrown instanceof KeyProblem ? optionError(name, thrown.message) : thrown;
  }
}

/** `name` is that of the credential. */
function pairOrThrow(name: string, outcome: KeyPair | KeyProblem): KeyPair {
  if (!(outcome instanceof KeyProblem)) return outcome;
  const atFault = outcome instanceof PassphraseProblem ? 'passphrase' : 'privateKey';
  throw configError(`${name}.privateKey ${outcome.message}`, undefined, `${name}.${atFault}`);
}

function checkIdentities(name: string, value: unknown): Identity[] {
  const identities = checkList(name, value, (itemName, item) =>
    named(itemName, () => readIdentity(checkContents(itemName, item))),
  );
  if (identities.length === 0) throw wrongValue(name, 'at least one public key', value);
  return identities;
}

/** Turns `auth` options into logins. A pool has one, so that it decrypts each key once. */
export class Keyring {
  /** A wrong passphrase costs as much as the right one, so failures are kept too. */
  readonly #keys = new WeakCache<KeyReading>(RECENT_KEYS);
  /** Holds the keys that an `auth` function last gave for each host in the cache, and lets rotated ones go. */
  readonly #latest = new Map<string, KeyReading[]>();
  #parent: Keyring | undefined;

  /** A keyring whose keys are forgotten with it. It shares those that this one has read, such as a common jump host's. */
  forTenant(): Keyring {
    const keyring = new Keyring();
    keyring.#parent = this;
    return keyring;
  }

  /** Throws a `config` error if the option is bad. What only decrypting can show, both of its results reject with. */
  source(auth: unknown): { logins: LoginSource; unlockKeys: UnlockKeys | undefined } {
    if (auth === undefined || typeof auth === 'function') {
      const logins: LoginSource = auth
        ? this.#sourceOfFunction(checkFunction('auth', auth))
        : () => defaultLogins((contents) => this.#read(contents, ''));
      return { logins, unlockKeys: undefined };
    }
    // A function may have nothing to give: some hosts let a user in with no credential.
    if (Array.isArray(auth) && auth.length === 0) throw wrongValue('auth', 'at least one credential', auth);
    const keys: FoundKeys = { readings: [], unlocks: [] };
    const logins = this.#logins('auth', auth, keys);
    return {
      unlockKeys: unlockAll(keys.unlocks),
      async logins({ signal }) {
        // This also holds `keys`, and so keeps them in the cache.
        for (const unlock of keys.unlocks) await unlock(signal);
        return [...logins];
      },
    };
  }

  #sourceOfFunction(provide: (context: unknown) => unknown): LoginSource {
    return async ({ host, signal }) => {
      const given = await provide({ host, signal });
      signal.throwIfAborted();
      const keys: FoundKeys = { readings: [], unlocks: [] };
      const logins = this.#logins('auth()', given, keys);
      this.#latest.delete(host);
      this.#latest.set(host, keys.readings);
      dropOldest(this.#latest, MAX_REMEMBERED_HOSTS);
      for (const unlock of keys.unlocks) await unlock(signal);
      const withheld = (given as { [WITHHELD]?: Logins['withheld'] })[WITHHELD];
      return withheld ? Object.assign(logins, { withheld }) : logins;
    };
  }

  #logins(name: string, auth: unknown, keys: FoundKeys): Login[] {
    const loginOf = (itemName: string, item: unknown): Login => {
      const login = this.#login(itemName, item, keys);
      const rules = (item as { [RULES]?: LoginRules })[RULES];
      return rules ? Object.assign(login, { rules }) : login;
    };
    return Array.isArray(auth) ? checkList(name, auth, loginOf) : [loginOf(name, auth)];
  }

  #login(name: string, credential: unknown, keys: FoundKeys): Login {
    if (typeof credential !== 'object' || credential === null || credential instanceof Uint8Array) {
      throw wrongValue(
        name,
        '{ privateKey }, { agent }, { password } or { keyboardInteractive }',
        credential,
      );
    }
    if (isPromise(credential)) {
      throw optionError(name, 'is a promise. Await it, or give a function that returns it');
    }
    const given = checkObject(name, credential, FIELDS);
    const kinds = KINDS.filter((kind) => given[kind] !== undefined);
    if (kinds.length > 1) {
      throw optionError(name, `has both ${kinds.join(' and ')}. Give an array, with one credential for each`);
    }
    // An unset environment variable leaves its field there, and the error should name that field.
    const kind = kinds[0] ?? KINDS.find((each) => each in given);
    if (!kind) throw optionError(name, `needs one of ${KINDS.join(', ')}`);
    for (const [extra, owner] of EXTRAS) {
      if (given[extra] !== undefined && kind !== owner) {
        throw optionError(`${name}.${extra}`, `goes with ${owner}, not ${kind}`);
      }
    }

    for (const key of ['password', 'passphrase', 'agent'] as const) {
      const text = given[key];
      if (typeof text === 'string' && isTooLong(text)) throw optionError(`${name}.${key}`, TOO_LONG);
    }

    const field = `${name}.${kind}`;
    switch (kind) {
      case 'privateKey':
        return this.#keyLogin(name, given, keys);
      case 'agent': {
        const path = checkString(field, given.agent);
        if (/\p{Cc}/u.test(path)) throw optionError(field, `must be the path of the agent's socket`);
        const only = optional(`${name}.publicKeys`, given.publicKeys, checkIdentities);
        return {
          method: 'publickey',
          signers: (signal, session) => agentSigners(path, signal, only, session),
        };
      }
      case 'password': {
        const { password } = given;
        if (typeof password === 'function') {
          return { method: 'password', password: () => password.call(credential) as unknown };
        }
        // Not wrongValue, which would show a password that YAML has read as a number.
        if (typeof password !== 'string')
          throw optionError(field, `must be a string or a function, not ${typeof password}`);
        return {
          method: 'password',
          // A getter, so that `inspect` does not show it.
          get password() {
            return password;
          },
        };
      }
      case 'keyboardInteractive': {
        const answer = checkFunction(field, given.keyboardInteractive);
        return {
          method: 'keyboard-interactive',
          answer: (prompts) => answer.call(credential, prompts) as string[] | Promise<string[]>,
        };
      }
    }
  }

  #keyLogin(name: string, given: Partial<Record<(typeof FIELDS)[number], unknown>>, keys: FoundKeys): Login {
    const [keyName, certificateName] = [`${name}.privateKey`, `${name}.certificate`];
    const { privateKey, passphrase = '' } = given;
    if (typeof passphrase !== 'string') throw optionError(`${name}.passphrase`, 'must be a string');
    const reading =
      alreadyRead.get(privateKey as object) ??
      named(keyName, () => this.#read(checkContents(keyName, privateKey), passphrase));
    keys.readings.push(reading);
    const pair = reading.outcome && pairOrThrow(name, reading.outcome);
    const certificate = optional(certificateName, given.certificate, (_, value) =>
      named(certificateName, () => readCertificate(checkContents(certificateName, value), pair?.publicBlob)),
    );

    let signers: Signer[] = pair ? keySigners(pair, certificate) : [];
    if (!pair) {
      keys.unlocks.push(async (signal) => {
        const opened = pairOrThrow(name, await reading.finish(signal));
        if (certificate) named(certificateName, () => checkCertifies(certificate, opened.publicBlob));
        signers = keySigners(opened, certificate);
      });
    }
    return { method: 'publickey', signers: () => Promise.resolve([...signers]) };
  }

  #read(contents: string | Buffer, passphrase: string): KeyReading {
    checkSize(contents);
    const id = createHash('sha256').update(encode(passphrase)).update(contents).digest('base64');
    const shared = this.#parent && this.#parent.#keys.find(id);
    return shared ?? this.#keys.get(id, () => new KeyReading(contents, passphrase));
  }
}
