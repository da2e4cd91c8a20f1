// Our judgement of every keyword that ssh -G prints.
import { configError } from '../core/check.js';
import { isOn, type SshSettings } from './ssh-settings.js';

const words = (text: string): string[] => text.trim().split(/\s+/);

/** By resolveHost, or by ssh -G on its way to the other values. */
const OBEYED = words(`
  AddressFamily BatchMode BindAddress CanonicalDomains CanonicalizeFallbackLocal CanonicalizeHostname
  CanonicalizeMaxDots CanonicalizePermittedCNAMEs CASignatureAlgorithms CertificateFile Ciphers ConnectTimeout
  GlobalKnownHostsFile HashKnownHosts Host HostKeyAlgorithms HostKeyAlias HostName IdentitiesOnly IdentityAgent
  IdentityFile IgnoreUnknown KbdInteractiveAuthentication KbdInteractiveDevices KexAlgorithms MACs
  NoHostAuthenticationForLocalhost NumberOfPasswordPrompts PasswordAuthentication Port PreferredAuthentications
  ProxyCommand ProxyJump PubkeyAcceptedAlgorithms PubkeyAcceptedKeyTypes PubkeyAuthentication RekeyLimit
  RequiredRSASize RevokedHostKeys ServerAliveCountMax ServerAliveInterval StrictHostKeyChecking Tag User UserKnownHostsFile`);

/** resolveHost opens no forward. The command does, and obeys these. */
const OF_FORWARDS = words(`
  ClearAllForwardings DynamicForward ExitOnForwardFailure GatewayPorts LocalForward PermitRemoteOpen RemoteForward
  StreamLocalBindMask StreamLocalBindUnlink`);

/** To go on without these would wait for bytes that never come. */
const REFUSED = ['ProxyUseFdpass'];

/** Without these a tunnel may fail where ssh's works, or lack a check that ssh makes. */
const WARNED = words(`
  BindInterface ChannelTimeout CheckHostIP GSSAPIKeyExchange HostbasedAuthentication KnownHostsCommand
  PKCS11Provider Tunnel VerifyHostKeyDNS`);

/**
 * With these ignored, we trust no more and give away no more than ssh does. They concern sessions, ssh's own output,
 * tuning, or a feature that we lack. Many systems turn GSSAPIAuthentication on for every host, so it gets no warning.
 */
const HARMLESS = words(`
  AddKeysToAgent Compression ConnectionAttempts ControlMaster ControlPath ControlPersist EnableEscapeCommandline
  EnableSSHKeysign EscapeChar FingerprintHash ForkAfterAuthentication ForwardAgent ForwardX11 ForwardX11Timeout
  ForwardX11Trusted GSSAPIAuthentication GSSAPIClientIdentity GSSAPIDelegateCredentials GSSAPIKexAlgorithms
  GSSAPIRenewalForcesRekey GSSAPIServerIdentity GSSAPITrustDNS HostbasedAcceptedAlgorithms HostbasedKeyTypes IPQoS
  LogLevel LogVerbose ObscureKeystrokeTiming PermitLocalCommand RemoteCommand RequestTTY SecurityKeyProvider SendEnv
  SessionType SetEnv StdinNull SyslogFacility TCPKeepAlive TunnelDevice UpdateHostKeys VersionAddendum VisualHostKey
  WarnWeakCrypto XAuthLocation`);

const JUDGED = new Set(
  [OBEYED, OF_FORWARDS, REFUSED, WARNED, HARMLESS, 'LocalCommand'].flat().map((each) => each.toLowerCase()),
);

export function unjudgedIn(settings: SshSettings): string[] {
  return [...settings.keys()].filter((keyword) => !JUDGED.has(keyword));
}

/** Refuses, or warns of, each setting that we do not obey and that may matter. */
export async function checkSupport(
  name: string,
  settings: SshSettings,
  readDefaults: () => Promise<SshSettings>,
  onWarning: (message: string) => void,
): Promise<void> {
  const isSet = (keyword: string): boolean => isOn(settings, keyword.toLowerCase());
  const refused = REFUSED.find(isSet);
  if (refused) throw configError(`${name}: ssh's configuration sets ${refused}, which is not supported`);
  const unheeded = WARNED.filter(isSet);
  if (isSet('PermitLocalCommand') && isSet('LocalCommand')) unheeded.push('LocalCommand');
  // A newer ssh prints keywords that we do not know. One that somebody has set may matter.
  for (const keyword of unjudgedIn(settings)) {
    const usual = (await readDefaults()).get(keyword);
    if (settings.get(keyword)?.join() !== usual?.join()) unheeded.push(keyword);
  }
  for (const keyword of unheeded) onWarning(`${name}: ${keyword} is not supported, and has no effect`);
}
