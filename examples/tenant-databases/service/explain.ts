// Says which fields of the form a failure is about.
import pg from 'pg';
import { type CheckResult, TunnelError } from 'tunnelpool';
import type { Field } from './settings.js';

export interface Problem {
  ok: false;
  /** The fields to mark. There are none if the fault is not in the form. */
  fields: Field[];
  /** Fit for the customer. Some of it is their server's text, so escape it in HTML. */
  message: string;
}

const BASTION: Field[] = ['bastionHost', 'bastionPort'];
const DATABASE: Field[] = ['databaseHost', 'databasePort'];

/** By the error's `option`, or else by its `phase`. */
const TUNNEL_FIELDS: Record<string, Field[]> = {
  host: ['bastionHost'],
  port: BASTION,
  username: ['bastionUser'],
  'keys[0]': ['hostKey'],
  'target.host': ['databaseHost'],
  resolve: ['bastionHost'],
  connect: BASTION,
  version: BASTION,
  handshake: BASTION,
  auth: ['bastionUser'],
  channel: DATABASE,
};

/** By PostgreSQL's SQLSTATE. */
const DATABASE_FIELDS: Record<string, Field[]> = {
  '28P01': ['databaseUser', 'databasePassword'],
  '28000': ['databaseUser'],
  '3D000': ['databaseName'],
  '42501': ['databaseUser', 'databaseName'],
};

export function explainCheck({ option, phase, message }: NonNullable<CheckResult['error']>): Problem {
  return { ok: false, fields: TUNNEL_FIELDS[option ?? phase ?? ''] ?? [], message };
}

export function explainThrown(error: unknown): Problem {
  if (error instanceof TunnelError) return explainCheck(error);
  if (error instanceof pg.DatabaseError)
    return { ok: false, fields: DATABASE_FIELDS[error.code ?? ''] ?? [], message: error.message };
  return { ok: false, fields: DATABASE, message: 'What listens here does not answer as PostgreSQL does' };
}
