// Reused upload packets and shared reads must be right under each way in which ssh2 lays out a packet.
import { execFile } from 'node:child_process';
import { promisify } from 'node:util';
import ssh2Crypto from 'ssh2/lib/protocol/crypto.js';
import t from 'tap';
import { need, NO_BINDING } from '../../fixtures/needs.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startEcho } from '../../fixtures/targets.js';

const sshd = await startSshd({ flavour: 'openssh', config: ['RekeyLimit 3M'] });
const echo = await startEcho();
t.teardown(() => Promise.all([sshd.close(), echo.close()]));

const ALGORITHMS = [
  { cipher: ['aes128-gcm@openssh.com'] },
  { cipher: ['chacha20-poly1305@openssh.com'] },
  { cipher: ['aes256-ctr'], mac: ['hmac-sha2-256-etm@openssh.com'] },
  { cipher: ['aes128-ctr'], mac: ['hmac-sha2-512'] },
];

const client = `
  import { randomBytes } from 'node:crypto';
  import { connect, insecureAcceptAnyHostKey } from 'tunnelpool';
  const { host, target, username, auth, all } = JSON.parse(process.env.JOB);
  for (const algorithms of all) {
    const tunnel = await connect(host, { username, auth, algorithms, hostKeys: insecureAcceptAnyHostKey() });
    const whole = await Promise.all([1, 2].map(async () => {
      const [sent, chunks] = [randomBytes(5 << 20), []];
      // The chunks are kept, so a buffer that was used again would show.
      for await (const chunk of (await tunnel.dial(target)).end(sent)) chunks.push(chunk);
      return Buffer.concat(chunks).equals(sent);
    }));
    console.log(algorithms.cipher[0], ...whole);
    await tunnel.close();
  }`;

for (const flags of [[], ['--no-addons']]) {
  t.test(
    `two bulk streams come back whole ${flags.length ? 'without' : 'with'} the native binding`,
    need(flags.length || ssh2Crypto.bindingAvailable, NO_BINDING),
    async (t) => {
      const JOB = JSON.stringify({
        ...sshd.options,
        host: sshd.address,
        target: echo.address,
        all: ALGORITHMS,
      });
      const args = [...flags, '--input-type=module', '--eval', client];
      const { stdout } = await promisify(execFile)(process.execPath, args, { env: { ...process.env, JOB } });
      t.equal(stdout, ALGORITHMS.map(({ cipher }) => `${cipher[0]} true true\n`).join(''));
    },
  );
}
