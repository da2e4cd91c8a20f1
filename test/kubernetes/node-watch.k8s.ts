// A fake apiserver, for the answers that a real one does not give on demand.
import { readFileSync, rmSync, writeFileSync } from 'node:fs';
import type { ServerResponse } from 'node:http';
import https from 'node:https';
import { dirname, join } from 'node:path';
import t, { type Test } from 'tap';
import { NodeApi } from '../../examples/apiserver-to-node/service/node-api.js';
import { NodeWatch } from '../../examples/apiserver-to-node/service/node-watch.js';
import { issue, makeCa } from '../fixtures/kubernetes/certificates.js';
import { nodeObject, writeKubeconfig } from '../fixtures/kubernetes/control-plane.js';
import { listen } from '../fixtures/listen.js';
import { tempDir } from '../fixtures/processes.js';
import { until, within } from '../fixtures/waits.js';

const ca = makeCa('cluster');
const serving = issue(ca, '/CN=apiserver', ['127.0.0.1']);
t.capture(console, 'log');

type Reply = (response: ServerResponse) => unknown;
const node = (name: string, address = '127.0.0.1') => nodeObject(name, { InternalIP: address });
const json = (body: unknown) => (response: ServerResponse) =>
  response.setHeader('Content-Type', 'application/json').end(JSON.stringify(body));
const page = (names: string[], more?: string) =>
  json({
    kind: 'NodeList',
    metadata: { resourceVersion: '1', continue: more },
    items: names.map((n) => node(n)),
  });
const events =
  (...list: [string, object][]): Reply =>
  (response) =>
    response.end(list.map(([type, object]) => `${JSON.stringify({ type, object })}\n`).join(''));
const expired = events(['ERROR', { kind: 'Status', code: 410, message: 'too old resource version' }]);
const hang: Reply = () => undefined;

/** Runs a watch against these replies, one for each request, until it asks for one more. */
async function play(t: Test, replies: Reply[]) {
  const urls: string[] = [];
  const tls = { cert: readFileSync(serving.cert), key: readFileSync(serving.key) };
  const server = await listen(
    https.createServer(tls, (request, response) => (replies[urls.push(request.url!) - 1] ?? hang)(response)),
  );
  t.teardown(() => server.close());
  const api = new NodeApi(writeKubeconfig(`https://${server.address}`, ca, { token: 'any' }), 3000, 2);
  const sets: string[] = [];
  const facts: object[] = [];
  const watch = new NodeWatch(api, (nodes) => {
    sets.push([...nodes.keys()].join());
    facts.push(...nodes.values());
  });
  const stop = new AbortController();
  const running = watch.run(stop.signal);
  await until(() => urls.length > replies.length).finally(() => stop.abort());
  await within(running, 'the watch to stop');
  await until(() => server.sockets.size === 0, 'every request to be closed, the unanswered ones too');
  return { sets, facts, urls, watch };
}

const broken: Record<string, Reply[]> = {
  'is refused': [(response) => response.writeHead(403).end()],
  'is cut short': [(response) => response.write('{"kind":"NodeList","items":[', () => response.destroy())],
  'is some other object': [json({ kind: 'Status', metadata: { resourceVersion: '2' }, items: [] })],
  'has no items': [json({ kind: 'NodeList', metadata: { resourceVersion: '2' } })],
  'has a nameless node': [json({ kind: 'NodeList', metadata: { resourceVersion: '2' }, items: [{}] })],
  'fails on its second page': [page(['a'], 'more'), (response) => response.writeHead(500).end()],
  'never comes': [hang],
};
t.jobs = 4;
for (const [how, replies] of Object.entries(broken)) {
  t.test(`keeps the last good set when a listing ${how}`, async (t) => {
    const { sets, watch } = await play(t, [page(['a', 'b']), expired, ...replies, page(['b', 'c'])]);
    t.same(sets, ['a,b', 'b,c']);
    t.equal(watch.failures, 2);
  });
}

const added = `${JSON.stringify({ type: 'ADDED', object: node('b') })}\n`;
const brokenWatches: Record<string, Reply> = {
  'gets no answer': hang,
  'goes silent': (response) => response.write(added),
  'is cut in the middle of an event': (response) =>
    response.write(added.slice(0, 40), () => response.destroy()),
  'is refused with 410': (response) => response.writeHead(410).end(),
  'ends at once, with no event': events(),
  'is answered by something else': (response) => response.end('<html>Sign in</html>\n'),
};
for (const [how, reply] of Object.entries(brokenWatches)) {
  t.test(`lists again when a watch ${how}`, async (t) => {
    const { sets, urls, watch } = await play(t, [page(['a']), reply, page(['c'])]);
    t.notMatch(urls[2], 'watch=true');
    t.same(sets, how === 'goes silent' ? ['a', 'a,b', 'c'] : ['a', 'c']);
    t.equal(watch.failures, 1);
  });
}

