import t from 'tap';
import { createPool } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { refusal, sshdFor } from '../../fixtures/logins.js';
import { needs } from '../../fixtures/needs.js';
import { record, until } from '../../fixtures/waits.js';

const wrongKey = { privateKey: makeKey().privateKey };
const start = (t) => sshdFor(t, { flavour: 'openssh-10', penalties: true });
/** Past the number at which the first test shows a ban. */
const WRONG_ATTEMPTS = 5;

t.test('OpenSSH 10 bans an address whose logins fail in quick succession', needs.openssh10, async (t) => {
  const sshd = await start(t);
  await until(async () => (await refusal(sshd, { auth: wrongKey })).reason !== 'auth', 'a ban');
  await sshd.waitForLog(/drop connection.*penalty/);
  t.ok(sshd.log().match(/Failed publickey/g).length <= WRONG_ATTEMPTS);
});

t.test(
  'a pool with a wrong key is not banned, and connects once auth gives the right one',
  needs.openssh10,
  async (t) => {
    const sshd = await start(t);
    let calls = 0;
    const pool = createPool({
      ...sshd.options,
      hosts: [sshd.address],
      auth: () => (calls++ < WRONG_ATTEMPTS ? wrongKey : sshd.options.auth),
      // The shortest waits that a caller can ask for.
      backoff: { initialMs: 1, maxMs: 1 },
    });
    t.teardown(() => pool.close());
    const attempts = record(pool, 'attempt');
    await until(() => attempts.length > WRONG_ATTEMPTS, 'the attempt with the right key', 120_000);
    t.same(
      attempts.map(({ error }) => error?.reason),
      [...Array(WRONG_ATTEMPTS).fill('auth'), undefined],
    );
    t.notMatch(sshd.log(), /drop connection/);
  },
);
