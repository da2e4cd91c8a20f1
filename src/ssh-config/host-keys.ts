import { existsSync } from 'node:fs';
import { devNull } from 'node:os';
import { insecureAcceptAnyHostKey, knownHosts } from '../index.js';
import type { HostKeyContext, HostKeyPolicy } from '../trust/host-key-policy.js';
import { isOn, valueOf, type SshSettings } from './ssh-settings.js';
import { expandHome } from './tokens.js';

/** ssh -G joins a list of files with spaces, and quotes none of those that hold one. */
function filesOf(settings: SshSettings, keyword: string): string[] {
  return (valueOf(settings, keyword)?.split(/ (?=\/|~|\.\.?\/|[A-Za-z]:[\\/])/) ?? [])
    .map(expandHome)
    .flatMap((file) => (/^([A-Za-z]:)?[\\/]/.test(file) || existsSync(file) ? [file] : file.split(' ')));
}

export function hostKeysOf(settings: SshSettings): HostKeyPolicy {
  const isLoopback = /^(localhost|127(\.\d+){3}|::1)$/.test(valueOf(settings, 'hostname') ?? '');
  const alias = valueOf(settings, 'hostkeyalias')?.toLowerCase();
  if (isLoopback && alias === undefined && isOn(settings, 'nohostauthenticationforlocalhost')) {
    return insecureAcceptAnyHostKey();
  }

  // With "no", ssh logs in past a changed key but then forwards nothing. For a tunnel that is accept-new.
  const acceptNew = /^(accept-new|no|false|off)$/i.test(valueOf(settings, 'stricthostkeychecking') ?? '');
  const own = filesOf(settings, 'userknownhostsfile');
  // New keys go to the first file, which must never be the system's.
  const files = [...(own.length > 0 ? own : [devNull]), ...filesOf(settings, 'globalknownhostsfile')];
  const policy = knownHosts({ files, acceptNew });

  // An alias is recorded with no port.
  const aliased = (context: HostKeyContext): HostKeyContext =>
    alias === undefined ? context : { ...context, hostname: alias, port: 22 };
  return {
    keyTypes: (context) => policy.keyTypes?.(aliased(context)) ?? [],
    async verify(key, context) {
      const verdict = await policy.verify(key, aliased(context));
      if (typeof verdict === 'boolean') return verdict;
      // Whoever configures through ssh has no hostKeys to set.
      const detail = verdict.detail.replace(/set hostKeys to .*/, 'set StrictHostKeyChecking=accept-new');
      return { ...verdict, detail };
    },
  };
}
