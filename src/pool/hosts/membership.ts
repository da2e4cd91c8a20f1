import { checkArray, configError } from '../../core/check.js';
import { messageOf, TunnelError } from '../../core/errors.js';
import { type Defaults, hostSettings, type HostSettings, identityOf } from '../../ssh/settings.js';
import { BadEntry } from './bad-entry.js';
import type { Entry } from './host-set.js';
import { Supervisor } from './supervisor.js';

/** Checks each entry of `hosts` on its own. Of those with one name, the first counts. */
export function checkHosts(hosts: unknown, defaults: Defaults): Map<string, HostSettings | BadEntry> {
  const wanted = new Map<string, HostSettings | BadEntry>();
  for (const [index, entry] of checkArray('hosts', hosts, (_, each) => each).entries()) {
    let host: HostSettings | BadEntry;
    try {
      host = hostSettings(entry, defaults);
    } catch (cause) {
      const error = cause instanceof TunnelError ? cause : configError(messageOf(cause), cause);
      host = BadEntry.of(entry, index, defaults.port, error);
    }
    if (wanted.has(host.name)) {
      const error = configError(
        `an earlier host has the name "${host.name}". Give each its own`,
        undefined,
        'name',
      );
      host = new BadEntry(`${host.name} (hosts[${index}])`, [], error);
    }
    wanted.set(host.name, host);
  }
  return wanted;
}

/** Whether an entry that the pool has can stay for one of the same name. */
export function canStay(entry: Entry, wanted: HostSettings | BadEntry): boolean {
  if (wanted instanceof BadEntry) {
    const summary = ({ lastError, serves }: Entry): string => JSON.stringify([lastError?.message, serves]);
    return entry instanceof BadEntry && summary(entry) === summary(wanted);
  }
  return entry instanceof Supervisor && identityOf(entry.settings) === identityOf(wanted);
}
