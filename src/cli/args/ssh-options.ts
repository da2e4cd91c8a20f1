// Which of ssh's -o options the command obeys, ignores or refuses. One that it does not know is refused.
import { UsageError } from './usage-error.js';

export interface SshOption {
  /** In lower case. */
  keyword: string;
  /** As written, with any quotes. */
  value: string;
}

const words = (text: string): Set<string> => new Set(text.trim().toLowerCase().split(/\s+/));

const OBEYED = words(`
  AddressFamily BatchMode BindAddress CertificateFile ClearAllForwardings ConnectTimeout DynamicForward
  ExitOnForwardFailure GatewayPorts GlobalKnownHostsFile HostKeyAlias HostName IdentitiesOnly IdentityAgent
  IdentityFile KbdInteractiveAuthentication LocalForward LogLevel NoHostAuthenticationForLocalhost
  PermitRemoteOpen Port PreferredAuthentications ProxyCommand ProxyJump PubkeyAuthentication RemoteForward
  ServerAliveCountMax ServerAliveInterval StreamLocalBindMask StreamLocalBindUnlink StrictHostKeyChecking
  PasswordAuthentication User UserKnownHostsFile HashKnownHosts KbdInteractiveDevices NumberOfPasswordPrompts
  ForkAfterAuthentication IgnoreUnknown`);

/** Obeyed too, but only ssh can work out what they come to. */
export const NEED_SSH = words(`
  CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname CanonicalizeMaxDots
  CanonicalizePermittedCNAMEs CASignatureAlgorithms Ciphers HostKeyAlgorithms KexAlgorithms MACs RekeyLimit
  PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes RequiredRSASize RevokedHostKeys Tag`);

/**
 * With these ignored, we trust no more and give away no more than ssh would. They concern sessions, ssh's own output,
 * tuning, or a way to log in that we lack. The last line has those that ssh itself has retired, and one of macOS.
 */
const HARMLESS = words(`
  AddKeysToAgent Compression ControlMaster ControlPath ControlPersist EnableEscapeCommandline EnableSSHKeysign
  EscapeChar FingerprintHash ForwardAgent ForwardX11 ForwardX11Timeout ForwardX11Trusted GSSAPIAuthentication
  GSSAPIClientIdentity GSSAPIDelegateCredentials GSSAPIKexAlgorithms GSSAPIRenewalForcesRekey GSSAPIServerIdentity
  GSSAPITrustDNS HostbasedAcceptedAlgorithms HostbasedAuthentication HostbasedKeyTypes IPQoS LogVerbose
  ObscureKeystrokeTiming PermitLocalCommand RequestTTY SecurityKeyProvider SendEnv SessionType SetEnv SyslogFacility
  TunnelDevice UpdateHostKeys VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
  Cipher CompressionLevel Protocol RhostsRSAAuthentication RSAAuthentication UsePrivilegedPort UseRoaming UseKeychain`);

const HOST_KEYS = 'tunnelpool checks host keys only against known_hosts, by name';

/** To ignore these would skip a check, or leave undone what the user counts on. They may be turned off. */
export const REFUSED = {
  bindinterface: "give the interface's address with -b",
  channeltimeout: 'tunnelpool does not close idle connections',
  checkhostip: HOST_KEYS,
  gssapikeyexchange: HOST_KEYS,
  knownhostscommand: HOST_KEYS,
  localcommand: 'tunnelpool runs no local command',
  pkcs11provider: 'add the key to your agent with ssh-add -s',
  proxyusefdpass: 'a ProxyCommand must speak over its stdin and stdout',
  remotecommand: 'tunnelpool runs no remote command',
  tunnel: 'tunnelpool forwards no tun device',
  verifyhostkeydns: HOST_KEYS,
};

/** Their purpose is always served: tunnels are pinged, attempts go on for ever, and stdin is no session's. */
const ALWAYS_SERVED = words('ConnectionAttempts KeepAlive StdinNull TCPKeepAlive');

/** Older names. The last two are Debian's. */
const ALIASES = new Map([
  ['challengeresponseauthentication', 'kbdinteractiveauthentication'],
  ['protocolkeepalives', 'serveraliveinterval'],
  ['setuptimeout', 'serveraliveinterval'],
]);

/** Gives the option to obey, the name of one to warn of, or nothing if tunnelpool behaves that way in any case. */
export function parseSshOption(text: string): SshOption | { ignored: string } | undefined {
  const [, name = '', value = ''] = /^\s*(\w+)(?:\s*=\s*|\s+)(\S.*?)\s*$/.exec(text) ?? [];
  if (name === '') throw new UsageError(`-o ${text}: expected Key=Value`);
  const keyword = ALIASES.get(name.toLowerCase()) ?? name.toLowerCase();
  if (OBEYED.has(keyword) || NEED_SSH.has(keyword)) return { keyword, value };
  if (ALWAYS_SERVED.has(keyword)) return undefined;
  const isOff = /^"?(no|false|none)"?$/i.test(value);
  if (HARMLESS.has(keyword)) return isOff ? undefined : { ignored: `-o ${name}` };
  const reason = new Map(Object.entries(REFUSED)).get(keyword);
  if (reason === undefined)
    throw new UsageError(`-o ${name} is not supported: is it spelt as in ssh_config(5)?`);
  if (isOff) return undefined;
  throw new UsageError(`-o ${name}=${value} is not supported: ${reason}`);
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
