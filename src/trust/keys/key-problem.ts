/** What is wrong with a key or certificate. Its message follows the option's name, and holds no secret. */
export class KeyProblem extends Error {}

/** A key of a size that SSH does not take. No wrong passphrase makes a key seem so. */
export class SizeProblem extends KeyProblem {}

/** The key may be sound: its passphrase is missing or wrong. */
export class PassphraseProblem extends KeyProblem {}

/** Gives a KeyProblem as a value. Any other error means damage, and is dropped: Node's quote the values that they refuse. */
export function orProblem<T>(read: () => T): T | KeyProblem {
  try {
    return read();
  } catch (thrown) {
    return thrown instanceof KeyProblem ? thrown : damaged();
  }
}

/** For a reader that throws at what is malformed. */
export function orUndefined<T>(read: () => T): T | undefined {
  try {
    return read();
  } catch {
    return undefined;
  }
}

export function cutShort(): KeyProblem {
  return new KeyProblem('is cut short. Copy the whole file, from its first line to its last');
}

export function damaged(): KeyProblem {
  return new KeyProblem('is damaged: some of its characters were changed or lost. Copy the file again');
}

export function missingPassphrase(): KeyProblem {
  return new PassphraseProblem(
    'is encrypted, and no passphrase was given. Give one, or load the key with ssh-add',
  );
}

export function wrongPassphrase(passphrase: string): KeyProblem {
  const hint = passphrase === passphrase.trim() ? '' : '. It starts or ends with a space or a line break';
  return new PassphraseProblem(`cannot be decrypted: the passphrase is wrong${hint}`);
}

/** `type` is named only if we know it: in a damaged key it could be any bytes of the secret. */
export function unsupportedType(type: string): KeyProblem {
  if (type.startsWith('sk-')) {
    return new KeyProblem(
      'is a hardware (FIDO) key, which works only through an agent. ' +
        'Load it with ssh-add, and give { agent: process.env.SSH_AUTH_SOCK }',
    );
  }
  const known = /^(?:ssh-)?(dss|dsa|ed448|x25519|x448|rsa-pss|secp256k1)$/.exec(type)?.[1];
  const what = known
    ? `is of type ${known.replace('dss', 'dsa').toUpperCase()}`
    : 'is of another type or curve';
  return new KeyProblem(
    `${what}, and only Ed25519, ECDSA (P-256, P-384, P-521) and RSA keys work. Make one with: ssh-keygen -t ed25519`,
  );
}
