// npm run test:interop: other people's servers, behind a link with a round trip of 30 ms.
import '../fixtures/isolate.js';
import { once } from 'node:events';
import { createRequire } from 'node:module';
import { join } from 'node:path';
import { PassThrough } from 'node:stream';
import t from 'tap';
import { connect, hostAuthorities, pinnedHostKeys } from 'tunnelpool';
import { buildGo } from '../fixtures/go.js';
import { hostCertificate } from '../fixtures/host-certificates.js';
import { makeKey } from '../fixtures/keys.js';
import { killTree, spawnOwned } from '../fixtures/processes.js';
import { condaForge } from '../fixtures/programs.js';
import { startRelay } from '../fixtures/relay.js';
import { MiB, own } from '../fixtures/scene.js';
import { fileWith } from '../fixtures/ssh-client.js';
import { startSshd } from '../fixtures/sshd.js';
import { digestOf, seededDigest, seededStream, startEcho } from '../fixtures/targets.js';
import { within } from '../fixtures/waits.js';

// On a new machine, fetching the servers takes most of it.
t.setTimeout(900_000);

const [ca, hostKey, userKey] = [makeKey(), makeKey(), makeKey()];
const certificate = fileWith(`${hostCertificate(ca, hostKey)}\n`);
const echo = await own(t, startEcho());
const here = (name) => join(import.meta.dirname, name);
const python = (await condaForge('asyncssh', 'paramiko')).bin('python');
const certified = hostAuthorities([ca.publicKey]);

const SERVERS = {
  asyncssh: {
    command: [python, here('asyncssh_server.py')],
    version: /AsyncSSH/,
    hostKeys: certified,
    algorithms: { kex: ['mlkem768x25519-sha256'] },
  },
  paramiko: {
    command: [python, here('paramiko_server.py')],
    version: /paramiko/,
    hostKeys: pinnedHostKeys([hostKey.publicKey]),
  },
  Go: { command: [await buildGo(here('server.go'))], version: /-Go$/, hostKeys: certified },
};

async function start(t, [program, ...args], rekeyBytes) {
  args.push(hostKey.path, certificate, `${userKey.path}.pub`, String(rekeyBytes));
  const child = spawnOwned(program, args, { stdio: ['ignore', 'pipe', 'inherit'] });
  t.teardown(() => killTree(child));
  const [port] = await within(once(child.stdout, 'data'), 'the server to listen');
  return { host: '127.0.0.1', port: parseInt(port) };
}

/** Echoes checked bytes, with a ping always under way, so that one meets each rekey. */
async function crossesRekeys(t, server, options, version, bytes = 12 * MiB) {
  const { prototype } = createRequire(import.meta.url)('ssh2').Client;
  const { emit } = prototype;
  let [exchanges, received] = [0, 0];
  prototype.emit = function (name, ...args) {
    if (name === 'handshake') exchanges++;
    return emit.call(this, name, ...args);
  };
  t.teardown(() => delete prototype.emit);

  const relay = await own(t, startRelay(server, { delayMs: 15 }));
  const tunnel = await connect(relay.address, options);
  t.teardown(() => tunnel.close({ drainMs: 0 }));
  t.match(tunnel.info.serverVersion, version);
  // The socket stays open, since paramiko deadlocks if a channel's CLOSE crosses a KEXINIT of its own.
  const socket = seededStream(bytes).pipe(await tunnel.dial(echo.address), { end: false });
  const echoed = new PassThrough();
  socket.on('error', (error) => echoed.destroy(error));
  socket.on('data', (chunk) => {
    echoed.write(chunk);
    if ((received += chunk.length) >= bytes) echoed.end();
  });
  const pings = setInterval(() => tunnel.ping().catch(() => {}), 10);
  const digest = await within(digestOf(echoed), 'the echo', 120_000).finally(() => clearInterval(pings));
  t.same(digest, seededDigest(bytes));
  t.ok(exchanges >= 3, `${exchanges - 1} rekeys`);
  await t.resolves(tunnel.ping());
}

for (const [name, { command, version, ...more }] of Object.entries(SERVERS)) {
  const options = { username: 'tester', auth: { privateKey: userKey.privateKey }, ...more };
  t.test(`${name}, in its own rekeys`, async (t) =>
    crossesRekeys(t, await start(t, command, MiB), options, version),
  );
  t.test(`${name}, in ours`, async (t) =>
    crossesRekeys(t, await start(t, command, 1024 * MiB), { ...options, rekey: { bytes: MiB } }, version),
  );
}

t.test('Dropbear, in ours', async (t) => {
  const sshd = await own(t, startSshd({ flavour: 'dropbear' }));
  // Its window of 24 KiB takes a second for each MiB on this link.
  await crossesRekeys(t, sshd, { ...sshd.options, rekey: { bytes: MiB / 8 } }, /dropbear/, MiB);
});
