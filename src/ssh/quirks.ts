// Every test of a server's version line. Each says how some servers differ from the rest.

/** Dropbear's MAX_CMD_LEN. It ends the whole connection for a longer command. */
const DROPBEAR_COMMAND_BYTES = 9000;

export function isOpenSsh(serverVersion: string): boolean {
  return /^SSH-[\d.]+-OpenSSH_/.test(serverVersion);
}

function isDropbear(serverVersion: string): boolean {
  return /^SSH-[\d.]+-dropbear/i.test(serverVersion);
}

/** Other servers may allow a user one connection, and end it when a second logs in. */
export function allowsSeveralConnections(serverVersion: string): boolean {
  return isOpenSsh(serverVersion) || isDropbear(serverVersion);
}

/** These leave Nagle's algorithm on until a connection's first command starts, and stall under a large window. */
export function isOpenSshBefore10(serverVersion: string): boolean {
  return /^SSH-[\d.]+-OpenSSH_(for_Windows_)?\d\./.test(serverVersion);
}

/**
 * When a command exits, Dropbear's releases of 2022 to 2024 close every session that has not yet been given its own.
 * A Dropbear that hides its version may be one of them.
 */
export function closesWaitingSessions(serverVersion: string): boolean {
  return /^SSH-[\d.]+-dropbear(?:$|_202[234]\.)/i.test(serverVersion);
}

/** The longest command that the server survives. */
export function maxCommandBytes(serverVersion: string): number {
  return isDropbear(serverVersion) ? DROPBEAR_COMMAND_BYTES : Infinity;
}

/** The largest prime to ask for in a group exchange. Cisco's server hangs up on a request for more than 4,096 bits. */
export function maxGroupBits(serverVersion: string): number {
  return /^SSH-[\d.]+-Cisco-1\./.test(serverVersion) ? 4096 : Infinity;
}

/** OpenSSH 7.4 takes RSA signatures with SHA-2, and does not say so. */
export function hidesSha2(serverVersion: string): boolean {
  return /^SSH-[\d.]+-OpenSSH_7\.4/.test(serverVersion);
}

/** OpenSSH before 7.8 knows an RSA certificate only by its name with SHA-1. */
export function lacksSha2Certificates(serverVersion: string): boolean {
  return /^SSH-[\d.]+-OpenSSH_([2-6]\.|7\.[0-7])/.test(serverVersion);
}
