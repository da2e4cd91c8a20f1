import type { HostKey } from 'tunnelpool';

export type Pin = Pick<HostKey, 'type' | 'fingerprint'>;

/** What a customer types into the form. */
export interface Settings {
  bastionHost: string;
  bastionPort: number;
  bastionUser: string;
  /** As the bastion sees it. */
  databaseHost: string;
  databasePort: number;
  databaseName: string;
  databaseUser: string;
  databasePassword: string;
  /** The bastion's key. A form sends it to accept the `newHostKey` of an answer. */
  hostKey?: Pin;
}

export type Field = keyof Settings;

const PORTS = ['bastionPort', 'databasePort'] as const;
const TEXTS = [
  'bastionHost',
  'bastionUser',
  'databaseHost',
  'databaseName',
  'databaseUser',
  'databasePassword',
] as const;

/** For a missing field, pg would send this process's PGUSER or PGPASSWORD. */
export function missingFields(settings: Settings): Field[] {
  const isPort = (port: number): boolean => Number.isInteger(port) && port >= 1 && port <= 65535;
  return [
    ...TEXTS.filter((field) => typeof settings[field] !== 'string' || settings[field] === ''),
    ...PORTS.filter((field) => !isPort(settings[field])),
  ];
}
