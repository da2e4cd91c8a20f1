import '../../fixtures/isolate.js';
import { createHmac, randomBytes } from 'node:crypto';
import * as fs from 'node:fs';
import { join } from 'node:path';
import t from 'tap';
import { encode } from '../../../dist/core/encoding.js';
import { KnownHostsIndex } from '../../../dist/trust/host-keys/known-hosts-index.js';
import { knownHosts } from '../../../dist/trust/host-keys/known-hosts.js';
import { pinnedHostKeys } from '../../../dist/trust/host-keys/pinned-host-keys.js';
import { hostKeyOf } from '../../../dist/trust/keys/public-key.js';
import { makeKey, sshKeygen } from '../../fixtures/keys.js';
import { tempDir } from '../../fixtures/processes.js';

const { signal } = new AbortController();
const at = (hostname, port = 22) => ({ host: hostname, hostname, port, signal });
const withLine = (key) => ({ ...key, line: `${key.type} ${key.blob.toString('base64')}` });
const newKey = () => withLine(hostKeyOf(encode('ssh-ed25519', randomBytes(32))));
const [key, other] = [newKey(), newKey()];
const rsa = withLine(hostKeyOf(Buffer.from(makeKey({ type: 'rsa' }).publicKey.split(' ')[1], 'base64')));
const folder = tempDir();
let files = 0;

function fileOf(contents) {
  const path = join(folder, `known_hosts_${files++}`);
  fs.writeFileSync(path, contents);
  return path;
}

function hashed(name) {
  const salt = randomBytes(20);
  return `|1|${salt.toString('base64')}|${createHmac('sha1', salt).update(name).digest('base64')}`;
}

t.test('a refusal gives the file and line', async (t) => {
  const path = fileOf(
    `# hosts\r\n\r\ndb ${other.line}\r\n@revoked old ${key.line}\n@cert-authority *.corp ${other.line}\n`,
  );
  const policy = knownHosts({ files: [path] });
  const cases = [
    [at('db'), 'host-key-changed', `${path}:3 has ssh-ed25519 ${other.fingerprint}`],
    [at('old'), 'host-key-revoked', `${path}:4`],
    [at('a.corp'), 'host-key-unknown', `${path}:5 covers it, but it showed no certificate`],
    [at('a.corp', 2222), 'host-key-unknown', 'it showed no certificate'],
    [at('web', 2222), 'host-key-unknown', `No key for [web]:2222 is in ${path}`],
  ];
  for (const [context, reason, detail] of cases)
    t.match(await policy.verify(key, context), { reason, detail });
});

t.test('acceptNew refuses a key whose line would be read back as junk', async (t) => {
  const path = fileOf('');
  const padded = hostKeyOf(Buffer.concat([key.blob, Buffer.of(0)]));
  const verdict = await knownHosts({ files: [path], acceptNew: true }).verify(padded, at('db'));
  t.match(verdict, { reason: 'host-key-unknown' });
  t.equal(fs.readFileSync(path, 'utf8'), '');
});

t.test('reads a file as Windows saves it, and an IPv6 address in any spelling', async (t) => {
  const text = `\ufeff::1,[::1]:2222 ${key.line}\r\n`;
  for (const contents of [text, Buffer.from(text, 'utf16le'), Buffer.from(text, 'utf16le').swap16()]) {
    const policy = knownHosts({ files: [fileOf(contents)] });
    t.equal(await policy.verify(key, at('::1')), true);
    t.equal(await policy.verify(key, at('0:0:0:0:0:0:0:1', 2222)), true);
  }
});

t.test('an edit counts at once, even one that keeps the size, and so do removal and creation', async (t) => {
  const path = fileOf('');
  const policy = knownHosts({ files: [path] });
  const verdict = async () => (await policy.verify(key, at('db'))).reason ?? 'accepted';
  const verdicts = [];
  for (let turn = 0; turn < 50; turn++) {
    fs.writeFileSync(path, `db ${(turn % 2 ? other : key).line}\n`);
    verdicts.push(await verdict());
  }
  t.same(verdicts, Array(25).fill(['accepted', 'host-key-changed']).flat());
  fs.rmSync(path);
  t.equal(await verdict(), 'host-key-unknown');
  fs.writeFileSync(path, `db ${key.line.slice(0, 30)}`);
  t.equal(await verdict(), 'host-key-unknown');
  fs.appendFileSync(path, `${key.line.slice(30)}\n`);
  t.equal(await verdict(), 'accepted');
  fs.appendFileSync(path, `@revoked * ${key.line}\n`);
  t.match(await policy.verify(key, at('db')), { detail: `${path}:2` });
});

t.test('acceptNew appends one whole line for each host, under parallel attempts', async (t) => {
  const path = fileOf(`first ${key.line}`);
  const hosts = Array.from({ length: 50 }, (_, index) => `node-${index}`);
  const verdicts = await Promise.all(
    hosts.map((host) =>
      Promise.all(
        [key, key, other].map((each) =>
          knownHosts({ files: [path], acceptNew: true }).verify(each, at(host, 2222)),
        ),
      ),
    ),
  );
  t.match(verdicts, Array(50).fill([true, true, { reason: 'host-key-changed' }]));
  t.same(
    fs.readFileSync(path, 'utf8').split('\n').sort(),
    ['', `first ${key.line}`, ...hosts.map((host) => `[${host}]:2222 ${key.line}`)].sort(),
  );
  t.match(sshKeygen('-F', '[node-7]:2222', '-f', path), key.line);
});

