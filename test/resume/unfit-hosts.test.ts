// Hosts on which the keeper cannot run fail with the cause and the cure, and never fall back in silence.
import { connect } from 'node:net';
import t from 'tap';
import { pathWith, startKeeperHost, systemPython } from '../fixtures/keepers.js';
import { makeKey } from '../fixtures/keys.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, isError, own, poolOf } from '../fixtures/scene.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';

const echo = await own(t, startEcho());
const UNFIT = { reason: 'config', option: 'resume', retryable: false };
t.jobs = 3;

async function causeOn(t, server, options = {}) {
  const pool = poolOf(t, server, { resume: true, ...options });
  const { candidates } = await fails(t, pool.dial(echo.address), { reason: 'no-host', retryable: false });
  await server.isClean();
  return candidates[0].error;
}

const HOSTS = {
  'no Python': [{ path: pathWith() }, /has no python3\. Install Python 3\.6/],
  'a Python that is too old': [
    { path: pathWith('echo SyntaxError >&2; exit 1') },
    /code 1, saying "SyntaxError".*3\.6/,
  ],
  'no shell': [{ config: ['ForceCommand /usr/sbin/nologin'] }, /not available.*Give the account a shell/],
  'a forced command': [{ config: ['ForceCommand echo "forwards only"'] }, /forwards only.*no ForceCommand/],
  'one that never ends': [{ config: ['ForceCommand cat'] }, /no answer within 3 s.*no ForceCommand/],
  'no sessions': [{ config: ['MaxSessions 0'] }, /refuses a session.*MaxSessions/],
  'no way to its sshd': [
    { path: pathWith(`SSH_CONNECTION='127.0.0.1 1 127.0.0.1 1' exec ${await systemPython()} "$@"`) },
    /ConnectionRefusedError.*its own sshd/,
  ],
};
for (const [name, [options, message]] of Object.entries(HOSTS)) {
  t.test(`a host with ${name}`, async (t) => {
    const server = await own(t, startKeeperHost(options));
    isError(t, await causeOn(t, server, { deadlines: { handshakeMs: 3000 } }), UNFIT, message);
  });
}

t.test('a from= that refuses the second login', async (t) => {
  const { privateKey, publicKey } = makeKey();
  const server = await own(t, startKeeperHost({ authorizedKeys: [`from="127.0.0.9" ${publicKey}`] }));
  const via = { dial: async ({ host, port }) => connect({ host, port, localAddress: '127.0.0.9' }) };
  const error = await causeOn(t, server, { via, auth: { privateKey } });
  isError(t, error, { reason: 'auth', retryable: false }, /second login.*host's own address.*from=/);
});

t.test('PermitOpen does not stand in its way, and still applies', async (t) => {
  const server = await own(t, startKeeperHost({ config: [`PermitOpen ${echo.address}`] }));
  const relay = await own(t, startRelay(server));
  const pool = poolOf(t, server, { hosts: [relay.address], resume: true });
  const socket = await pool.dial(echo.address);
  relay.reset();
  t.equal(await roundTrip(socket), 'hello');
  await fails(t, pool.dial(server.address), { reason: 'target-prohibited' });
});

t.test("noise from a shell's start-up files does no harm", async (t) => {
  const noise =
    '/usr/bin/head -c 3000000 /dev/urandom; /usr/bin/head -c 3000000 /dev/urandom >&2; printf "no end"';
  const server = await own(
    t,
    startKeeperHost({ path: pathWith(`${noise}; exec ${await systemPython()} "$@"`) }),
  );
  const relay = await own(t, startRelay(server));
  const socket = await poolOf(t, server, { hosts: [relay.address], resume: true }).dial(echo.address);
  relay.reset();
  t.equal(await roundTrip(socket), 'hello');
});
