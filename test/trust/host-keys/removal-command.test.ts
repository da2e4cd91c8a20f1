import { execSync } from 'node:child_process';
import { readFileSync } from 'node:fs';
import t from 'tap';
import { connect, knownHosts } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { fails, own } from '../../fixtures/scene.js';
import { fileWith } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';

t.test('the command that removes a changed key works where the path holds a quote', async (t) => {
  const sshd = await own(t, startSshd());
  const file = fileWith(`[${sshd.host}]:${sshd.port} ${makeKey().publicKey}\n`, "o'brien's hosts");
  const login = connect(sshd.address, { ...sshd.options, hostKeys: knownHosts({ files: [file] }) });
  const { message } = await fails(t, login, { reason: 'host-key-changed' });
  execSync(/ssh-keygen -R .*'/.exec(message)[0], { stdio: 'ignore' });
  t.equal(readFileSync(file, 'utf8').trim(), '');
});
