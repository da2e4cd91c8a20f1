// Node 24 can send an agent's requests to a proxy. Ours must reach their target through the tunnel all the same.
import { createServer } from 'node:http';
import t from 'tap';
import { makeCertificates } from '../fixtures/certificates.js';
import { listen } from '../fixtures/listen.js';
import { needs } from '../fixtures/needs.js';
import { condaForge } from '../fixtures/programs.js';
import { own } from '../fixtures/scene.js';
import { runScript } from '../fixtures/script.js';
import { startSshd } from '../fixtures/sshd.js';
import { record } from '../fixtures/waits.js';
import { startWeb } from '../fixtures/web.js';

const sshd = await own(t, startSshd());
const { ca, issue } = makeCertificates();
const [web, secureWeb] = [await own(t, startWeb()), await own(t, startWeb(issue('127.0.0.1')))];
const proxy = await own(t, listen(createServer((_, response) => response.end('the proxy'))));
const proxyUrl = `http://user:secret@${proxy.address}`;
const proxyEnv = { HTTP_PROXY: proxyUrl, HTTPS_PROXY: proxyUrl };

const PROGRAM = `
  import http from 'node:http';
  import https from 'node:https';
  import { text } from 'node:stream/consumers';
  import { httpAgent, httpProbe, httpsAgent } from 'tunnelpool/http';
  import { createDispatcher } from 'tunnelpool/undici';

  // As proposed for a later Node: an agent takes the environment's proxy, unless its proxyEnv is given.
  if (input.byDefault) {
    for (const client of [http, https]) {
      client.Agent = class extends client.Agent {
        constructor({ proxyEnv = process.env, ...options } = {}) {
          super({ ...options, proxyEnv });
        }
      };
    }
  }
  const tunnel = await connect(input.address, login);
  let dials = 0;
  const dialer = { dial: (...args) => (dials++, tunnel.dial(...args)) };
  const get = async (client, url, agent) => text((await once(client.get(url, { agent }), 'response'))[0]);
  const options = { ca: input.ca, keepAlive: false, ...input.options };
  const answers = [
    await get(http, input.plain, httpAgent(dialer, options)),
    await get(https, input.secure, httpsAgent(dialer, options)),
  ];
  for (const url of [input.plain, input.secure])
    await httpProbe(url, options)({ dialer, signal: new AbortController().signal });
  const dispatcher = createDispatcher(dialer, { tls: options, ...input.options });
  for (const url of [input.plain, input.secure]) answers.push(await (await fetch(url, { dispatcher })).text());
  await dispatcher.close();
  const nodesOwn = input.options || input.byDefault ? new http.Agent(input.options) : undefined;
  console.log(JSON.stringify({ answers, dials, nodesOwn: await get(http, input.plain, nodesOwn) }));
  await tunnel.close();`;

const settings = {
  "an agent's proxyEnv": [{ options: { proxyEnv } }, {}],
  NODE_USE_ENV_PROXY: [{}, { ...proxyEnv, NODE_USE_ENV_PROXY: '1' }],
  'a Node that reads the environment by default': [{ byDefault: true }, proxyEnv],
};

for (const [name, [input, env]] of Object.entries(settings)) {
  t.test(`${name} has no effect`, needs.node24, async (t) => {
    const node = [(await condaForge('nodejs=24')).bin('node'), '--input-type=module'];
    const requests = [web, secureWeb].map(({ server }) => record(server, 'request'));
    const proxiedBefore = proxy.accepted;
    const urls = { plain: `http://${web.address}/a`, secure: `https://${secureWeb.address}/a` };
    const script = runScript(sshd, PROGRAM, { address: sshd.address, ca, ...urls, ...input }, env, node);
    const { code, stdout, stderr } = await script.ended();

    t.equal(code, 0, stderr);
    t.same(JSON.parse(stdout), { answers: Array(4).fill('hello'), dials: 6, nodesOwn: 'the proxy' });
    t.equal(proxy.accepted - proxiedBefore, 1, "only Node's own agent came to the proxy");
    t.same(
      requests
        .flat()
        .map(({ url, headers }) => [url, Object.keys(headers).filter((name) => name.startsWith('proxy'))]),
      Array(6).fill(['/a', []]),
    );
  });
}
