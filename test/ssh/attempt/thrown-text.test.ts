// What a caller's function throws may hold a secret, and a message travels to logs and to clients.
import { PassThrough } from 'node:stream';
import t from 'tap';
import { connect, createOnDemandPool, insecureAcceptAnyHostKey, TunnelError } from 'tunnelpool';
import { proxyCommand } from 'tunnelpool/ssh-config';
import { failingDialer } from '../../fixtures/dialers.js';
import { makeKey } from '../../fixtures/keys.js';
import { sshdFor } from '../../fixtures/logins.js';
import { fails, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { rejection, until } from '../../fixtures/waits.js';

const sshd = await sshdFor(t, { flavour: 'openssh', password: 'hunter2', keyboardInteractive: true });
const { address, options } = sshd;
const onDemand = await own(t, createOnDemandPool({ ...options, allowAddress: (ip) => ip === sshd.host }));
let tenants = 0;

/** Each gives the error of a host's first attempt. */
const ways = {
  connect: (_, host) => rejection(connect(host, options)),
  createPool(t, host) {
    const pool = poolOf(t, sshd, { hosts: [host] });
    return until(() => pool.status()[0].lastError);
  },
  async createOnDemandPool(_, host) {
    const id = `tenant ${++tenants}`;
    const dial = rejection(onDemand.host(id, host).dial(address));
    const error = await new Promise((resolve) =>
      onDemand.on('attempt', (event) => event.host === id && resolve(event.error)),
    );
    await onDemand.evict(id);
    await dial;
    return error;
  },
};

for (const [way, errorOf] of Object.entries(ways)) {
  t.test(`in ${way}, what a caller's function threw is only the cause`, async (t) => {
    const cause = new Error('secret');
    const fail = () => Promise.reject(cause);
    const entries = [
      { auth: fail },
      { auth: { password: fail } },
      { auth: { keyboardInteractive: fail } },
      { hostKeys: { verify: fail } },
      { hostKeys: { ...insecureAcceptAnyHostKey(), keyTypes: fail } },
      { host: 'db.test', lookup: fail },
      {
        allowAddress() {
          throw cause;
        },
      },
      { via: failingDialer(cause) },
      { via: { dial: async () => new PassThrough({ write: (_chunk, _encoding, done) => done(cause) }) } },
      { via: { dial: async () => new PassThrough().destroy(cause) } },
      { jump: [{ host: address, auth: fail }] },
    ];
    for (const entry of entries) {
      const error = await errorOf(t, { host: address, ...entry });
      t.notMatch(error.message, /secret/);
      t.ok([error.cause, error.cause?.cause].includes(cause), error.message);
    }
  });

  t.test(`in ${way}, our own check of what a function gave is quoted`, async (t) => {
    const { privateKey } = makeKey({ passphrase: 'right', type: 'ecdsa', format: 'PEM' });
    t.match((await errorOf(t, { host: address, auth: () => ({ privateKey }) })).message, /is encrypted/);
  });
}

t.test("the errors of our own dialers are quoted, but not to a stranger's host", async (t) => {
  const via = await tunnelTo(t, sshd, { address: { host: address, name: 'our-gate' } });
  await fails(
    t,
    connect('127.0.0.1:1', { ...options, via }),
    { reason: 'unreachable' },
    /our-gate.*refused/i,
  );
  const { message } = await ways.createOnDemandPool(t, { host: '127.0.0.1:1', via });
  t.match(message, /through via: ECONNREFUSED$/);

  const command = { host: address, via: proxyCommand('echo secret >&2; exit 3') };
  t.match((await ways.createPool(t, command)).message, /status 3, and said: secret/);
  for (const host of [command, { host: address, via: failingDialer(new TunnelError('auth', 'secret')) }])
    t.notMatch((await ways.createOnDemandPool(t, host)).message, /secret/);
});
