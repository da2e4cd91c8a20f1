import { createHash } from 'node:crypto';
import {
  checkArray,
  checkFunction,
  checkObject,
  checkString,
  configError,
  optional,
  wrongValue,
} from '../../core/check.js';
import { agentSigners } from './agent.js';
import { readCertificate, readIdentity, type Identity } from '../keys/certificate.js';
import { defaultLogins } from './default-logins.js';
import { encode } from '../../core/encoding.js';
import type { KeyPair } from '../keys/key-pair.js';
import { KeyProblem, orProblem } from '../keys/key-problem.js';
import { keySigners } from './key-signers.js';
import type { Login, LoginSource } from './logins.js';
import { readPrivateKey } from '../keys/private-key.js';
import { dropOldest, WeakCache } from '../../core/weak-cache.js';

const KINDS = ['privateKey', 'agent', 'password', 'keyboardInteractive'] as const;
const EXTRAS = [
  ['passphrase', 'privateKey'],
  ['certificate', 'privateKey'],
  ['publicKeys', 'agent'],
] as const;
const FIELDS = [...KINDS, ...EXTRAS.map(([field]) => field)];
const RECENT_KEYS = 64;
const MAX_REMEMBERED_HOSTS = 16_384;

const alreadyRead = new WeakMap<object, KeyPair>();

/** Spares every keyring from decrypting this very Buffer again. Nobody may change it afterwards. */
export function noteKeyIn(contents: Buffer, pair: KeyPair): void {
  alreadyRead.set(contents, pair);
}

function checkContents(name: string, value: unknown): string | Buffer {
  if (typeof value === 'string') return value;
  if (value instanceof Uint8Array) return Buffer.from(value.buffer, value.byteOffset, value.byteLength);
  throw wrongValue(name, "the file's contents, as a string or a Buffer", value);
}

function named<T>(name: string, read: () => T): T {
  try {
    return read();
  } catch (thrown) {
    throw thrown instanceof KeyProblem ? configError(`${name} ${thrown.message}`) : thrown;
  }
}

function checkIdentities(name: string, value: unknown): Identity[] {
  const identities = checkArray(name, value, (itemName, item) =>
    named(itemName, () => readIdentity(checkContents(itemName, item))),
  );
  if (identities.length === 0) throw wrongValue(name, 'at least one public key', value);
  return identities;
}

/** Turns `auth` options into logins. A pool has one, so that it decrypts each key once. */
export class Keyring {
  /** A wrong passphrase costs as much as the right one, so failures are kept too. */
  readonly #keys = new WeakCache<KeyPair | KeyProblem>(RECENT_KEYS);
  /** Holds the keys that an `auth` function last gave for each host in the cache, and lets rotated ones go. */
  readonly #latest = new Map<string, KeyPair[]>();

  /** `name` is what errors call the option. Throws a `config` error if it, or a key in it, is bad. */
  source(name: string, auth: unknown): LoginSource {
    if (auth === undefined) return () => defaultLogins((contents) => this.#read(contents, ''));
    if (typeof auth !== 'function') {
      // A function may have nothing to give: some hosts let a user in with no credential.
      if (Array.isArray(auth) && auth.length === 0) throw wrongValue(name, 'at least one credential', auth);
      const logins = this.#logins(name, auth, []);
      return () => Promise.resolve([...logins]);
    }
    const provide = checkFunction(name, auth);
    return async ({ host, signal }) => {
      const given = await provide({ host, signal });
      signal.throwIfAborted();
      const pairs: KeyPair[] = [];
      const logins = this.#logins(`${name}()`, given, pairs);
      this.#latest.delete(host);
      this.#latest.set(host, pairs);
      dropOldest(this.#latest, MAX_REMEMBERED_HOSTS);
      return logins;
    };
  }

  #logins(name: string, auth: unknown, pairs: KeyPair[]): Login[] {
    if (!Array.isArray(auth)) return [this.#login(name, auth, pairs)];
    return checkArray(name, auth, (itemName, item) => this.#login(itemName, item, pairs));
  }

  #login(name: string, credential: unknown, pairs: KeyPair[]): Login {
    if (typeof credential !== 'object' || credential === null || credential instanceof Uint8Array) {
      throw wrongValue(
        name,
        '{ privateKey }, { agent }, { password } or { keyboardInteractive }',
        credential,
      );
    }
    if (credential instanceof Promise) {
      throw configError(`${name} is a promise. Await it, or give a function that returns it`);
    }
    const given = checkObject(name, credential, FIELDS);
    const kinds = KINDS.filter((kind) => given[kind] !== undefined);
    if (kinds.length > 1) {
      throw configError(
        `${name} has both ${kinds.join(' and ')}. Give an array, with one credential for each`,
      );
    }
    // An unset environment variable leaves its field there, and the error should name that field.
    const kind = kinds[0] ?? KINDS.find((each) => each in given);
    if (!kind) throw configError(`${name} needs one of ${KINDS.join(', ')}`);
    for (const [extra, owner] of EXTRAS) {
      if (given[extra] !== undefined && kind !== owner) {
        throw configError(`${name}.${extra} goes with ${owner}, not ${kind}`);
      }
    }

    const field = `${name}.${kind}`;
    switch (kind) {
      case 'privateKey': {
        const { passphrase = '', certificate } = given;
        if (typeof passphrase !== 'string') throw configError(`${name}.passphrase must be a string`);
        const pair =
          alreadyRead.get(given.privateKey as object) ??
          named(field, () => this.#read(checkContents(field, given.privateKey), passphrase));
        pairs.push(pair);
        const signers = named(`${name}.certificate`, () =>
          certificate === undefined
            ? keySigners(pair)
            : keySigners(
                pair,
                readCertificate(checkContents(`${name}.certificate`, certificate), pair.publicBlob),
              ),
        );
        return { method: 'publickey', signers: () => Promise.resolve([...signers]) };
      }
      case 'agent': {
        const path = checkString(field, given.agent);
        if (/\p{Cc}/u.test(path)) throw configError(`${field} must be the path of the agent's socket`);
        const only = optional(`${name}.publicKeys`, given.publicKeys, checkIdentities);
        return { method: 'publickey', signers: (signal) => agentSigners(path, signal, only) };
      }
      case 'password': {
        const { password } = given;
        if (typeof password === 'function') {
          return { method: 'password', password: () => password.call(credential) as unknown };
        }
        // Not wrongValue, which would show a password that YAML has read as a number.
        if (typeof password !== 'string')
          throw configError(`${field} must be a string or a function, not ${typeof password}`);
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

  #read(contents: string | Buffer, passphrase: string): KeyPair {
    const id = createHash('sha256').update(encode(passphrase)).update(contents).digest('base64');
    const outcome = this.#keys.get(id, () => orProblem(() => readPrivateKey(contents, passphrase)));
    if (outcome instanceof KeyProblem) throw outcome;
    return outcome;
  }
}
