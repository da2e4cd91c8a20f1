// Every TCP connection reads into one buffer. The kernel decides where its reads end, so a stream that is cut at will
// stands in, and spoils each chunk once it has been given.
import { createConnection } from 'node:net';
import { Duplex } from 'node:stream';
import t from 'tap';
import { own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';

const sshd = await own(t, startSshd({ flavour: 'openssh', config: ['RekeyLimit 16K'] }));
const echo = await own(t, startEcho());

/** `cuts` gives the offsets at which one read is split. */
function lending(cuts) {
  const landing = Buffer.alloc(64 * 1024);
  const dial = async () => {
    const socket = createConnection({ host: sshd.host, port: sshd.port, noDelay: true }).on(
      'error',
      () => {},
    );
    const stream = new Duplex({
      read() {},
      write: (chunk, _, done) => void socket.write(chunk, () => done()),
      destroy: (error, done) => (socket.destroy(), done(error)),
    });
    const give = (read) => {
      let start = 0;
      for (const end of [...cuts(read.length), read.length].filter((each) => each > 0)) {
        stream.emit('data', landing.subarray(0, read.copy(landing, 0, start, (start = end))));
        landing.fill(0xff, 0, read.length);
      }
    };
    stream.once('resume', () => socket.on('data', give));
    return stream;
  };
  return { dial };
}

for (const algorithms of [
  { cipher: ['aes128-gcm@openssh.com'] },
  { cipher: ['chacha20-poly1305@openssh.com'], kex: ['diffie-hellman-group-exchange-sha256'] },
  { cipher: ['aes256-ctr'], mac: ['hmac-sha2-256-etm@openssh.com'] },
]) {
  for (const [name, cuts] of Object.entries({
    'after a packet': () => [],
    'within a MAC': (length) => [length - 5],
    anywhere: (length) =>
      Array.from({ length: Math.floor((length - 1) / 37) }, (_, index) => (index + 1) * 37),
  })) {
    t.test(`nothing is kept of a read that ends ${name}, under ${algorithms.cipher[0]}`, async (t) => {
      const tunnel = await tunnelTo(t, sshd, { algorithms, via: lending(cuts) });
      const text = Array.from({ length: 20_000 }, (_, index) => index).join();
      t.ok((await roundTrip(await tunnel.dial(echo.address), text)) === text);
    });
  }
}
