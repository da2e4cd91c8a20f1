import fc from 'fast-check';
import t from 'tap';
import { readCertificate } from '../../../dist/trust/keys/certificate.js';
import { KeyProblem } from '../../../dist/trust/keys/key-problem.js';
import { covers, parseLine } from '../../../dist/trust/host-keys/known-hosts-line.js';
import { blobOf } from '../../fixtures/host-certificates.js';
import { certify, keyForms } from '../../fixtures/key-forms.js';
import { makeKey } from '../../fixtures/keys.js';
import { readKey } from './read-key.js';

const forms = ['ed25519', 'ecdsa-256', 'rsa'].flatMap((kind) => keyForms(kind));
const form = fc.constantFrom(...forms);
const plainForm = fc.constantFrom(...forms.filter((each) => !each.passphrase));

function holds(name, numRuns, property) {
  t.test(name, async (t) => t.resolves(async () => fc.assert(property, { seed: 4251, numRuns })));
}

/** The key's base64, or nothing if it is refused in the proper way. */
async function read(input, passphrase?) {
  const result = await readKey(input, passphrase);
  if (/^(?:ssh|ecdsa)-/.test(result)) return result.split(' ')[1];
  if (/[A-Za-z\d+/]{20}/.test(result)) throw new Error(result);
  return undefined;
}

holds(
  'white space anywhere changes nothing',
  300,
  fc.asyncProperty(
    form,
    fc.array(fc.tuple(fc.nat(), fc.constantFrom(' ', '\t', '\n', '\r\n', '\u00a0', '\u200b'))),
    async ({ text, passphrase, publicKey }, inserts) => {
      for (const [at, space] of inserts) {
        text = text.slice(0, at % text.length) + space + text.slice(at % text.length);
      }
      return (await read(text, passphrase)) === publicKey.split(' ')[1];
    },
  ),
);

holds(
  'a damaged key is refused or read as itself, never as another',
  2000,
  fc.asyncProperty(
    plainForm,
    fc.nat(),
    fc.nat(70),
    fc.stringMatching(/^[A-Za-z0-9+/=:-]{0,4}$/),
    async ({ name, text, publicKey }, place, length, insert) => {
      const at = place % text.length;
      const result = await read(
        text.slice(0, at) + insert + text.slice(at + (length % 8 ? insert.length : length)),
      );
      // This form is 32 bytes of seed and no public half, so every change of them is a sound key.
      return name === 'ed25519, PKCS#8' || result === undefined || result === publicKey.split(' ')[1];
    },
  ),
);

holds(
  'a key cut at any point is refused or whole',
  500,
  fc.asyncProperty(form, fc.nat(), async ({ text, passphrase, publicKey }, at) =>
    [undefined, publicKey.split(' ')[1]].includes(await read(text.slice(0, at % text.length), passphrase)),
  ),
);

holds(
  'noise is refused, bare or between BEGIN and END',
  1000,
  fc.asyncProperty(
    fc.uint8Array({ maxLength: 300 }),
    fc.constantFrom('OPENSSH ', 'RSA ', 'EC ', ''),
    async (noise, kind) => {
      const body = Buffer.concat([Buffer.from(kind === 'OPENSSH ' ? 'openssh-key-v1\0' : ''), noise]);
      const text = `-----BEGIN ${kind}PRIVATE KEY-----\n${body.toString('base64')}\n-----END ${kind}PRIVATE KEY-----`;
      return (await read(body)) === undefined && (await read(text)) === undefined;
    },
  ),
);

const key = makeKey();
const keyBlob = blobOf(key.publicKey);
const [certificateType, certificate] = certify(makeKey(), key, '-n', 'ann,bob').trim().split(' ');
holds(
  'a damaged certificate is refused, or is still for this key',
  1000,
  fc.property(fc.nat(), fc.nat(255), (at, byte) => {
    const blob = Buffer.from(certificate, 'base64');
    blob[at % blob.length] = byte;
    try {
      return readCertificate(`${certificateType} ${blob.toString('base64')}`, keyBlob).blob.includes(
        keyBlob.subarray(-32),
      );
    } catch (error) {
      return error instanceof KeyProblem;
    }
  }),
);

holds(
  'host patterns match as the same regular expressions would',
  5000,
  fc.property(
    fc.array(fc.stringMatching(/^!?[aAb*?]{1,5}$/), { minLength: 1, maxLength: 3 }),
    fc.stringMatching(/^[ab]{1,6}$/),
    (patterns, name) => {
      const matching = patterns.filter((pattern) =>
        new RegExp(`^${pattern.replace('!', '').replaceAll('?', '.').replaceAll('*', '.*')}$`, 'i').test(
          name,
        ),
      );
      const expected = matching.length > 0 && matching.every((pattern) => pattern[0] !== '!');
      return covers(parseLine(`${patterns.join()} ${key.publicKey}`, 1), name) === expected;
    },
  ),
);

holds(
  'a line of junk covers no host',
  2000,
  fc.property(
    fc.constantFrom('', '|', '|1|', '@revoked ', '#*'),
    fc.string({ unit: 'binary' }),
    (start, junk) => {
      const entry = parseLine(`${start}${junk}x ${key.publicKey}`, 1);
      return !entry || /[*?]/.test(junk) || !covers(entry, 'db.example');
    },
  ),
);

t.test('inputs that would make a regular expression backtrack come to an end', async (t) => {
  for (const unit of ['\\', '-', ' ', 'A', '-BEGIN', '-END', 'Public-Lines:', 'DES-']) {
    for (const start of ['', '-BEGIN RSA PRIVATE KEY-', 'PuTTY-User-Key-File-2:']) {
      t.equal(await read(start + unit.repeat(120_000 / unit.length)), undefined);
    }
  }
  t.notOk(covers(parseLine(`${'*a'.repeat(200)}b ${key.publicKey}`, 1), 'a'.repeat(255)));
  t.equal(parseLine(`${'a,'.repeat(2 ** 19)}b ${key.publicKey}`, 1), undefined, 'a line above 1 MiB is junk');
});
