export { proxyCommand } from './proxy-command.js';
export type { ResolveHostOptions } from './options.js';
export { resolveHost } from './resolve-host.js';
export { sshSettings, type SshSettings, type SshSettingsOptions } from './ssh-settings.js';
