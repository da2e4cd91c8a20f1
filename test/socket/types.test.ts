import { join } from 'node:path';
import t from 'tap';
import ts from 'typescript';

const PROGRAM = `
import net from 'node:net';
import { Duplex, pipeline } from 'node:stream';
import { createSocket, type Dialer, type TunnelPool, TunnelSocket } from 'tunnelpool';
declare const pool: TunnelPool;

// The shapes of tedious's connector and kafkajs's socketFactory.
const connector: () => Promise<net.Socket> = () => pool.dial('db:1433');
const socketFactory: (args: { host: string; port: number; onConnect: () => void }) => net.Socket =
  ({ host, port, onConnect }) => createSocket(pool).connect(port, host, onConnect);

const socket = createSocket(pool);
socket.on('close', (hadError) => hadError satisfies boolean).once('close', (hadError) => hadError satisfies boolean);
const ports: (number | undefined)[] = [socket.address().port, socket.localPort];

const dialer: Dialer = pool;
const stream: Duplex = socket;
pipeline(socket, stream, () => {});
if (stream instanceof TunnelSocket) stream.setKeepAlive(true, 1).setTimeout(0).via?.length;
const viaOf = (either: net.Socket | TunnelSocket) => (either instanceof net.Socket ? undefined : either.via);
socket.on('data', (chunk) => chunk.any).once('error', (error) => error.message).via;
// @ts-expect-error An error is typed.
socket.on('error', (error) => error.any);
// @ts-expect-error A net.Socket has no host that carries it.
const ours: TunnelSocket = new net.Socket();
`;

t.test('a TunnelSocket passes for a net.Socket under strict TypeScript', async (t) => {
  const file = join(import.meta.dirname, 'program.ts');
  const options = {
    strict: true,
    skipLibCheck: true,
    module: ts.ModuleKind.NodeNext,
    lib: ['lib.es2023.d.ts', 'lib.esnext.disposable.d.ts'],
    types: ['node'],
  };
  const host = ts.createCompilerHost(options);
  const { readFile } = host;
  host.readFile = (path) => (path === file ? PROGRAM : readFile(path));
  t.equal(ts.formatDiagnostics(ts.getPreEmitDiagnostics(ts.createProgram([file], options, host)), host), '');
});
