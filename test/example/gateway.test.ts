// examples/gateway, as a process of its own.
import { once } from 'node:events';
import { join } from 'node:path';
import Fastify from 'fastify';
import t from 'tap';
import { gateway as plugin } from '../../examples/gateway/gateway.js';
import { gatewayScene, testGateway, testOnUnixSocket } from '../fixtures/gateways.js';
import { killTree, spawnOwned } from '../fixtures/processes.js';
import { own } from '../fixtures/scene.js';
import { fileWith } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { readText } from '../fixtures/targets.js';
import { rejection, until, within } from '../fixtures/waits.js';

const sshd = await own(t, startSshd());

function run(t, args, env = {}) {
  const child = spawnOwned(process.execPath, ['--import=tsx', 'examples/gateway/main.ts', ...args], {
    cwd: join(import.meta.dirname, '../..'),
    env: { HOME: process.env.HOME, ...env },
  });
  t.teardown(() => killTree(child));
  const output = { stdout: '', stderr: '' };
  for (const name of ['stdout', 'stderr']) child[name].on('data', (chunk) => (output[name] += chunk));
  const closed = once(child, 'close');
  const ended = async () => ({
    code: (await within(closed, 'the gateway to exit'))[0],
    stderr: output.stderr,
  });
  return { child, output, ended };
}

async function start(t, { bastions, upstream, timeoutMs, waitMs, authority }, grace = '600') {
  const known = bastions.map((at) => `${at.replace(/(.*):/, '[$1]:')} ${sshd.hostKeys[0].publicKey}\n`);
  const args = [
    ...['--upstream', upstream, '--key', sshd.userKey.path, '--known-hosts', fileWith(known.join(''))],
    ...['--port', '0', '--admin-port', '0', '--grace', grace],
    ...['--timeout', String(timeoutMs / 1000), '--wait', String(waitMs / 1000)],
    ...bastions.map((address) => `${sshd.username}@${address}`),
  ];
  const running = run(t, args, { NODE_EXTRA_CA_CERTS: authority?.caFile });
  const started = () => {
    if (running.child.exitCode !== null) throw new Error(running.output.stderr);
    return /^.*"msg":"started"\}$/m.exec(running.output.stdout);
  };
  const { url, adminUrl } = JSON.parse((await until(started, 'the gateway to start', 90_000))[0]);
  const readiness = async () => (await fetch(`${adminUrl}/readyz`, { method: 'HEAD' })).status;
  return { ...running, url, adminUrl, readiness };
}

testGateway(t, sshd, start);

testOnUnixSocket(t, sshd, async (t, pool, upstream) => {
  const app = Fastify();
  t.teardown(() => app.close());
  await app.register(plugin, { pool, upstream, timeoutMs: 60_000 }).ready();
  return app.server;
});

t.test('a stop lets requests finish, closes WebSockets, and exits', async (t) => {
  const { gateway, ask, nextHeld, webSocket, serving } = await gatewayScene(t, sshd, start);
  await serving();
  t.equal(await gateway.readiness(), 200);
  const metrics = await (await fetch(`${gateway.adminUrl}/metrics`)).text();
  t.match(metrics, /^tunnelpool_dials_total\{outcome="ok"\} [1-9]/m);
  t.equal(JSON.parse((await ask('/metrics')).body).url, '/metrics', "clients get the upstream's own");
  t.strictSame(await ask('/a/..%2f..%5cb'), { status: 400, body: 'Bad Request' });

  const ws = webSocket();
  await within(once(ws, 'open'), 'the WebSocket');
  const answer = ask('/hold');
  const response = await nextHeld();
  gateway.child.kill('SIGTERM');
  await within(once(ws, 'close'), 'its close');
  t.equal(await gateway.readiness(), 503);
  response.end('done');
  t.strictSame(await answer, { status: 200, body: 'done' });
  t.strictSame(await gateway.ended(), { code: 0, stderr: '' });
});

t.test('a stop resets what outlasts the grace', async (t) => {
  const { gateway, send, nextHeld, serving } = await gatewayScene(t, sshd, (t, it) => start(t, it, '0.2'));
  await serving();
  const answer = send('/hold');
  (await nextHeld()).write('part');
  const outcome = rejection(readText(await answer));
  gateway.child.kill('SIGINT');
  t.match(await outcome, { code: 'ECONNRESET' });
  t.strictSame(await gateway.ended(), { code: 0, stderr: '' });
});

t.test('without a bastion it is not ready, and its log says why', async (t) => {
  const { gateway, relays, serving } = await gatewayScene(t, sshd, start);
  await serving();
  await Promise.all(relays.map((relay) => relay.close()));
  await t.resolves(until(async () => (await gateway.readiness()) === 503));
  await t.resolves(until(() => /"message":"[^"]*refused/i.test(gateway.output.stdout)));
});

t.test('a bad argument is named', async (t) => {
  t.match(await run(t, ['--upstream', 'api.internal:80']).ended(), {
    code: 2,
    stderr: /^--upstream must be/,
  });
});
