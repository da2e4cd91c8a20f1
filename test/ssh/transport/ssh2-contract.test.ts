// Holds the private parts of ssh2 that src/ssh/transport/ssh2-internals.ts stands on. Run it before any upgrade of ssh2.
import { readFileSync } from 'node:fs';
import { createRequire } from 'node:module';
import t from 'tap';
import { connect } from 'tunnelpool';
import { startSshd } from '../../fixtures/sshd.js';
import { digestOf, seededDigest, startSource } from '../../fixtures/targets.js';
import { until } from '../../fixtures/waits.js';

const require = createRequire(import.meta.url);
const protocol = require('ssh2/lib/protocol/Protocol.js').prototype;
const { Client } = require('ssh2');
const MIB = 1024 * 1024;

const sshd = await startSshd();
const source = await startSource(12 * MIB);
t.teardown(() => Promise.all([sshd.close(), source.close()]));

function replace(t, object, name, value) {
  const original = object[name];
  object[name] = value;
  t.teardown(() => (object[name] = original));
  return original;
}

t.test('the installed ssh2 is the pinned one', async (t) => {
  const { dependencies } = JSON.parse(
    readFileSync(new URL('../../../package.json', import.meta.url), 'utf8'),
  );
  t.equal(require('ssh2/package.json').version, dependencies.ssh2);
});

t.test('the window is ours: it is refilled early and in small steps, and never by ssh2', async (t) => {
  const grants = [];
  const original = replace(t, protocol, 'channelWindowAdjust', function (id, bytes) {
    grants.push(bytes);
    original.call(this, id, bytes);
  });
  await using tunnel = await connect(sshd.address, sshd.options);
  t.same(await digestOf(await tunnel.dial(source.address)), seededDigest(12 * MIB));
  t.ok(grants.length > 0);
  t.ok(Math.max(...grants) < MIB / 2, "ssh2's own refill is 1 MiB or more");
});

t.test("where a channel's window cannot be reached, ssh2's fixed window carries every byte", async (t) => {
  const channels = [];
  const original = replace(t, Client.prototype, 'forwardOut', function (...args) {
    const opened = args.pop();
    return original.call(this, ...args, (error, channel) => {
      const { incoming } = channel;
      channels.push(channel);
      channel.incoming = {};
      opened(error, channel);
      channel.incoming = incoming;
    });
  });
  await using tunnel = await connect(sshd.address, sshd.options);
  const socket = await tunnel.dial(source.address);
  await until(() => channels[0].incoming.window === 0, 'the fixed window to fill');
  t.same(await digestOf(socket), seededDigest(12 * MIB));
});

t.test('an ssh2 that lacks a part which the login needs is refused by name', async (t) => {
  replace(t, protocol, 'ping', undefined);
  await t.rejects(connect(sshd.address, sshd.options), {
    reason: 'config',
    message: /lacks _protocol\.ping/,
  });
});
