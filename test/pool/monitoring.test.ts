// What an operator sees: the tunnel event, errors in a JSON log, and the spans of examples/monitoring.
import { SpanStatusCode, trace } from '@opentelemetry/api';
import { InMemorySpanExporter, NodeTracerProvider, SimpleSpanProcessor } from '@opentelemetry/sdk-trace-node';
import { pino } from 'pino';
import t from 'tap';
import { createOnDemandPool, pinnedHostKeys } from 'tunnelpool';
import { traceDials } from '../../examples/monitoring/opentelemetry.js';
import { makeKey } from '../fixtures/keys.js';
import { freePort } from '../fixtures/listen.js';
import { startRaceScene } from '../fixtures/pools.js';
import { NEVER_MS, own, poolOf, tunnelTo } from '../fixtures/scene.js';
import { roundTrip } from '../fixtures/targets.js';
import { nextEvent, record, rejection, until } from '../fixtures/waits.js';

const { sshd, echo, relayed, readyPool } = await startRaceScene(t);
const asJson = (value) => JSON.parse(JSON.stringify(value));
const keep = async (dialer) => (await dialer.dial(echo.address)).on('error', () => {});

t.test('each tunnel has an event for its opening and its end, with the sockets that it cut', async (t) => {
  const relay = await relayed(t);
  const pool = poolOf(t, sshd, { hosts: [{ name: 'a', host: relay.address }], hedgeMs: NEVER_MS });
  const events = record(pool, 'tunnel');
  await roundTrip(await keep(pool));
  await Promise.all([keep(pool), keep(pool), pool.host('a').spawn('cat')]);
  relay.reset();
  await nextEvent(pool, 'tunnel', { open: true });
  await pool.reconnect('a');
  await keep(pool);
  await pool.close({ drainMs: 0 });
  const ends = events.filter(({ open }) => !open);
  t.strictSame(
    ends.map(({ host, error, sockets }) => [host, error?.reason, sockets]),
    [
      ['a', 'lost', 3],
      ['a', undefined, 0],
      ['a', 'closed', 1],
    ],
  );
  t.strictSame(
    events.filter(({ open }) => open),
    Array(3).fill({ host: 'a', open: true, sockets: 0 }),
  );
});

t.test("pino and JSON.stringify keep an error's message", async (t) => {
  const relay = await relayed(t);
  const pool = await readyPool(t, { a: relay });
  await keep(pool);
  const lines = [];
  const log = pino({}, { write: (line) => lines.push(JSON.parse(line)) });
  pool.on('tunnel', (event) => log.warn(event));
  relay.reset();
  await until(() => lines.some(({ open }) => !open));
  const error = { name: 'TunnelError', reason: 'lost', code: 'ECONNRESET', message: /the tunnel was lost/ };
  t.match(
    lines.find(({ open }) => !open),
    { host: 'a', sockets: 1, error },
  );
  t.match(asJson(pool.status()), [{ lastError: error }]);
});

t.test('JSON has the candidates, and a host key that can be pinned', async (t) => {
  const pool = poolOf(t, sshd, { hostKeys: pinnedHostKeys([makeKey().publicKey]) });
  const error = await rejection(pool.dial(echo.address));
  const json = asJson(error);
  for (const field of ['message', 'reason', 'code', 'retryable', 'phase', 'host', 'syscall', 'errno', 'port'])
    t.equal(json[field], error[field], field);
  const { message, hostKey } = json.candidates[0].error;
  t.equal(message, error.candidates[0].error.message);
  t.ok(sshd.hostKeys.some(({ publicKey }) => publicKey.includes(`${hostKey.type} ${hostKey.blob}`)));
  await t.resolves(tunnelTo(t, sshd, { hostKeys: pinnedHostKeys([hostKey]) }));
});

t.test("JSON has neither a command's output nor what a caller's function threw", async (t) => {
  const tunnel = await tunnelTo(t, sshd);
  const binary = asJson(await rejection(tunnel.exec("printf '\\377'; echo $((6*7007)) >&2; exit 3")));
  t.strictSame([binary.exitCode, binary.stdout, binary.stderr], [3, undefined, undefined]);
  const auth = () => Promise.reject(Object.assign(new Error('hunter2'), { token: 'hunter2' }));
  const error = await rejection(tunnelTo(t, sshd, { auth }));
  t.equal(error.cause.token, 'hunter2');
  t.notMatch(JSON.stringify(error), /hunter2/);
});

t.test(
  "the OpenTelemetry recipe gives each dial a span that names its host, under the caller's",
  async (t) => {
    const exporter = new InMemorySpanExporter();
    const provider = new NodeTracerProvider({ spanProcessors: [new SimpleSpanProcessor(exporter)] });
    provider.register();
    traceDials();

    const pool = await readyPool(t, { bastion: sshd });
    const tenants = await own(t, createOnDemandPool({ ...sshd.options, allowAddress: () => true }));
    const tunnel = await tunnelTo(t, sshd);
    const closed = `127.0.0.1:${await freePort()}`;
    const parent = await trace.getTracer('test').startActiveSpan('request', async (span) => {
      for (const dialer of [pool, tenants.host('tenant', sshd.address), tunnel])
        await roundTrip(await dialer.dial(echo.address));
      await rejection(pool.dial(closed));
      return span.spanContext().spanId;
    });
    await provider.forceFlush();
    const spans = exporter.getFinishedSpans();
    const expected = (host, target, code) => [
      `tunnelpool dial via ${host}`,
      { 'tunnelpool.target': target, 'tunnelpool.host': host },
      code,
      parent,
    ];
    t.strictSame(
      spans.map((span) => [
        span.name,
        { ...span.attributes },
        span.status.code,
        span.parentSpanContext?.spanId,
      ]),
      [
        ...['bastion', 'tenant', sshd.address].map((host) =>
          expected(host, echo.address, SpanStatusCode.UNSET),
        ),
        expected('bastion', closed, SpanStatusCode.ERROR),
      ],
    );
  },
);
