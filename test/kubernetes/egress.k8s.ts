import { copyFileSync, readFileSync, rmSync } from 'node:fs';
import { connect } from 'node:net';
import { join } from 'node:path';
import tls from 'node:tls';
import t from 'tap';
import { serveEgress } from '../../examples/apiserver-to-node/service/egress.js';
import { type Certificate, issue, makeCa } from '../fixtures/kubernetes/certificates.js';
import { tempDir } from '../fixtures/processes.js';
import { roundTrip, startEcho } from '../fixtures/targets.js';
import { until } from '../fixtures/waits.js';

t.test('takes new TLS files once they fit together, and cuts no connection for them', async (t) => {
  const lines: string[] = [];
  t.capture(console, 'log', (line: string) => lines.push(line));
  const logged = (text: string) => until(() => lines.some((line) => line.includes(text)), text);
  const [oldCa, newCa, dir] = [makeCa('old'), makeCa('new'), tempDir()];
  const [first, second] = [issue(oldCa, '/CN=a', ['127.0.0.1']), issue(newCa, '/CN=b', ['127.0.0.1'])];
  const tlsFiles = { 'tls-cert': first.cert, 'tls-key': first.key, 'client-ca': join(dir, 'ca.crt') };
  copyFileSync(oldCa.cert, tlsFiles['client-ca']);

  const echo = await startEcho();
  const dialer = { dial: async () => connect({ host: echo.host, port: echo.port, allowHalfOpen: true }) };
  const egress = await serveEgress(dialer, { listen: '127.0.0.1:0', tlsFiles });
  t.teardown(() => Promise.all([egress.close(0), echo.close()]));

  async function open(serverCa: Certificate, clientCa: Certificate) {
    const { cert, key } = issue(clientCa, '/CN=apiserver');
    const files = { ca: readFileSync(serverCa.cert), cert: readFileSync(cert), key: readFileSync(key) };
    const socket = tls.connect({ ...egress.address, ...files });
    socket.write(`CONNECT ${echo.address} HTTP/1.1\r\n\r\n`);
    await new Promise((resolve, reject) =>
      socket
        .once('data', resolve)
        .on('error', reject)
        .on('close', () => reject(new Error('refused'))),
    );
    return socket;
  }
  const early = await open(oldCa, oldCa);

  copyFileSync(second.cert, tlsFiles['tls-cert']);
  await logged('--tls-key is not the key of --tls-cert');
  rmSync(tlsFiles['client-ca']);
  await logged('ENOENT');
  t.equal(await roundTrip(await open(oldCa, oldCa)), 'hello', 'the last good files serve meanwhile');

  copyFileSync(second.key, tlsFiles['tls-key']);
  copyFileSync(newCa.cert, tlsFiles['client-ca']);
  await logged('tls-reloaded');
  t.equal(await roundTrip(await open(newCa, newCa)), 'hello');
  await t.rejects(open(newCa, oldCa));
  await logged('client-refused');
  t.equal(await roundTrip(early), 'hello');
});
