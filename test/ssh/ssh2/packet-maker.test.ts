import { createRequire } from 'node:module';
import t from 'tap';
import { PacketMaker } from '../../../dist/ssh/ssh2/packet-maker.js';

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
      const [cipher, maker] = [cipherOf(name, mac), new PacketMaker(cipherOf(name, mac))];
      const shapes = (make) => sizes.map((size) => shapeOf(make(size)));
      t.same(
        shapes((size) => maker.make(size)),
        shapes((size) => cipher.allocPacket(size)),
        `${name} with ${mac}`,
      );
    }
  }
  const maker = new PacketMaker(cipherOf('aes128-gcm@openssh.com', 'hmac-sha2-256'));
  const paddings = Array.from({ length: 2000 }, () => maker.make(15).toString('hex', 20, 36));
  t.equal(new Set(paddings).size, 2000);
});

t.test('a packet is used again only once the kernel has it', async (t) => {
  const maker = new PacketMaker(cipherOf('aes128-gcm@openssh.com', 'hmac-sha2-256'));
  const packets = Array.from({ length: 40 }, () => maker.recycle(32_777, false));
  t.equal(new Set(packets).size, 40);
  t.ok(maker.recycle(32_777, true) === packets[0]);
});
