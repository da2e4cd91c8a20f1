import t from 'tap';
import { Liveness } from '../../dist/ssh/liveness.js';

t.test('pings that wait in one queue do not raise the round trip that hedging goes by', async (t) => {
  let now = 0;
  t.capture(performance, 'now', () => now);
  const replies = [];
  const keepalive = { intervalMs: 1e6, timeoutMs: 1e6 };
  const options = { keepalive, pings: true, firstGuessMs: 10, replied() {} };
  const liveness = new Liveness({ ping: (reply) => replies.push(reply) }, options);
  t.teardown(() => liveness.stop());
  const answerAfter = (ms) => ((now += ms), replies.splice(0).forEach((reply) => reply()));

  for (const pings of [1, 1, 5]) {
    for (let i = 0; i < pings; i++) liveness.ping();
    answerAfter(pings === 1 ? 10 : 3000);
  }
  t.equal(liveness.baseRttMs, 10);
  for (let i = 0; i < 3; i++) void (liveness.ping(), answerAfter(200));
  t.equal(liveness.baseRttMs, 200, 'a longer route does');
});
