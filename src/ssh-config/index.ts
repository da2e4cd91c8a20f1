export { proxyCommand } from './proxy-command.js';
export { resolveHost, type ResolveHostOptions } from './resolve-host.js';
export { sshSettings, type SshSettings, type SshSettingsOptions } from './ssh-settings.js';
