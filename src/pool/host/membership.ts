import { canonicalHost, checkTargetHost, formatAddress, maskPassword } from '../../core/address.js';
import { checkArray, configError } from '../../core/check.js';
import { messageOf, TunnelError } from '../../core/errors.js';
import { type Defaults, hostSettings, type HostSettings, identityOf } from '../../ssh/settings.js';

/** An entry of `hosts` that was refused. */
export interface BadEntry {
  name: string;
  /** Its targets must not go to hosts that cannot reach them. */
  serves: string[];
  error: TunnelError;
}

/** Makes the most of an entry, whatever it is. */
function badEntry(entry: unknown, index: number, defaultPort: number, error: TunnelError): BadEntry {
  const { name, host, port, serves } = Object(entry) as Record<string, unknown>;
  const address =
    typeof host === 'string' && formatAddress({ host, port: typeof port === 'number' ? port : defaultPort });
  const given = [entry, name, address].find((each) => typeof each === 'string' && each !== '');
  const shown = typeof given === 'string' ? maskPassword(given) : `hosts[${index}]`;
  try {
    return { name: shown, serves: checkArray('serves', serves, checkTargetHost).map(canonicalHost), error };
  } catch {
    return { name: shown, serves: [], error };
  }
}

/** Checks each entry of `hosts` on its own. Of those with one name, the first counts. */
export function checkHosts(hosts: unknown, defaults: Defaults): Map<string, HostSettings | BadEntry> {
  const wanted = new Map<string, HostSettings | BadEntry>();
  for (const [index, entry] of checkArray('hosts', hosts, (_, each) => each).entries()) {
    let host: HostSettings | BadEntry;
    try {
      host = hostSettings(entry, defaults);
    } catch (cause) {
      const error = cause instanceof TunnelError ? cause : configError(messageOf(cause), cause);
      host = badEntry(entry, index, defaults.port, error);
    }
    if (wanted.has(host.name)) {
      const message = `an earlier host has the name "${host.name}". Give each its own`;
      host = {
        name: `${host.name} (hosts[${index}])`,
        serves: [],
        error: configError(message, undefined, 'name'),
      };
    }
    wanted.set(host.name, host);
  }
  return wanted;
}

/** Equal for two entries of one name, if the host that was made for one can stay for the other. */
export function identityOfEntry(entry: HostSettings | BadEntry): string {
  return 'error' in entry ? JSON.stringify([entry.error.message, entry.serves]) : identityOf(entry);
}
