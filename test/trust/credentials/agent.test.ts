import { getEventListeners } from 'node:events';
import t from 'tap';
import { agentSigners } from '../../../dist/trust/credentials/agent.js';
import { encode, encodeMessage } from '../../../dist/core/encoding.js';
import { startAgent, startFakeAgent } from '../../fixtures/key-agents.js';
import { makeKey } from '../../fixtures/keys.js';
import { rejection, until } from '../../fixtures/waits.js';

const { signal } = new AbortController();
const listing = encode(encodeMessage(12, 1, encode('ssh-rsa', 'e', 'n'), 'comment'));

t.test('serves a thousand attempts at once, far past the backlog of a real agent', async (t) => {
  const key = makeKey();
  const agent = await startAgent(key);
  t.teardown(() => agent.close());
  const lists = await Promise.all(Array.from({ length: 1000 }, () => agentSigners(agent.path, signal)));
  t.same(
    [...new Set(lists.map(([signer]) => signer.label))],
    [`the agent's ssh-ed25519 key ${key.fingerprint}`],
  );
  t.same(getEventListeners(signal, 'abort'), []);

  agent.add('-D');
  await t.rejects(lists[0][0].sign(Buffer.of(1), 'ssh-rsa', signal), /refused to sign/);
  await t.rejects(agentSigners(agent.path, signal), /holds no keys/);
  await t.rejects(agentSigners(`${agent.path}-gone`, signal), /agent-gone cannot be reached \(ENOENT\)/);
});

t.test('closes its connection when it is aborted', async (t) => {
  const controller = new AbortController();
  const agent = await startFakeAgent(() => controller.abort(new Error('enough')));
  t.teardown(() => agent.close());
  t.equal(await rejection(agentSigners(agent.address, controller.signal)), controller.signal.reason);
  await until(() => agent.sockets.size === 0);
  await t.rejects(agentSigners(agent.address, controller.signal), /enough/);
  t.equal(agent.accepted, 1);
});

t.test('names what a faulty agent does, and closes the connection', async (t) => {
  const faults = [
    [(socket) => socket.end(listing.subarray(0, 9)), /hung up/],
    [(socket) => socket.write('HTTP/1.1 400 Bad Request\r\n'), /does not speak/],
    [(socket) => socket.write(encode(encodeMessage(5))), /refused to list/],
    [(socket) => socket.write(encode(encodeMessage(12, 2 ** 32 - 1))), /malformed/],
  ];
  for (const [answer, message] of faults) {
    const agent = await startFakeAgent((_, socket) => answer(socket));
    await t.rejects(agentSigners(agent.address, signal), message);
    await until(() => agent.sockets.size === 0);
    await agent.close();
  }
});

t.test('reads an answer that drips, and refuses SHA-1 where it asked for SHA-2', async (t) => {
  const agent = await startFakeAgent(async (request, socket) => {
    for (const byte of request[0] === 11
      ? listing
      : encode(encodeMessage(14, encode('ssh-rsa', 'signature')))) {
      await new Promise((resolve) => socket.write(Buffer.of(byte), () => setImmediate(resolve)));
    }
  });
  t.teardown(() => agent.close());
  const [signer] = await agentSigners(agent.address, signal);
  await t.rejects(signer.sign(Buffer.of(1), 'rsa-sha2-512', signal), /too old to sign with rsa-sha2-512/);
});
