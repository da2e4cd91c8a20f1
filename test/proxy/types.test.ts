import { join } from 'node:path';
import t from 'tap';
import ts from 'typescript';

const program = `
  import type { Address, BoundListener, Tunnel } from 'tunnelpool';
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

  const listeners: BoundListener[] = [byPort, byPath, await forwardLocal(tunnel, options), await serveSocks5(tunnel, { listen })];
  for (const { address } of listeners) texts.push('path' in address ? address.path : address.host);
  await tunnel.dial(byPort.address);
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
