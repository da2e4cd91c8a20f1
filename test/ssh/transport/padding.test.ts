import { createRequire } from 'node:module';
import t from 'tap';
import { drawPaddingInBulk } from '../../../dist/ssh/transport/padding.js';

const { CIPHER_INFO, MAC_INFO, createCipher, init } = createRequire(import.meta.url)(
  'ssh2/lib/protocol/crypto.js',
);
await init;

function cipherOf(name, mac) {
  const [cipherInfo, macInfo] = [CIPHER_INFO[name], MAC_INFO[mac]];
  const keys = { cipherKey: Buffer.alloc(cipherInfo.keyLen), cipherIV: Buffer.alloc(cipherInfo.ivLen) };
  return createCipher({
    outbound: { onWrite() {}, seqno: 0, cipherInfo, ...keys, macInfo, macKey: Buffer.alloc(macInfo.len) },
  });
}

const shapeOf = (packet) => `${packet.length} ${packet.toString('hex', 0, 5)}`;

t.test("each packet has the cipher's own layout, and fresh padding", async (t) => {
  const sizes = [...Array(100).keys(), 32_777];
  for (const name of ['aes128-gcm@openssh.com', 'chacha20-poly1305@openssh.com', 'aes256-ctr', '3des-cbc']) {
    for (const mac of ['hmac-sha2-256', 'hmac-sha2-512-etm@openssh.com']) {
      const [plain, hooked] = [cipherOf(name, mac), cipherOf(name, mac)];
      drawPaddingInBulk(hooked);
      const shapes = (cipher) => sizes.map((size) => shapeOf(cipher.allocPacket(size)));
      t.same(shapes(hooked), shapes(plain), `${name} with ${mac}`);
    }
  }
  const cipher = cipherOf('aes128-gcm@openssh.com', 'hmac-sha2-256');
  drawPaddingInBulk(cipher);
  const paddings = Array.from({ length: 2000 }, () => cipher.allocPacket(15).toString('hex', 20, 36));
  t.equal(new Set(paddings).size, 2000);
});
