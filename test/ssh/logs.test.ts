import t from 'tap';
import { makeKey } from '../fixtures/keys.js';
import { own } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { startEcho } from '../fixtures/targets.js';

const password = 'pass-5f1c0e77';
const passphrase = 'phrase-9b2d41aa';
const key = makeKey({ passphrase });
const sshd = await own(t, startSshd({ password, authorizedKeys: [key.publicKey] }));
const echo = await own(t, startEcho());

t.test("the debug log tells an attempt's story, phase by phase", async (t) => {
  const script = runScript(
    sshd,
    `
    const pool = createPool({ ...login, hosts: [{ name: 'node-7', host: 'localhost', port: input.port }] });
    (await pool.dial(input.target)).destroy();
    await pool.close();`,
    { port: sshd.port, target: echo.address },
    { DEBUG: 'tunnelpool:*' },
  );
  const { code, stderr } = await script.ended();
  t.equal(code, 0);
  t.match(stderr, /resolve[^]*connect[^]*version[^]*handshake[^]*auth[^]*ready[^]*closed/);
  for (const line of stderr.trim().split('\n')) t.match(line, /tunnelpool:\w+ /);
  t.match(stderr, /tunnelpool:ssh .*node-7/);
});

t.test('no secret reaches a log, an error, an event, a status or inspect', async (t) => {
  const script = runScript(
    sshd,
    `
    const { inspect } = await import('node:util');
    const show = (value) => console.log(inspect(value, { depth: 12, showHidden: true, getters: true, maxStringLength: null }));
    const { host, target, password, passphrase, privateKey } = input;
    const logins = [
      { password },
      { privateKey, passphrase },
      { password: password + '-wrong' },
      { privateKey, passphrase: passphrase + '-wrong' },
      { privateKey: privateKey.slice(0, 300), passphrase },
      { privateKey: password },
      { pasword: password },
      password,
    ];
    for (const auth of logins) {
      try {
        const tunnel = await connect(host, { ...login, auth });
        const socket = await tunnel.dial(target);
        [tunnel, socket, await tunnel.listen('127.0.0.1:0', () => {})].forEach(show);
        socket.destroy();
        await tunnel.close();
        console.log('LOGGED IN');
      } catch (error) {
        show(error);
      }
      const pool = createPool({ ...login, hosts: [{ host: '127.0.0.1', port: input.port, name: 'a', auth }] });
      for (const name of ['state', 'attempt', 'dial']) pool.on(name, show);
      await pool.dial(target).then((socket) => (show(socket), socket.destroy()), show);
      [pool, pool.host('a'), pool.status(), JSON.stringify(pool)].forEach(show);
      await pool.close();
    }
    const pool = createPool({ ...login, hosts: ['me:' + password + '@' + host, 'ssh://me:' + password + '@' + host] });
    pool.on('state', show);
    await pool.dial(target).catch(show);
    show(pool.status());
    await pool.close();`,
    {
      host: sshd.address,
      port: sshd.port,
      target: echo.address,
      password,
      passphrase,
      privateKey: key.privateKey,
    },
    { DEBUG: '*' },
  );
  const { code, stdout, stderr } = await script.ended();
  t.equal(code, 0, stderr.slice(-500));
  t.equal(stdout.match(/LOGGED IN/g).length, 2);
  t.match(stderr, /tunnelpool:/);
  const lines = (stdout + stderr).split('\n');
  const asBuffer = (text) => Buffer.from(text).toString('hex').replace(/../g, '$& ').trim();
  const keyLines = key.privateKey.split('\n').slice(3, -3);
  for (const secret of [password, passphrase, asBuffer(password), asBuffer(passphrase), ...keyLines])
    t.strictSame(
      lines.filter((line) => line.includes(secret)),
      [],
    );
});
