// A client for ssh-agent (draft-ietf-sshm-ssh-agent). Each request has a connection of its own, so
// nothing stays open between them, and an abort has one socket to destroy.
import { Socket } from 'node:net';
import { codeOf, messageOf } from '../../core/errors.js';
import { boundedWait } from '../../core/time/deadline.js';
import { describeKey, type Identity } from '../keys/certificate.js';
import { encodeMessage, encode, Reader } from '../../core/encoding.js';
import type { SessionProof, Signer } from './logins.js';

const SUCCESS = 6;
const REQUEST_IDENTITIES = 11;
const IDENTITIES_ANSWER = 12;
const SIGN_REQUEST = 13;
const SIGN_RESPONSE = 14;
const EXTENSION = 27;
const RSA_FLAGS = { 'ssh-rsa': 0, 'rsa-sha2-256': 2, 'rsa-sha2-512': 4 } as const;
/** OpenSSH's own limit. */
const MAX_REPLY_BYTES = 256 * 1024;
const BUSY_RETRY_MS = 25;

export class EmptyAgent extends Error {}

/** Where the agent of Windows' OpenSSH listens, with no variable to say so. */
export const WINDOWS_AGENT = String.raw`\\.\pipe\openssh-ssh-agent`;

/** The agent that ssh asks unless it is told of another. */
export function usualAgent(): string | undefined {
  const named = process.env.SSH_AUTH_SOCK ?? (process.platform === 'win32' ? WINDOWS_AGENT : '');
  return named === '' ? undefined : named;
}

/** A key that `ssh-add -h` has tied to a destination signs only on a connection that this has opened. */
function bindingTo({ hostKey, sessionId, signature }: SessionProof): Buffer {
  const forwarding = false;
  return encodeMessage(EXTENSION, 'session-bind@openssh.com', hostKey, sessionId, signature, forwarding);
}

/** A `binding` goes first, and the agent must take it. */
function exchange(path: string, request: Buffer, signal: AbortSignal, binding?: Buffer): Promise<Buffer> {
  const start = (resolve: (reply: Buffer) => void, reject: (error: Error) => void): (() => void) => {
    let socket: Socket;
    let retry: NodeJS.Timeout | undefined;
    const fail = (problem: string): void => reject(new Error(`the agent at ${path} ${problem}`));
    const open = (): void => {
      let received = Buffer.alloc(0);
      let awaitsBinding = binding !== undefined;
      socket = new Socket();
      socket.on('error', (error) => {
        // A pool that starts fills the agent's backlog, and a unix socket then refuses where TCP would wait.
        if (codeOf(error) === 'EAGAIN') retry = setTimeout(open, BUSY_RETRY_MS * (1 + Math.random()));
        else fail(`cannot be reached (${codeOf(error) ?? messageOf(error)})`);
      });
      socket.on('end', () => fail('hung up without an answer'));
      socket.on('data', (chunk) => {
        received = Buffer.concat([received, chunk]);
        if (received.length < 4) return;
        const length = received.readUInt32BE();
        if (length === 0 || length > MAX_REPLY_BYTES) {
          fail('does not speak the ssh-agent protocol');
        } else if (received.length < 4 + length) {
          return;
        } else if (!awaitsBinding) {
          resolve(received.subarray(4, 4 + length));
        } else if (received[4] === SUCCESS) {
          awaitsBinding = false;
          received = Buffer.alloc(0);
          socket.write(encode(request));
        } else {
          fail('refused to be bound to the session');
        }
      });
      socket.connect({ path }, () => socket.write(encode(binding ?? request)));
    };
    open();
    return () => {
      clearTimeout(retry);
      socket.destroy();
    };
  };
  return boundedWait({ signal, start });
}

function readReply<T>(path: string, reply: Buffer, read: (reader: Reader) => T): T {
  try {
    return read(new Reader(reply.subarray(1)));
  } catch {
    throw new Error(`the agent at ${path} sent a malformed answer`);
  }
}

/** `heldBlob` is what the agent knows the key by: it may hold a certificate's key and not the certificate. */
function agentSigner(
  path: string,
  binding: Buffer | undefined,
  publicBlob: Buffer,
  heldBlob = publicBlob,
): Signer {
  const keyType = new Reader(publicBlob).text();
  const isRsa = keyType.startsWith('ssh-rsa');
  return {
    label: `the agent's ${describeKey(publicBlob)}`,
    keyType,
    publicBlob,
    askFirst: true,
    hostBound: binding !== undefined,
    async sign(data, rsaAlgorithm, signal) {
      const request = encodeMessage(SIGN_REQUEST, heldBlob, data, isRsa ? RSA_FLAGS[rsaAlgorithm] : 0);
      const reply = await exchange(path, request, signal, binding);
      if (reply[0] !== SIGN_RESPONSE) throw new Error(`the agent at ${path} refused to sign`);
      const signature = readReply(path, reply, (reader) => reader.bytes());
      const algorithm = readReply(path, reply, () => new Reader(signature).text());
      if (isRsa && algorithm !== rsaAlgorithm) {
        throw new Error(`the agent at ${path} is too old to sign with ${rsaAlgorithm}`);
      }
      return signature;
    },
  };
}

/**
 * The keys and certificates that the agent holds now, or those of `only` for which it can sign. With a `session`,
 * it leaves out those that are tied to other destinations.
 */
export async function agentSigners(
  path: string,
  signal: AbortSignal,
  only?: Identity[],
  session?: SessionProof,
): Promise<Signer[]> {
  const request = encodeMessage(REQUEST_IDENTITIES);
  let binding = session && bindingTo(session);
  // Many agents know of no binding, and some hang up at one. An agent that does know enforces it by itself.
  const bound =
    binding && (await exchange(path, request, signal, binding).catch(() => (binding = undefined)));
  const reply = bound ?? (await exchange(path, request, signal));
  const orTied = binding ? ', and name this host if you use its -h' : '';
  if (reply[0] !== IDENTITIES_ANSWER) throw new Error(`the agent at ${path} refused to list its keys`);
  const signers = readReply(path, reply, (reader) => {
    const found: Signer[] = [];
    for (let left = reader.uint32(); left > 0; left--) {
      found.push(agentSigner(path, binding, reader.bytes()));
      reader.bytes(); // comment
    }
    return found;
  });
  if (signers.length === 0)
    throw new EmptyAgent(`the agent at ${path} holds no keys, or is locked. Add one with ssh-add${orTied}`);
  if (!only) return signers;
  const chosen = only.flatMap(({ blob, keyBlob }) => {
    const held = [blob, keyBlob].find((each) => signers.some(({ publicBlob }) => publicBlob.equals(each)));
    return held ? agentSigner(path, binding, blob, held) : [];
  });
  if (chosen.length === 0)
    throw new Error(`the agent at ${path} holds none of publicKeys. Add one with ssh-add${orTied}`);
  return chosen;
}
