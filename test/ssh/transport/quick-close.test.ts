// A real host cannot be relied on to answer within a millisecond, so its messages are played to the multiplexer.
import FakeTimers from '@sinonjs/fake-timers';
import t from 'tap';
import { Multiplexer } from '../../../dist/ssh/transport/multiplexer.js';

const TARGET = { host: 'db', port: 5432 };

/** Opens a channel, takes the steps, and gives what the writer was told. */
function told(request, openMs, ...steps) {
  const log = [];
  const multiplexer = new Multiplexer({
    protocol: { session() {}, directTcpip() {}, channelEOF() {}, channelClose() {} },
    received: () => log.push('received'),
    sentQuickClose: () => log.push('quick'),
  });
  const host = multiplexer.handlers();
  const clock = FakeTimers.install({ toFake: ['performance'] });
  let channel;
  multiplexer.open(request, 65536, (opened) => (channel = opened));
  clock.tick(openMs);
  host.CHANNEL_OPEN_CONFIRMATION(null, { recipient: 0, sender: 7, window: 65536, packetSize: 32768 });
  clock.uninstall();
  for (const step of steps) {
    if (step in channel) channel[step]();
    else host[step](null, 0);
  }
  return log;
}

t.test('a close is quick only on a local host, for a socket that is still open', async (t) => {
  t.same(told(TARGET, 0.3, 'close', 'close'), ['quick']);
  t.same(told(TARGET, 50, 'close'), []);
  t.same(told(TARGET, 0.3, 'eof', 'close'), []);
  t.same(told('session', 0.3, 'close'), []);
  t.notOk(told(TARGET, 0.3, 'CHANNEL_CLOSE', 'close').includes('quick'));
});

t.test("the host's close is acknowledged once, whether or not its EOF came earlier", async (t) => {
  t.same(told(TARGET, 0.3, 'close', 'CHANNEL_CLOSE'), ['quick', 'received']);
  t.same(told(TARGET, 0.3, 'CHANNEL_EOF', 'close', 'CHANNEL_CLOSE'), ['received', 'quick', 'received']);
});
