// A host whose name, or whose load balancer, leads to several machines. Only one of them has the keeper.
import { renameSync } from 'node:fs';
import t from 'tap';
import { echoed, startKeeperHost } from '../fixtures/keepers.js';
import { startRelay } from '../fixtures/relay.js';
import { fails, NEVER_MS, own, poolOf } from '../fixtures/scene.js';
import { readText, roundTrip, startEcho } from '../fixtures/targets.js';
import { nextEvent } from '../fixtures/waits.js';

const echo = await own(t, startEcho());
t.jobs = 3;

/** The machines share this one's disk, so the first one's TMPDIR is moved away while the second is to be reached. */
async function twoMachines(t) {
  const [first, second] = [await own(t, startKeeperHost()), await own(t, startKeeperHost())];
  const hide = () => renameSync(first.tmp, `${second.dir}/hidden`);
  const show = () => renameSync(`${second.dir}/hidden`, first.tmp);
  return { first, second, hide, show };
}

async function behindBalancer(t) {
  const { first, second, hide, show } = await twoMachines(t);
  const backend = { host: first.host, port: first.port };
  const relay = await own(t, startRelay(backend));
  const pool = poolOf(t, first, { hosts: [relay.address], resume: { forMs: NEVER_MS } });
  const socket = await pool.dial(echo.address);
  backend.port = second.port;
  hide();
  relay.reset();
  const comeBack = () => {
    backend.port = first.port;
    show();
  };
  return { pool, socket, second, comeBack };
}

t.test('a carrier that reaches another machine is tried again', async (t) => {
  const { pool, socket, second, comeBack } = await behindBalancer(t);
  t.match((await nextEvent(pool, 'attempt')).error.message, /reached another machine/);
  comeBack();
  t.same([await echoed(socket), second.folders()], ['x', []]);
});

t.test('it gives up in the end, and a new tunnel serves there', async (t) => {
  const { pool, socket, second, comeBack } = await behindBalancer(t);
  await fails(t, readText(socket), { reason: 'lost' }, /keeper on the host is gone/);
  t.same([await roundTrip(await pool.dial(echo.address)), second.folders().length], ['hello', 1]);
  comeBack();
});

for (const failures of [1, 8]) {
  t.test(
    `a name's other address does not count while the keeper's own fails ${failures} times`,
    async (t) => {
      const { first, second, hide, show } = await twoMachines(t);
      const near = await own(t, startRelay(first));
      await own(t, startRelay(second, { host: '127.0.0.2', port: near.port }));
      const addresses = ['127.0.0.1', '127.0.0.2'].map((address) => ({ address, family: 4 }));
      const lookup = (name, options, callback) => callback(null, addresses);
      const pool = poolOf(t, first, { hosts: [`bastion.test:${near.port}`], lookup, resume: true });
      const socket = await pool.dial(echo.address);
      let left = failures;
      near.on('connection', (connection) => (left-- > 0 ? connection.hangUp() : left === -1 && show()));
      hide();
      near.reset();
      t.equal(await echoed(socket), 'x');
    },
  );
}
