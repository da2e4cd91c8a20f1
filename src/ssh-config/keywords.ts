// Our judgement of every keyword of ssh's configuration, for resolveHost and for the command's -o.
import { configError } from '../core/check.js';
import { isOn, type SshSettings } from './ssh-settings.js';

const KEYWORDS = {
  /** By resolveHost, or by the command where they concern forwards, its log or the background. */
  obeyed: `
    AddressFamily BatchMode BindAddress CertificateFile ClearAllForwardings ConnectTimeout DynamicForward
    ExitOnForwardFailure ForkAfterAuthentication GatewayPorts GlobalKnownHostsFile HashKnownHosts HostKeyAlias HostName
    IdentitiesOnly IdentityAgent IdentityFile IgnoreUnknown KbdInteractiveAuthentication KbdInteractiveDevices
    LocalForward LogLevel NoHostAuthenticationForLocalhost NumberOfPasswordPrompts PasswordAuthentication
    PermitRemoteOpen Port PreferredAuthentications ProxyCommand ProxyJump PubkeyAuthentication RemoteForward
    ServerAliveCountMax ServerAliveInterval StreamLocalBindMask StreamLocalBindUnlink StrictHostKeyChecking User
    UserKnownHostsFile`,

  /** Obeyed too, but only ssh can work out what they come to. */
  'through-ssh': `
    CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname CanonicalizeMaxDots CanonicalizePermittedCNAMEs
    CASignatureAlgorithms Ciphers HostKeyAlgorithms KexAlgorithms MACs PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes
    RekeyLimit RequiredRSASize RevokedHostKeys Tag`,

  /** Their purpose is always served: tunnels are pinged, attempts go on for ever, and stdin is no session's. */
  served: 'ConnectionAttempts KeepAlive StdinNull TCPKeepAlive',

  /**
   * With these ignored, we trust no more and give away no more than ssh does. They concern sessions, ssh's own output,
   * tuning, or a way to log in that we lack. The last line has those that ssh itself has retired, and one of macOS.
   */
  harmless: `
    AddKeysToAgent Compression ControlMaster ControlPath ControlPersist EnableEscapeCommandline EnableSSHKeysign
    EscapeChar FingerprintHash ForwardAgent ForwardX11 ForwardX11Timeout ForwardX11Trusted GSSAPIAuthentication
    GSSAPIClientIdentity GSSAPIDelegateCredentials GSSAPIKexAlgorithms GSSAPIRenewalForcesRekey GSSAPIServerIdentity
    GSSAPITrustDNS HostbasedAcceptedAlgorithms HostbasedAuthentication HostbasedKeyTypes IPQoS LogVerbose
    ObscureKeystrokeTiming PermitLocalCommand RequestTTY SecurityKeyProvider SendEnv SessionType SetEnv SyslogFacility
    TunnelDevice UpdateHostKeys VersionAddendum VisualHostKey WarnWeakCrypto XAuthLocation
    Cipher CompressionLevel Protocol RhostsRSAAuthentication RSAAuthentication UsePrivilegedPort UseRoaming UseKeychain`,
};

const HOST_KEYS = 'tunnelpool checks host keys only against known_hosts, by name';

/** To ignore these would skip a check, or leave undone what the user counts on. Each has what the command says of it. */
export const LACKING = {
  BindInterface: "give the interface's address with -b",
  ChannelTimeout: 'tunnelpool does not close idle connections',
  CheckHostIP: HOST_KEYS,
  GSSAPIKeyExchange: HOST_KEYS,
  KnownHostsCommand: HOST_KEYS,
  LocalCommand: 'tunnelpool runs no local command',
  PKCS11Provider: 'add the key to your agent with ssh-add -s',
  ProxyUseFdpass: 'a ProxyCommand must speak over its stdin and stdout',
  RemoteCommand: 'tunnelpool runs no remote command',
  Tunnel: 'tunnelpool forwards no tun device',
  VerifyHostKeyDNS: HOST_KEYS,
};

type Support = keyof typeof KEYWORDS | { lacking: string };

const SUPPORT = new Map<string, Support>();
for (const [support, names] of Object.entries(KEYWORDS)) {
  for (const name of names.trim().split(/\s+/)) SUPPORT.set(name.toLowerCase(), support as Support);
}
for (const [name, lacking] of Object.entries(LACKING)) SUPPORT.set(name.toLowerCase(), { lacking });

/** Takes a keyword in lower case, and gives nothing for one that we do not know. */
export function supportOf(keyword: string): Support | undefined {
  return SUPPORT.get(keyword);
}

export function unjudgedIn(settings: SshSettings): string[] {
  return [...settings.keys()].filter((keyword) => keyword !== 'host' && !SUPPORT.has(keyword));
}

/** Refuses, or warns of, each setting that we do not obey and that may matter. */
export async function checkSupport(
  name: string,
  settings: SshSettings,
  readDefaults: () => Promise<SshSettings>,
  onWarning: (message: string) => void,
): Promise<void> {
  const isSet = (keyword: string): boolean => isOn(settings, keyword.toLowerCase());
  // To go on would wait for bytes that never come.
  if (isSet('ProxyUseFdpass'))
    throw configError(`${name}: ssh's configuration sets ProxyUseFdpass, which is not supported`);
  // A login may fail without HostbasedAuthentication. Many systems turn GSSAPIAuthentication on for every host, so it
  // gets no warning. Nor does a configured RemoteCommand, which is meant for a person's sessions.
  const unheeded = [...Object.keys(LACKING), 'HostbasedAuthentication']
    .filter((keyword) => isSet(keyword) && keyword !== 'RemoteCommand')
    .filter((keyword) => keyword !== 'LocalCommand' || isSet('PermitLocalCommand'));
  // A newer ssh prints keywords that we do not know. One that somebody has set may matter.
  for (const keyword of unjudgedIn(settings)) {
    const usual = (await readDefaults()).get(keyword);
    if (settings.get(keyword)?.join() !== usual?.join()) unheeded.push(keyword);
  }
  for (const keyword of unheeded) onWarning(`${name}: ${keyword} is not supported, and has no effect`);
}
