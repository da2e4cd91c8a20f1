// sshd holds the name in a request to listen against PermitListen as text, and ssh -R asks for "localhost".
import { execFile } from 'node:child_process';
import net from 'node:net';
import { promisify } from 'node:util';
import t from 'tap';
import { forwardRemote } from 'tunnelpool/proxy';
import { makeKey } from '../../fixtures/keys.js';
import { freePort } from '../../fixtures/listen.js';
import { fails, named, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { hostBlock, sshConfig } from '../../fixtures/ssh-client.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const echo = await own(t, startEcho());
const echoBack = (socket) => socket.on('error', () => {}).pipe(socket);
const ask = (port) => roundTrip(net.connect({ host: '127.0.0.1', port, allowHalfOpen: true }));
const orFalse = (promise) => promise.catch(() => false);

async function sshListens(sshd, key, at) {
  const config = sshConfig(
    ...hostBlock('node', sshd, `IdentityFile ${key.path}`, 'ExitOnForwardFailure yes'),
  );
  const args = ['-F', config, '-n', '-R', `${at}:${echo.address}`, 'node', 'true'];
  return Boolean(await orFalse(promisify(execFile)('ssh', args)));
}

t.test(
  'a bare port is granted wherever ssh -R gets it, and an address is asked for as it is written',
  async (t) => {
    const key = makeKey();
    for (const [rule, bare, written] of [
      ['PermitListen localhost:PORT', [true, true], false],
      ['PermitListen localhost:*', [true, true], false],
      ['permitlisten="localhost:PORT"', [true, true], false],
      ['PermitListen 127.0.0.1:PORT', [false, true], true],
      ['PermitListen localhost:1', [false, false], false],
    ]) {
      // sshd may hold a port a moment longer than ssh runs, so each request has its own.
      const ports = [await freePort(), await freePort(), await freePort(), await freePort()];
      const [keyword, value] = rule.split(/[ =]/);
      const values = ports.map((port) => value.replace('PORT', port));
      const inKey = keyword === 'permitlisten';
      const options = inKey ? `${values.map((each) => `${keyword}=${each}`).join()} ` : '';
      const config = inKey ? [] : [`${keyword} ${values.join(' ')}`];
      const sshd = await own(
        t,
        startSshd({ flavour: 'openssh', config, authorizedKeys: [options + key.publicKey] }),
      );
      const tunnel = await tunnelTo(t, sshd, { auth: { privateKey: key.privateKey } });
      const weListen = (at, port) =>
        orFalse(tunnel.listen(at, echoBack).then(async () => (await ask(port)) === 'hello'));
      t.same([await sshListens(sshd, key, ports[0]), await weListen(ports[1], ports[1])], bare, rule);
      const [theirs, ours] = ports.slice(2).map((port) => `127.0.0.1:${port}`);
      t.same([await sshListens(sshd, key, theirs), await weListen(ours, ports[3])], [written, written], rule);
    }
  },
);

t.test("a pool's forward gets a bare port there, and again after a restart", async (t) => {
  const sshd = await own(t, startSshd({ flavour: 'openssh', config: ['PermitListen localhost:*'] }));
  const pool = poolOf(t, sshd, { hosts: named({ a: sshd }) });
  const port = await freePort();
  const { address } = await forwardRemote(pool.host('a'), { listen: port, to: echo.address });
  t.strictSame(address, { host: 'localhost', port });
  t.equal(await ask(port), 'hello');
  await sshd.restart();
  t.equal(await until(() => orFalse(ask(port))), 'hello');
});

t.test('a bare port that is taken on 127.0.0.1 is refused, and not bound on ::1 alone', async (t) => {
  const tunnel = await tunnelTo(t, await own(t, startSshd({ flavour: 'openssh' })));
  await fails(t, tunnel.listen(echo.port, echoBack), { reason: 'target-prohibited' }, /in use/);
});
