import { configError } from '../core/check.js';
import { clip } from '../core/text.js';
import type { HostOptions } from '../index.js';
import { DEFAULT_ALGORITHMS, KINDS, SSH_KEYWORDS, supportedAlgorithms } from '../ssh/transport/algorithms.js';
import { valueOf, type SshSettings } from './ssh-settings.js';

/** ssh -G prints every list, chosen or not. Only one that differs from ssh's own default replaces ours. */
export async function algorithmsOf(
  name: string,
  settings: SshSettings,
  readDefaults: () => Promise<SshSettings>,
  onWarning: (message: string) => void,
): Promise<Pick<HostOptions, 'algorithms'>> {
  const algorithms: NonNullable<HostOptions['algorithms']> = {};
  for (const kind of KINDS) {
    const keyword = SSH_KEYWORDS[kind];
    const list = valueOf(settings, keyword.toLowerCase());
    if (list === undefined) continue;
    const usual = valueOf(await readDefaults(), keyword.toLowerCase());
    if (list === usual) continue;

    const names = list.split(',');
    // One who only adds to the list or takes from its tail has not asked for ssh's favourite, which is slow here.
    // Host keys keep ssh's order, since a certificate is never moved ahead in a list that was given.
    const takesOurOrder = kind !== 'hostKey' && names[0] === usual?.split(',')[0];
    const order = takesOurOrder ? [...DEFAULT_ALGORITHMS[kind], ...names] : names;
    const supported = supportedAlgorithms(kind);
    const usable = [...new Set(order)].filter((each) => names.includes(each) && supported.includes(each));
    if (usable.length === 0) {
      throw configError(
        `${name}: ${keyword} allows only ${clip(list)}, which we lack. Add one of ${supported.join(', ')}`,
      );
    }
    // Whoever names an exchange may be counting on it against a quantum computer. What a `+` kept was not named.
    const named = usual && list.startsWith(`${usual},`) ? list.slice(usual.length + 1).split(',') : names;
    const lacking = named.filter((each) => !supported.includes(each));
    if (kind === 'kex' && lacking.length > 0) {
      onWarning(`${name}: ${keyword} has ${clip(lacking.join())}, which we lack. We offer ${usable.join()}`);
    }
    algorithms[kind] = usable;
  }
  return Object.keys(algorithms).length > 0 ? { algorithms } : {};
}
