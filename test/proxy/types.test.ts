import { join } from 'node:path';
import t from 'tap';
import ts from 'typescript';

const program = `
  import type { Address, Endpoint, Listener, Tunnel } from 'tunnelpool';
  import { forwardLocal, forwardRemote, serveHttpConnect, serveSocks5, type ForwardOptions } from 'tunnelpool/proxy';
  declare const tunnel: Tunnel, options: ForwardOptions, listen: Address, text: string, parsed: any;
  const to = 'db:5432';

  await using byPort = await forwardLocal(tunnel, { listen: 0, to, onError: ({ reason }) => reason.length });
  await using byPath = await serveSocks5(tunnel, { listen: '/run/a:1' });
  await using remote = await forwardRemote({ listen: tunnel.listen }, { listen: '0.0.0.0:0', to });
  await using proxy = await serveHttpConnect(tunnel, { listen: { host: text, port: 0 } });
  const ports: number[] = [byPort.address.port, remote.address.port, proxy.address.port];
  const texts: string[] = [byPort.address.host];
  // @ts-expect-error A port has no path.
  byPort.address.path;
  // @ts-expect-error A path has no port.
  byPath.address.port;
  // @ts-expect-error A string may be either.
  (await forwardLocal(tunnel, { listen: text, to })).address.port;
  // @ts-expect-error So may a value of any type.
  (await forwardLocal(tunnel, { listen: parsed, to })).address.port;
  // @ts-expect-error There is no such option.
  await forwardLocal(tunnel, { listen: 0, to, onFailure() {} });

  // Programs that take every address for either kind.
  const listeners: Listener[] = [byPort, byPath, await forwardLocal(tunnel, options), await serveSocks5(tunnel, { listen })];
  const [a, b] = [byPort.address, byPath.address];
  texts.push('port' in a ? a.port.toFixed() : a.path, 'path' in a ? a.path : a.host);
  texts.push('port' in b ? b.port.toFixed() : b.path, 'path' in b ? b.path : b.host);
  ports.push((a as { port: number }).port);
  await tunnel.dial(a);
  declare const endpoint: Endpoint, unix: (at: { path: string }) => void, tcp: (at: { host: string; port: number }) => void;
  'path' in a ? unix(a) : tcp(a);
  'path' in b ? unix(b) : tcp(b);
  'port' in b ? tcp(b) : unix(b);
  let [address, forward, socks] = [a, byPort, byPath];
  address = endpoint;
  forward = await forwardLocal(tunnel, { listen: 80, to });
  forward = await tunnel.listen(listen, () => {});
  [forward, socks] = [socks, forward];
  await forwardRemote({ listen: async () => ({ address: a, close: async () => {} }) }, options);
`;

t.test("a listener's address has the type of what was asked for", async (t) => {
  const path = join(import.meta.dirname, 'program.mts');
  const options = {
    ...{ strict: true, noUncheckedIndexedAccess: true, skipLibCheck: true, types: ['node'] },
    ...{ module: ts.ModuleKind.NodeNext, lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'] },
  };
  const host = ts.createCompilerHost(options);
  const { readFile } = host;
  host.readFile = (each) => (each === path ? program : readFile(each));
  t.equal(ts.formatDiagnostics(ts.getPreEmitDiagnostics(ts.createProgram([path], options, host)), host), '');
});
