import { subscribe } from 'node:diagnostics_channel';
import { inspect } from 'node:util';
import { type Span, SpanKind, SpanStatusCode, trace } from '@opentelemetry/api';

/** A dial's context in the tracing channel. `host` and `error` are set at its end, and `span` is added here. */
interface Dial {
  target: string;
  host?: string;
  error?: unknown;
  span?: Span;
}

/** Makes an OpenTelemetry span of every dial in the process, under the caller's span. Call it once. */
export function traceDials(tracer = trace.getTracer('tunnelpool')): void {
  subscribe('tracing:tunnelpool:dial:start', (message) => {
    const dial = message as Dial;
    const attributes = { 'tunnelpool.target': dial.target };
    dial.span = tracer.startSpan('tunnelpool dial', { kind: SpanKind.CLIENT, attributes });
  });

  subscribe('tracing:tunnelpool:dial:asyncEnd', (message) => {
    const { span, host, error } = message as Dial;
    if (host) span?.updateName(`tunnelpool dial via ${host}`).setAttribute('tunnelpool.host', host);
    if (error) {
      // An aborted dial fails with its signal's reason, which may be any value.
      const text = error instanceof Error ? String(error) : inspect(error);
      span?.setStatus({ code: SpanStatusCode.ERROR, message: text });
    }
    span?.end();
  });
}
