// What a host has to say during a login.
import type { SshSettings } from '../../ssh-config/index.js';
import { report } from './report.js';

/** Each line bears the host's name, so that none can pass for the command's own. */
export function linesFrom(host: string, ...texts: (string | undefined)[]): string[] {
  return texts
    .flatMap((text) => text?.split('\n') ?? [])
    .filter((line) => line.trim() !== '')
    .map((line) => `(${host}) ${line.replaceAll('\t', '    ')}`);
}

const REMEMBERED_BANNERS = 32;

/** Shows a destination's banners, and does not repeat them at each reconnect. As in ssh, LogLevel ERROR hushes them. */
export function bannerPrinter(settings: SshSettings): (text: string, context: { host: string }) => void {
  const isHushed = settings.get('loglevel')?.[0]?.toLowerCase() === 'error';
  let shown: string[] = [];
  return (text, { host }) => {
    const id = `${host}\n${text}`;
    if (isHushed || shown.includes(id)) return;
    shown = [id, ...shown].slice(0, REMEMBERED_BANNERS);
    for (const line of linesFrom(host, text)) report.info(line);
  };
}
