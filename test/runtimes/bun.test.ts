// On a real Bun: what would go around the tunnel is refused, and what the refusal and the recipes name works.
import t from 'tap';
import { makeCertificates } from '../fixtures/certificates.js';
import { needs } from '../fixtures/needs.js';
import { condaForge } from '../fixtures/programs.js';
import { own } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { seededDigest, startEcho } from '../fixtures/targets.js';
import { startWeb } from '../fixtures/web.js';

const BYTES = 5e6;
const sshd = await own(t, startSshd());
const { ca, issue } = makeCertificates();
const [web, secureWeb] = [await own(t, startWeb()), await own(t, startWeb(issue('api.internal')))];
const echo = await own(t, startEcho());

/** Gives what the body returns. It has a `pool`. */
async function onBun(body) {
  const bun = [(await condaForge('bun=1.3')).bin('bun'), '--no-install'];
  const input = {
    sshd: sshd.address,
    web: web.address,
    secureWeb: secureWeb.address,
    echo: echo.address,
    ca,
  };
  const program = `
    import { text } from 'node:stream/consumers';
    import { forwardLocal } from 'tunnelpool/proxy';
    const pool = createPool({ hosts: [input.sshd], ...login });
    console.log(JSON.stringify(await (async () => { ${body} })()));
    await pool.close({ drainMs: 0 });`;
  // Bun would report a crash of its own over the network.
  const { code, stdout, stderr } = await runScript(sshd, program, input, { DO_NOT_TRACK: '1' }, bun).ended();
  if (code !== 0) throw new Error(stderr);
  return JSON.parse(stdout);
}

t.test(
  'every function of tunnelpool/http and /undici refuses, and names what works',
  needs.bun,
  async (t) => {
    const errors = await onBun(`
    const errors = {};
    for (const [name, make] of Object.entries({ ...(await import('tunnelpool/http')), ...(await import('tunnelpool/undici')) })) {
      try {
        errors[name] = typeof make(name === 'httpProbe' ? 'http://' + input.web : pool);
      } catch ({ reason, message }) {
        errors[name] = { reason, message };
      }
    }
    return errors;`);
    t.ok(errors.undiciConnector && errors.createDispatcher);
    for (const [name, error] of Object.entries(errors))
      t.match(
        error,
        { reason: 'config', message: new RegExp(`^${name} cannot work on Bun.*forwardLocal`) },
        name,
      );
  },
);

t.test("the refusal is still needed: Bun's clients ignore an agent and a connector", needs.bun, async (t) => {
  const outcome = await onBun(`
    const [http, undici] = [await import('node:http'), await import('undici')];
    let calls = 0;
    const connect = () => void calls++;
    const agent = Object.assign(new http.Agent(), { createConnection: connect });
    const url = 'http://' + input.web;
    const [response] = await once(http.get(url, { agent }), 'response');
    const fetched = await undici.fetch(url, { dispatcher: new undici.Agent({ connect }) });
    return [await text(response), await fetched.text(), calls];`);
  t.same(outcome, ['hello', 'hello', 0]);
});

t.test('dials and commands work, and a cut is an error', needs.bun, async (t) => {
  const outcome = await onBun(`
    const [host, port] = input.echo.split(':');
    const dialed = await text((await pool.dial(input.echo)).end('dial'));
    const created = await text(createSocket(pool).connect(Number(port), host).end('createSocket'));
    const { stdout } = await pool.host(input.sshd).exec('printf exec');
    const cut = text(await pool.dial(input.echo)).catch((error) => error.reason);
    await pool.close({ drainMs: 0 });
    return [dialed, created, stdout, await cut];`);
  t.same(outcome, ['dial', 'createSocket', 'exec', 'closed']);
});

t.test('fetch works through a local forward, and a cut response in chunks fails', needs.bun, async (t) => {
  const outcome = await onBun(`
    const plain = await forwardLocal(pool, { listen: 0, to: input.web });
    const secure = await forwardLocal(pool, { listen: 0, to: input.secureWeb });
    const url = 'http://127.0.0.1:' + plain.address.port;
    const body = await (await fetch(url + '/bytes/${BYTES}')).arrayBuffer();
    const digest = await (await fetch(url + '/digest', { method: 'POST', body })).json();
    const overTls = (serverName) =>
      fetch('https://127.0.0.1:' + secure.address.port, { tls: { ca: input.ca, serverName }, keepalive: false })
        .then((response) => response.text(), () => 'refused');
    const answers = [await overTls('other.internal'), await overTls('api.internal')];
    const part = (await fetch(url + '/part')).text().catch(() => 'failed');
    await pool.close({ drainMs: 0 });
    await Promise.all([plain.close({ drainMs: 0 }), secure.close({ drainMs: 0 })]);
    return [digest, ...answers, await part];`);
  t.same(outcome, [seededDigest(BYTES), 'refused', 'hello', 'failed']);
});
