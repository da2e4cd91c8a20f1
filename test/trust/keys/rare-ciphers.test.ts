import { execFileSync } from 'node:child_process';
import t from 'tap';
import { readPrivateKey } from '../../../dist/trust/keys/private-key.js';
import { openssl } from '../../fixtures/key-forms.js';

const plain = openssl(['genpkey', '-algorithm', 'ed25519']);
const wanted = readPrivateKey(plain).publicBlob.toString('base64');
const encrypted = (...flags) => openssl(['pkcs8', '-topk8', '-passout', 'pass:secret', ...flags], plain);

t.test('a key under AES key wrap is read', async (t) => {
  t.equal(readPrivateKey(encrypted('-v2', 'id-aes128-wrap'), 'secret').publicBlob.toString('base64'), wanted);
});

t.test("a key under a retired cipher is read with Node's legacy provider", async (t) => {
  const key = encrypted('-v1', 'PBE-MD5-DES', '-provider', 'legacy', '-provider', 'default');
  const script = `
    const { readPrivateKey } = await import('./dist/trust/keys/private-key.js');
    console.log(readPrivateKey(process.env.KEY, 'secret').publicBlob.toString('base64'));`;
  const args = ['--openssl-legacy-provider', '--input-type=module', '-e', script];
  t.equal(execFileSync(process.execPath, args, { env: { KEY: key }, encoding: 'utf8' }), `${wanted}\n`);
});
