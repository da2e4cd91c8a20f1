// A key exchange with numbers that no real sshd sends. The mock says all its lines at once, before any encryption.
import { getDiffieHellman, randomBytes } from 'node:crypto';
import t from 'tap';
import { connect, insecureAcceptAnyHostKey } from 'tunnelpool';
import { encode, encodeMessage } from '../../../dist/core/encoding.js';
import { DiffieHellman, fixedGroup } from '../../../dist/ssh/ssh2/kex/diffie-hellman.js';
import { isError, NEVER_MS, own } from '../../fixtures/scene.js';
import { startTarget } from '../../fixtures/targets.js';
import { longestStall, TURN_LIMIT_MS } from '../../fixtures/turns.js';
import { rejection } from '../../fixtures/waits.js';

const EXCHANGE = 'diffie-hellman-group-exchange-sha256';
const FIXED = 'diffie-hellman-group14-sha256';
const ML_KEM = 'mlkem768x25519-sha256';
const STRICT = 'kex-strict-s-v00@openssh.com,';
const PRIME = BigInt(`0x${getDiffieHellman('modp14').getPrime('hex')}`);
const UNPROVEN = /signature verification failed/;

let lines;
const mock = await own(
  t,
  startTarget((socket) => socket.resume().end(lines)),
);

function mpint(value) {
  if (Buffer.isBuffer(value)) return value;
  const bytes = Math.ceil((value.toString(2).length + 1) / 8);
  return Buffer.from(value.toString(16).padStart(2 * bytes, '0'), 'hex');
}

const ones = (bits) => 2n ** BigInt(bits) - 1n;

function packet(payload) {
  const padding = 4 + (8 - ((payload.length + 9) % 8));
  return encode(Buffer.concat([Buffer.of(padding), payload, Buffer.alloc(padding)]));
}

/** Plays one exchange, whose signature is never right, and asserts how it fails. */
async function refused(t, message, host) {
  const { kex = EXCHANGE, otherNames = '', prime = PRIME, generator = 2n, value = ones(1000) } = host;
  const { keyType = 'ssh-ed25519', key = [randomBytes(32)], signature = randomBytes(64) } = host;
  const { before = [], between = [], guesses = false } = host;
  const twice = (list) => [list, list];
  const lists = [otherNames + kex, keyType, ...['aes128-ctr', 'hmac-sha2-256', 'none', ''].flatMap(twice)];
  const reply = [encode(keyType, ...key.map(mpint)), mpint(value), encode(keyType, signature)];
  const payloads = [
    ...before,
    Buffer.concat([Buffer.of(20), randomBytes(16), encode(...lists, guesses, 0)]),
    ...between,
    ...(kex === EXCHANGE ? [encodeMessage(31, mpint(prime), mpint(generator))] : []),
    encodeMessage(kex === EXCHANGE ? 33 : 31, ...reply),
    encodeMessage(21),
  ];
  lines = Buffer.concat([Buffer.from('SSH-2.0-Mock\r\n'), ...payloads.map(packet)]);
  const options = {
    auth: { password: 'never sent' },
    hostKeys: insecureAcceptAnyHostKey(),
    algorithms: { hostKey: [keyType] },
    deadlines: { versionMs: NEVER_MS, handshakeMs: NEVER_MS },
  };
  let error;
  const { cpuMs } = await longestStall(async () => (error = await rejection(connect(mock.address, options))));
  isError(t, error, { reason: 'protocol', phase: 'handshake' }, message);
  t.ok(cpuMs < TURN_LIMIT_MS, `the longest turn took ${cpuMs} ms of CPU`);
}

const rsa = (bits, exponent) => ({
  keyType: 'ssh-rsa',
  key: [exponent, ones(bits)],
  signature: Buffer.alloc(bits / 8, 1),
});
const dsa = (bits) => ({
  keyType: 'ssh-dss',
  key: [ones(bits), ones(160), ones(bits - 1), ones(bits - 2)],
  signature: Buffer.alloc(40, 2),
});

const hybrid = (ciphertextBytes, point = randomBytes(32)) => ({
  kex: ML_KEM,
  value: Buffer.concat([randomBytes(ciphertextBytes), point]),
});
const NOTICES = {
  IGNORE: encodeMessage(2, ''),
  UNIMPLEMENTED: encodeMessage(3, 0),
  DEBUG: encodeMessage(4, false, '', ''),
};

