// Which of ssh's -o options the command takes. One that it would not obey is refused, never dropped.
import { UsageError } from './usage-error.js';

export interface SshOption {
  /** In lower case. */
  keyword: string;
  /** As written, with any quotes. */
  value: string;
}

const words = (text: string): Set<string> => new Set(text.trim().toLowerCase().split(/\s+/));

const OBEYED = words(`
  AddressFamily BatchMode CertificateFile ClearAllForwardings ConnectTimeout DynamicForward
  ExitOnForwardFailure GatewayPorts GlobalKnownHostsFile HostKeyAlias HostName IdentitiesOnly IdentityAgent
  IdentityFile KbdInteractiveAuthentication LocalForward LogLevel NoHostAuthenticationForLocalhost
  PermitRemoteOpen Port PreferredAuthentications ProxyCommand ProxyJump PubkeyAuthentication RemoteForward
  ServerAliveCountMax ServerAliveInterval StreamLocalBindMask StreamLocalBindUnlink StrictHostKeyChecking
  PasswordAuthentication User UserKnownHostsFile HashKnownHosts KbdInteractiveDevices NumberOfPasswordPrompts`);

/** Obeyed too, but only ssh can work out what they come to. */
export const NEED_SSH = words(`
  CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname CanonicalizeMaxDots
  CanonicalizePermittedCNAMEs CASignatureAlgorithms Ciphers HostKeyAlgorithms KexAlgorithms MACs RekeyLimit
  PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes RequiredRSASize RevokedHostKeys Tag`);

/** Features that we lack, so that turning them off asks for what holds anyway. */
const ALWAYS_OFF = words(`
  AddKeysToAgent CheckHostIP Compression ControlMaster ControlPath ControlPersist EscapeChar
  ForkAfterAuthentication ForwardAgent ForwardX11 ForwardX11Trusted GSSAPIAuthentication
  GSSAPIDelegateCredentials HostbasedAuthentication PermitLocalCommand
  RemoteCommand RequestTTY SessionType Tunnel UpdateHostKeys VerifyHostKeyDNS VisualHostKey`);

/** Their purpose is always served: tunnels are pinged, attempts go on for ever, and stdin is no session's. */
const ALWAYS_SERVED = words('ConnectionAttempts StdinNull TCPKeepAlive');

/** Returns nothing for an option that asks for what always holds. */
export function parseSshOption(text: string): SshOption | undefined {
  const [, name = '', value = ''] = /^\s*(\w+)(?:\s*=\s*|\s+)(\S.*?)\s*$/.exec(text) ?? [];
  if (name === '') throw new UsageError(`-o ${text}: expected Key=Value`);
  const keyword = name.toLowerCase().replace('challengeresponse', 'kbdinteractive');
  if (OBEYED.has(keyword) || NEED_SSH.has(keyword)) return { keyword, value };
  if (ALWAYS_SERVED.has(keyword)) return undefined;
  if (!ALWAYS_OFF.has(keyword)) throw new UsageError(`-o ${name} is not supported`);
  if (/^"?(no|false|none)"?$/i.test(value)) return undefined;
  throw new UsageError(`-o ${name}=${value} is not supported: ${name} is always off`);
}

/** A value as one word of ssh's configuration. */
export function quote(value: string): string {
  return /^[\w@.,:/+^~-]+$/.test(value) ? value : `"${value.replace(/["\\]/g, '\\$&')}"`;
}

/** The words of a value, without their quotes. */
export function unquote(value: string): string[] {
  return Array.from(value.matchAll(/(?:\\.|"(?:\\.|[^"])*"|'[^']*'|\S)+/g), ([word]) =>
    word.replace(
      /\\(["'\\ ])|"((?:\\.|[^"])*)"|'([^']*)'/g,
      (_, escaped?: string, double?: string, single?: string) =>
        escaped ?? double?.replace(/\\(["'\\])/g, '$1') ?? single ?? '',
    ),
  );
}
