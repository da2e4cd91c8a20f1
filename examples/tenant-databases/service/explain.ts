// Turns an error into advice for the customer. It reads only the error's fields, and passes on none of its text.
import pg from 'pg';
import { TunnelError } from 'tunnelpool';
import type { Field, Pin } from './settings.js';

export interface Problem {
  ok: false;
  /** The fields to mark. There are none if the fault is not in the form. */
  fields: Field[];
  advice: string;
  /** Show it, and send it back as `hostKey` if the customer accepts it. */
  newHostKey?: Pin;
}

export function problem(fields: Field[], advice: string): Problem {
  return { ok: false, fields, advice };
}

const BASTION: Field[] = ['bastionHost', 'bastionPort'];
const DATABASE: Field[] = ['databaseHost', 'databasePort'];

const badHost = (): Problem => problem(['bastionHost'], "Enter the bastion's public name or IP address.");
const tryLater = (): Problem => problem([], 'We could not connect just now. Try again in a minute.');

function explainOption(option = ''): Problem {
  // pinnedHostKeys calls its argument `keys`.
  if (option.startsWith('keys[')) return problem(['hostKey'], 'This is no host key. Run the test again.');
  switch (option) {
    case 'host':
      return badHost();
    case 'port':
      return problem(BASTION, 'Enter the port in its own field only.');
    case 'username':
      return problem(['bastionUser'], 'Enter a plain user name, and in this field only.');
    case 'auth.privateKey':
      return problem(['privateKey'], 'Paste the whole file of an Ed25519, ECDSA or RSA private key.');
    case 'auth.passphrase':
      return problem(['passphrase'], 'Enter the passphrase that unlocks this key.');
    case 'to.host':
    case 'to.path':
      return problem(['databaseHost'], "Enter the database's name or IP address, with no port.");
    default:
      return tryLater();
  }
}

function explainTunnel({ reason, phase, option, hostKey }: TunnelError): Problem {
  if (reason === 'config') return explainOption(option);
  if (reason === 'host-key-changed' && hostKey) {
    const { type, fingerprint } = hostKey;
    const advice =
      "The bastion's host key has changed. If you replaced the bastion, compare the fingerprints and " +
      'accept the new key. If not, someone may be posing as it.';
    return { ...problem(['hostKey'], advice), newHostKey: { type, fingerprint } };
  }
  // An SSH server does not say whether it was the user or the key that it refused.
  if (reason === 'auth')
    return problem(
      ['bastionUser', 'privateKey'],
      "The bastion refused the login. Check the user, and that its authorized_keys lists this key's public half.",
    );
  if (reason === 'target-prohibited')
    return problem(
      DATABASE,
      'The bastion forbids forwarding to this address. Check AllowTcpForwarding and PermitOpen in its ' +
        "sshd_config, and the key's options in authorized_keys.",
    );
  if (reason === 'target-unreachable' || (reason === 'timeout' && phase === 'channel'))
    return problem(DATABASE, 'The bastion cannot reach the database. Check its address and its firewall.');
  switch (phase) {
    case 'resolve':
      return badHost();
    case 'connect':
    case 'version':
      return problem(BASTION, 'No SSH server answers here. Check the address and your firewall.');
    case 'handshake':
      return problem(BASTION, 'We could not set up a secure connection. Update its SSH server or host key.');
    default:
      return tryLater();
  }
}

/** For a failure to connect. The codes are PostgreSQL's SQLSTATEs. */
export function explain(error: unknown): Problem {
  if (error instanceof TunnelError) return explainTunnel(error);
  if (!(error instanceof pg.DatabaseError))
    return problem(DATABASE, 'What listens here does not answer as PostgreSQL does. Check the port.');
  switch (error.code) {
    case '28P01':
      return problem(['databaseUser', 'databasePassword'], 'PostgreSQL refused this user and password.');
    case '28000':
      return problem(['databaseUser'], 'Let this user log in from the bastion: see pg_hba.conf.');
    case '3D000':
      return problem(['databaseName'], 'PostgreSQL has no database of this name.');
    case '42501':
      return problem(['databaseUser', 'databaseName'], 'Grant this user CONNECT on the database.');
    default:
      return problem([], 'PostgreSQL turned the connection down. Its log says why.');
  }
}