for (const [name, message, host] of [
  ['the smallest prime', UNPROVEN, {}],
  ['the largest prime', UNPROVEN, { prime: ones(8192), generator: ones(8000) - 12345n }],
  ['a prime with a needless zero in front', UNPROVEN, { prime: Buffer.concat([Buffer.of(0), mpint(PRIME)]) }],
  [
    'a prime that is one bit short',
    /prime has 2047 bits.*2048 to 8192.*algorithms\.kex/,
    { prime: ones(2047) },
  ],
  ['a prime that is one bit long', /prime has 8193 bits/, { prime: ones(8193) }],
  ['a prime that fills its packet', /prime has 250000 bits/, { prime: ones(250_000) }],
  ['an empty prime', /prime has/, { prime: Buffer.alloc(0) }],
  ['a negative prime', /prime is negative/, { prime: mpint(PRIME).subarray(1) }],
  ['an even prime', /prime is even/, { prime: PRIME + 1n }],
  ...Object.entries({ 0: 0n, 1: 1n, 'p - 1': PRIME - 1n, p: PRIME, 'many bits': ones(200_000) }).flatMap(
    ([name, number]) => [
      [`a generator of ${name}`, /generator is out of range/, { generator: number }],
      [`a value of ${name}`, /value is unsafe/, { value: number }],
      [`a value of ${name} in a fixed group`, /value is unsafe/, { kex: FIXED, value: number }],
    ],
  ),
  ['a negative generator', /generator is negative/, { generator: Buffer.of(0x82) }],
  ['a generator whose powers have one bit set', /group gives unsafe values/, { prime: ones(2048) }],
  ['a negative value', /value is negative/, { value: Buffer.alloc(100, 0xff) }],
  ['a value with three bits set', /value is unsafe/, { value: 7n << 500n }],
  ['a value with four bits set', UNPROVEN, { value: 15n << 500n }],
  ['a list of 30,000 names', UNPROVEN, { otherNames: ','.repeat(30_000) }],
  ['an ML-KEM reply of the right length', UNPROVEN, hybrid(1088)],
  ['an ML-KEM reply that is a byte short', /ML-KEM reply has 1119 bytes, and must have 1120/, hybrid(1087)],
  ['an ML-KEM reply that is a byte long', /ML-KEM reply has 1121 bytes/, hybrid(1089)],
  ['an X25519 value with no ML-KEM', /ML-KEM reply has 32 bytes/, hybrid(0)],
  ['an X25519 value of 0', /secret of all zeros/, hybrid(1088, Buffer.alloc(32))],
  ['an X25519 value of 1', /secret of all zeros/, hybrid(1088, Buffer.alloc(32).fill(1, 0, 1))],
  ['only our own marker in common', /no common kex/, { kex: 'ext-info-c' }],
  ['a wrong guess, which is skipped', UNPROVEN, { guesses: true, between: [encodeMessage(31, 'junk')] }],
  ['a right guess, which is used', UNPROVEN, { ...hybrid(1088), guesses: true }],
  ...Object.entries(NOTICES).flatMap(([name, notice]) => [
    [`${name} in a first exchange`, UNPROVEN, { before: [notice], between: [notice] }],
    [`${name} before a strict one`, /KEXINIT not first packet/, { otherNames: STRICT, before: [notice] }],
    [`${name} in a strict one`, /unexpected packet type/, { otherNames: STRICT, between: [notice] }],
  ]),
  [
    'a login that succeeds in the first exchange',
    /unexpected packet type 52/,
    { between: [encodeMessage(52)] },
  ],
  // OpenSSL bounds the cost of a signature. These are the dearest keys that it takes, and some that it does not.
  ['an RSA key with the longest exponent', UNPROVEN, rsa(3072, ones(3071))],
  ['the longest RSA key', UNPROVEN, rsa(16_384, ones(64))],
  ['an RSA key and exponent that fill their packet', UNPROVEN, rsa(80_000, ones(79_999))],
  ['the longest DSA key', UNPROVEN, dsa(10_000)],
  ['a DSA key that fills its packet', UNPROVEN, dsa(80_000)],
]) {
  t.test(name, (t) => refused(t, message, host));
}

t.test('our secret is the one that Node computes', async (t) => {
  const theirs = getDiffieHellman('modp14');
  const theirValue = mpint(BigInt(`0x${theirs.generateKeys('hex')}`));
  const values = new Set();
  for (let round = 0; round < 50; round++) {
    const ours = new DiffieHellman(fixedGroup('modp14'));
    const secret = mpint(BigInt(`0x${theirs.computeSecret(ours.publicValue).toString('hex')}`));
    if (ours.computeSecret(theirValue).equals(secret)) values.add(ours.publicValue.toString('hex'));
  }
  t.equal(values.size, 50, 'each time, with a new exponent');
});
