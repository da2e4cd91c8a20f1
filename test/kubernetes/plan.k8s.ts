import t from 'tap';
import { planFor, rank } from '../../examples/apiserver-to-node/service/plan.js';

const node = (addresses: { type: string; address: string }[], more = {}) => ({
  addresses,
  podCidrs: [],
  isReady: true,
  ...more,
});
const nodes = new Map(
  Object.entries({
    dual: { InternalIP: '2001:db8:0::1', ExternalIP: '192.0.2.1' },
    inner: { ExternalIP: 'pending', InternalIP: '192.0.2.2' },
    idle: { InternalIP: '192.0.2.9' },
    wild: { InternalIP: '0.0.0.0', Hostname: 'wild' },
  }).map(([name, given]) => [
    name,
    node(Object.entries(given).map(([type, address]) => ({ type, address }))),
  ]),
);
const plan = planFor(nodes, ['ExternalIP', 'InternalIP']);
const hosts = Object.entries({ dual: 9, inner: 5, idle: 0 }).map(([name, sockets]) => ({
  ...{ name, sockets, state: 'ready' as const, since: new Date(), failures: 0 },
}));

t.test('takes the first usable address of the types asked for', async (t) => {
  t.same(Object.fromEntries(plan.sshAddresses), { dual: '192.0.2.1', inner: '192.0.2.2', idle: '192.0.2.9' });
  t.same([...plan.unusable.keys()], ['wild']);
});

t.test("puts the target's own node first, by any of its addresses in any spelling", async (t) => {
  for (const target of ['192.0.2.1', '2001:DB8::1']) {
    t.same(
      rank(target, hosts, plan, () => false),
      ['dual', 'idle', 'inner'],
    );
  }
});

t.test('sends other targets to the least busy node, and last to one that cannot forward', async (t) => {
  t.same(
    rank('192.0.2.99', hosts, plan, (name) => name === 'idle'),
    ['inner', 'dual', 'idle'],
  );
});

t.test("keeps the target's own node first where every node forbids the probe's port", async (t) => {
  t.same(
    rank('192.0.2.2', hosts, plan, () => true),
    ['inner', 'idle', 'dual'],
  );
});

t.test('finds no use for an address with a zone, and plans for the other nodes', async (t) => {
  for (const address of ['fe80::1%eth0', '0000:0000:0000:0000:0000:ffff:192.168.100.200%eth0']) {
    const { sshAddresses, unusable } = planFor(
      new Map([...nodes, ['zoned', node([{ type: 'InternalIP', address }])]]),
      ['InternalIP'],
    );
    t.same([...sshAddresses.keys()], ['dual', 'inner', 'idle']);
    t.ok(unusable.has('zoned'));
  }
});

t.test("lets no node take another's traffic by listing its address", async (t) => {
  const claim = (type: string, address: string) => ({ type, address });
  const { owners } = planFor(
    new Map([
      ...nodes,
      ['second', node([claim('InternalIP', '192.0.2.3'), claim('InternalIP', '192.0.2.2')])],
      ['unusable', node([claim('ExternalIP', '192.0.2.1')])],
    ]),
    ['InternalIP'],
  );
  t.same([owners.get('192.0.2.2'), owners.get('192.0.2.1')], ['inner', 'dual']);
});

t.test('gives no node for a target that each would take for itself', async (t) => {
  for (const target of ['localhost', 'LocalHost.', '127.0.0.1', '0:0::1', '::ffff:127.0.0.1', '0.0.0.0']) {
    t.same(
      rank(target, hosts, plan, () => false),
      [],
      target,
    );
  }
  t.equal(rank('localhost.example', hosts, plan, () => false).length, 3);
});

function rankWith(changes: Record<string, object>, target: string) {
  const changed = new Map([...nodes].map(([name, facts]) => [name, { ...facts, ...changes[name] }]));
  return rank(target, hosts, planFor(changed, ['InternalIP']), () => false);
}

t.test('prefers Ready nodes, but for what is on a node itself', async (t) => {
  const changes = { idle: { isReady: false, podCidrs: ['10.0.9.0/24'] } };
  t.same(rankWith(changes, '10.96.0.1'), ['inner', 'dual', 'idle']);
  t.same(rankWith(changes, '192.0.2.9'), ['idle', 'inner', 'dual']);
  t.same(rankWith(changes, '10.0.9.1'), ['idle', 'inner', 'dual']);
});

t.test('sends a pod to the node with the narrowest podCIDR that holds it', async (t) => {
  const changes = {
    dual: { podCidrs: ['0.0.0.0/0', 'fd00:1::/64'] },
    inner: { podCidrs: ['10.0.2.0/24', 'fd00:2::/64'] },
    idle: { podCidrs: ['010.0.2.0/25', '10.0.2.0/99', '10.0.2.7'] },
  };
  const first = {
    ...{ '10.0.2.7': 'inner', 'FD00:2:0::7': 'inner', '10.0.3.0': 'dual', 'fd00:1::7': 'dual' },
    ...{ 'fd00:3::7': 'idle', 'name.example': 'idle', '192.0.2.2': 'inner', '127.0.0.1': undefined },
  };
  for (const [target, name] of Object.entries(first)) t.equal(rankWith(changes, target)[0], name, target);
});
