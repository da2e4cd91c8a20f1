import t from 'tap';
import { connect } from 'tunnelpool';
import { makeKey } from '../../fixtures/keys.js';
import { startRelay } from '../../fixtures/relay.js';
import { fails, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { startStall } from '../../fixtures/stalls.js';
import { startTarget } from '../../fixtures/targets.js';
import { record } from '../../fixtures/waits.js';

const sshd = await own(t, startSshd());
const { port } = sshd;
const address = `node.test:${port}`;
const lookupOf =
  (...peers) =>
  (_name, _options, callback) =>
    callback(
      null,
      peers.map(({ host }) => ({ address: host, family: 4 })),
    );
const peerAt = (t, n, onSocket) => own(t, startTarget(onSocket, { host: `127.0.0.${n}`, port }));
const hangUp = (socket) => socket.resume().end();

t.test('addresses that accept and then fail are passed over in the same attempt', async (t) => {
  const peers = [
    await peerAt(t, 2, hangUp),
    await peerAt(t, 3, (socket) => socket.resume().end('HTTP/1.1 400 Bad Request\r\n\r\n')),
    await peerAt(t, 4, (socket) => socket.resume().end('SSH-2.0-X\r\n')),
  ];
  const signals = [];
  const auth = ({ signal }) => (signals.push(signal), sshd.options.auth);
  await tunnelTo(t, sshd, { address, auth, lookup: lookupOf(...peers, sshd) });
  t.strictSame(
    [peers.map(({ accepted }) => accepted), signals.map(({ aborted }) => aborted)],
    [[1, 1, 1], [false]],
  );
});

t.test('if all fail, the error is that of the first, and no more than four are tried', async (t) => {
  const peers = [await peerAt(t, 2, (socket) => socket.resume().end('go away\r\n'))];
  for (const n of [3, 4, 5, 6]) peers.push(await peerAt(t, n, hangUp));
  await fails(
    t,
    connect(address, { ...sshd.options, lookup: lookupOf(...peers) }),
    { reason: 'protocol' },
    /go away/,
  );
  t.strictSame(
    peers.map(({ accepted }) => accepted),
    [1, 1, 1, 1, 0],
  );
});

t.test("a server's refusal is final, whatever came before it", async (t) => {
  const [curt, spare] = [
    await peerAt(t, 2, hangUp),
    await own(t, startRelay(sshd, { host: '127.0.0.3', port })),
  ];
  const options = {
    ...sshd.options,
    auth: { privateKey: makeKey().privateKey },
    lookup: lookupOf(curt, sshd, spare),
  };
  await fails(t, connect(address, options), { reason: 'auth' });
  t.equal(spare.connections.length, 0);
});

t.test("an address that hangs goes last in a pool's next attempt", async (t) => {
  const stuck = await own(t, startStall('silence', { host: '127.0.0.2', port }));
  const pool = poolOf(t, sshd, {
    hosts: [address],
    lookup: lookupOf(stuck, sshd),
    deadlines: { versionMs: 1000 },
  });
  const attempts = record(pool, 'attempt');
  await pool.ready();
  t.strictSame([attempts.map(({ error }) => error?.reason), stuck.accepted], [['timeout', undefined], 1]);
});
