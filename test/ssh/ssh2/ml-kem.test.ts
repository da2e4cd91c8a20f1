import crypto from 'node:crypto';
import t from 'tap';
import { hostAuthorities } from 'tunnelpool';
import { hostCertificate } from '../../fixtures/host-certificates.js';
import { makeKey } from '../../fixtures/keys.js';
import { needs } from '../../fixtures/needs.js';
import { NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { fileWith } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';

const ML_KEM = 'mlkem768x25519-sha256';

t.test('with OpenSSH 10', needs.openssh10, async (t) => {
  const [ca, key] = [makeKey(), makeKey()];
  const config = [
    `HostCertificate ${fileWith(hostCertificate(ca, key))}`,
    'LogLevel DEBUG1',
    'RekeyLimit 64K',
  ];
  const sshd = await own(t, startSshd({ flavour: 'openssh-10', hostKeys: [key], config }));
  const echo = await own(t, startEcho());
  const hostKeys = hostAuthorities([ca.publicKey]);

  await t.test(
    "it is the default, also in the host's rekeys and in ours, beside a certificate",
    async (t) => {
      const native =
        'decapsulate' in crypto ? t.capture(crypto, 'decapsulate', crypto.decapsulate) : undefined;
      const text = 'x'.repeat(200_000);
      const chosen = () => sshd.log().match(/(?<=kex: algorithm: )\S+/g) ?? [];
      for (const rekey of [undefined, { bytes: 16 }]) {
        const before = chosen().length;
        const tunnel = await tunnelTo(t, sshd, { hostKeys, rekey });
        t.ok((await roundTrip(await tunnel.dial(echo.address), text)) === text);
        t.ok(chosen().length > before + 1, 'it rekeyed');
      }
      t.same([...new Set(chosen())], [ML_KEM]);
      if (native) t.ok(native.calls.length >= 4, "with Node's own ML-KEM");
    },
  );

  await t.test('a fleet that starts with it holds no turn', async (t) => {
    const hosts = Array.from({ length: 40 }, (_, index) => ({ host: sshd.address, name: `node-${index}` }));
    const deadlines = { versionMs: NEVER_MS, handshakeMs: NEVER_MS, authMs: NEVER_MS, dialMs: NEVER_MS };
    const options = { hosts, hostKeys, deadlines, algorithms: { kex: [ML_KEM] } };
    const { cpuMs } = await longestStall(() => poolOf(t, sshd, options).ready({ count: hosts.length }));
    t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
  });
});