t.test('acceptNew accepts no key that anything speaks against, and none that it cannot record', async (t) => {
  const path = fileOf('');
  const global = fileOf(`db ${rsa.line}\n@revoked old ${key.line}\n@cert-authority *.corp ${other.line}\n`);
  const huge = fileOf('');
  fs.truncateSync(huge, 2 ** 28 + 1);
  const dangling = join(folder, 'dangling');
  fs.symlinkSync(join(folder, 'no/such/file'), dangling);
  const cases = [
    [[path, global], 'db', /ssh-keygen -R/],
    [[path, global], 'old', /@revoked/],
    [[path, global], 'a.corp', /@cert-authority/],
    [[path], 'a,*', /cannot be written/],
    [[path, folder], 'new', /is not a file/],
    [[path, global, huge], 'new', /larger than 256 MiB/],
    [[dangling], 'new', /could not record it.*ENOENT/],
  ];
  for (const [files, host, detail] of cases) {
    t.match(await knownHosts({ files, acceptNew: true }).verify(key, at(host)), { detail });
  }
  t.equal(fs.readFileSync(path, 'utf8'), '');
});

t.test('acceptNew makes ~/.ssh for its owner alone, and remembers nothing in /dev/null', async (t) => {
  t.equal(await knownHosts({ files: ['~/.ssh/known_hosts'], acceptNew: true }).verify(key, at('DB')), true);
  const path = join(process.env.HOME, '.ssh/known_hosts');
  t.equal(fs.readFileSync(path, 'utf8'), `db ${key.line}\n`);
  t.same(
    [path, join(path, '..')].map((each) => fs.statSync(each).mode & 0o777),
    [0o600, 0o700],
  );
  const forgetful = knownHosts({ files: ['/dev/null'], acceptNew: true });
  for (const each of [key, other]) t.equal(await forgetful.verify(each, at('db')), true);
});

t.test('hosts start on 100,000 hashed lines, which are parsed once while the event loop runs', async (t) => {
  const keys = Array.from({ length: 1000 }, newKey);
  const filler = Array.from({ length: 100 }, () => `${hashed('elsewhere')} ${newKey().line}\n`).join('');
  const own = keys.map((each, index) => `${hashed(`node-${index}`)} ${each.line}\n`).join('');
  const path = fileOf(`${filler.repeat(990)}${own}${hashed('old')} ${rsa.line}\n`);
  const extend = t.capture(KnownHostsIndex.prototype, 'extend', KnownHostsIndex.prototype.extend);
  const policy = knownHosts({ files: [path] });
  let turns = 0;
  const ticker = setInterval(() => turns++, 0);
  t.teardown(() => clearInterval(ticker));

  const attempt = async (each, host) => (await policy.keyTypes(at(host))) && policy.verify(each, at(host));
  const attempts = [0, 500, 999].map((index) => attempt(keys[index], `node-${index}`));
  const typesOfOld = policy.keyTypes(at('old'));
  t.same([...new Set(await Promise.all(attempts))], [true]);
  t.ok(turns > 200, `timers ran ${turns} times`);
  t.same(await typesOfOld, ['ssh-rsa'], 'one that waits behind other scans asks for the right type');
  t.match(await policy.verify(key, at('old')), { reason: 'host-key-changed' });

  fs.appendFileSync(path, `late ${key.line}\n`);
  t.equal(await policy.verify(key, at('late')), true);
  const parsedBytes = extend().reduce((sum, call) => sum + call.args[0].length, 0);
  t.equal(parsedBytes, fs.statSync(path).size, 'no byte was parsed twice');

  const controller = new AbortController();
  const scan = policy.keyTypes({ ...at('unseen'), signal: controller.signal });
  controller.abort(new Error('given up'));
  await t.rejects(scan, /given up/);
});

t.test('a pin may be any line that shows the key', async (t) => {
  const pins = [key.fingerprint, `${key.fingerprint}=`, `256 ${key.fingerprint} root@db (ED25519)\n`];
  for (const pin of [...pins, `${key.line} root@db\r\n`, `# db:22 SSH-2.0\ndb ${key.line}\n`]) {
    t.equal(pinnedHostKeys([pin]).verify(key, at('db')), true);
    t.match(pinnedHostKeys([pin]).verify(other, at('db')), {
      reason: 'host-key-changed',
      detail: key.fingerprint,
    });
  }
});

t.test('bad options are named', async (t) => {
  const cases = [
    [() => knownHosts({ file: 'a' }), /unknown option "file"/],
    [() => knownHosts({ files: 'a' }), /files must be an array/],
    [() => knownHosts({ files: [`db ${key.line}`] }), /path, not its contents/],
    [() => knownHosts({ acceptNew: 'false' }), /true or false/],
    [() => knownHosts({ files: [], acceptNew: true }), /needs a file/],
    [() => pinnedHostKeys([]), /at least one key/],
    [() => pinnedHostKeys(key.line), /must be an array/],
    [() => pinnedHostKeys([key.line, key.line.slice(0, -4)]), /keys\[1\] is neither/],
    [() => pinnedHostKeys([key.fingerprint.slice(0, -1)]), /is neither/],
    [() => pinnedHostKeys([`MD5:${'ab:'.repeat(15)}ab`]), /MD5/],
    [() => pinnedHostKeys([makeKey().privateKey]), /is a private key/],
    [() => pinnedHostKeys([`${key.line}\n${other.line}`]), /several lines/],
    [() => pinnedHostKeys([`@revoked * ${key.line}`]), /@revoked/],
  ];
  for (const [make, message] of cases) t.throws(make, { reason: 'config', message });
});