t.test('takes a quiet watch that lasts its time as a sync', async (t) => {
  const quiet: Reply = (response) => setTimeout(() => response.end(), 2000);
  const { urls, watch } = await play(t, [page(['a']), quiet]);
  t.match(urls[2], /watch=true.*resourceVersion=1/);
  t.equal(watch.failures, 0);
});

t.test('lets no event after a failure of the watch bring a node back', async (t) => {
  const late = events(['DELETED', node('b')], ['ERROR', { code: 410 }], ['ADDED', node('b')]);
  t.same((await play(t, [page(['a', 'b']), late, page(['a'])])).sets, ['a,b', 'a', 'a']);
});

t.test('joins the pages of a listing', async (t) => {
  const { sets, urls } = await play(t, [page(['a'], 'more'), page(['b'])]);
  t.same(sets, ['a,b']);
  t.match(urls[1], 'continue=more');
});

t.test('passes on changes but not heartbeats, and resumes from the last bookmark', async (t) => {
  const { sets, urls, watch } = await play(t, [
    page(['a']),
    events(
      ['MODIFIED', node('a')],
      ['ADDED', node('b')],
      ['MODIFIED', node('b', '127.0.0.2')],
      ['DELETED', node('a')],
      ['BOOKMARK', { metadata: { resourceVersion: '9' } }],
    ),
  ]);
  t.same(sets, ['a', 'a,b', 'a,b', 'b']);
  t.match(urls[2], /watch=true.*resourceVersion=9/);
  t.equal(watch.failures, 0);
});

t.test("passes on a change of a node's readiness or podCIDRs", async (t) => {
  const changed = (status: string, lastHeartbeatTime: string, spec = {}): [string, object] => [
    'MODIFIED',
    { metadata: { name: 'a' }, spec, status: { conditions: [{ type: 'Ready', status, lastHeartbeatTime }] } },
  ];
  const changes = [changed('True', '1'), changed('True', '2'), changed('Unknown', '2')];
  const { facts } = await play(t, [
    page([]),
    events(...changes, changed('Unknown', '2', { podCIDRs: ['10.0.0.0/24'] })),
  ]);
  t.same(facts, [
    { addresses: [], podCidrs: [], isReady: true },
    { addresses: [], podCidrs: [], isReady: false },
    { addresses: [], podCidrs: ['10.0.0.0/24'], isReady: false },
  ]);
});

t.test('counts as synced only once the apiserver has answered', async (t) => {
  t.equal((await play(t, broken['is refused']!)).watch.syncedAt, undefined);
  t.type((await play(t, [page([])])).watch.syncedAt, 'number');
});

t.test("reads a kubeconfig's token file for each request", async (t) => {
  const tls = { cert: readFileSync(serving.cert), key: readFileSync(serving.key) };
  const sent: unknown[] = [];
  const server = await listen(
    https.createServer(tls, ({ url, headers }, response) => {
      sent.push(headers.authorization);
      (url?.includes('watch') ? events(['ADDED', node('a')]) : page([]))(response);
    }),
  );
  t.teardown(() => server.close());
  const { signal } = new AbortController();
  const before = process.cwd();
  process.chdir(tempDir());
  t.teardown(() => process.chdir(before));
  for (const field of ['tokenFile', 'token-file']) {
    const kubeconfig = writeKubeconfig(`https://${server.address}`, ca, { [field]: 'token' });
    // kubectl does without these two.
    if (field === 'tokenFile')
      writeFileSync(
        kubeconfig,
        readFileSync(kubeconfig, 'utf8').replace('"apiVersion":"v1","kind":"Config",', ''),
      );
    const file = join(field === 'tokenFile' ? dirname(kubeconfig) : process.cwd(), 'token');
    t.throws(() => new NodeApi(kubeconfig), /ENOENT.*token/);
    writeFileSync(file, 'first\n');
    const api = new NodeApi(kubeconfig);
    await api.list(() => {}, signal);
    writeFileSync(file, 'second');
    await api.watch('1', () => {}, signal);
    rmSync(file);
    await api.list(() => {}, signal);
    t.same(sent.splice(0), ['Bearer first', 'Bearer second', 'Bearer second'], field);

    const withBoth = writeKubeconfig(`https://${server.address}`, ca, {
      token: 'inline',
      [field]: 'missing',
    });
    await new NodeApi(withBoth).list(() => {}, signal);
    t.same(
      sent.splice(0),
      ['Bearer inline'],
      'as with kubectl, a token beside it serves until there is a file',
    );
  }
});
