// The predicate alone. Nothing here opens a socket.
import t from 'tap';
import { isPublicAddress } from 'tunnelpool';
import { isHostLocal } from '../../dist/core/ip-address.js';

const words = (text) => text.trim().split(/\s+/);
const hexOf = (ipv4) => Buffer.from(ipv4.split('.').map(Number)).toString('hex').replace(/^.{4}/, '$&:');

// The first and last address of each special range, and then their neighbours.
const special = words(`
  0.0.0.0 0.255.255.255 10.0.0.0 10.255.255.255 100.64.0.0 100.127.255.255 127.0.0.0 127.255.255.255
  169.254.0.0 169.254.255.255 172.16.0.0 172.31.255.255 192.0.0.0 192.0.0.255 192.0.2.0 192.0.2.255
  192.88.99.0 192.88.99.255 192.168.0.0 192.168.255.255 198.18.0.0 198.19.255.255 198.51.100.0 198.51.100.255
  203.0.113.0 203.0.113.255 224.0.0.0 239.255.255.255 240.0.0.0 255.255.255.255 168.63.129.16`);
const ordinary = words(`
  1.0.0.0 9.255.255.255 11.0.0.0 100.63.255.255 100.128.0.0 126.255.255.255 128.0.0.0 169.253.255.255 169.255.0.0
  172.15.255.255 172.32.0.0 191.255.255.255 192.0.1.0 192.0.3.0 192.88.98.255 192.88.100.0 192.167.255.255
  192.169.0.0 198.17.255.255 198.20.0.0 198.51.99.255 198.51.101.0 203.0.112.255 203.0.114.0 223.255.255.255
  168.63.129.15 168.63.129.17`);

const spellingsOf = (ipv4) => [
  ipv4,
  `::ffff:${ipv4}`,
  `::FFFF:${hexOf(ipv4).toUpperCase()}`,
  `0000:0000:0000:0000:0000:ffff:${ipv4}%eth0`,
  `64:ff9b::${ipv4}`,
  `0064:FF9B:0:0:0:0:${hexOf(ipv4)}`,
];
const refused = (addresses) => addresses.filter((address) => !isPublicAddress(address));

t.test('an IPv4 address has one verdict, also when mapped or behind NAT64', async (t) => {
  t.strictSame(special.flatMap(spellingsOf).filter(isPublicAddress), []);
  t.strictSame(refused(ordinary.flatMap(spellingsOf)), []);
});

t.test('compatible, translated, local NAT64, 6to4 and Teredo addresses are never public', async (t) => {
  const wrapped = [...special, ...ordinary]
    .map(hexOf)
    .flatMap((hex) => [
      `::${hex}`,
      `::ffff:0:${hex}`,
      `64:ff9b:1::${hex}`,
      `2002:${hex}::1`,
      `2001:0:${hex}::1`,
    ]);
  t.strictSame(wrapped.filter(isPublicAddress), []);
});

t.test('of IPv6, only global unicast is public', async (t) => {
  const others = words(`
    :: ::1 0:0:0:0:0:0:0:1 ::1%lo 100::1 1fff:ffff:: 2001:1ff:ffff:: 2001:DB8::1 2001:db8:ffff:: 3fff:: 3fff:fff:ffff::
    4000:: 5f00::1 fc00:: FD00:EC2::254 fe80::1 fe80::1%eth0 fec0::1 ff02::1 ff0e::1`);
  t.strictSame(others.filter(isPublicAddress), []);
  t.strictSame(refused(words('2001:200:: 2001:db7:ffff:: 2001:db9:: 2003:: 2A00:0:0::1 3fff:1000::')), []);
});

t.test('what is no IP address is not public', async (t) => {
  const texts = words(`
    2130706433 0x7f000001 0177.0.0.1 0x7f.1 127.1 011.0.0.1 11.1 184549377 11.0.0.1. 11.0.0.1:22 11.0.0.1/8
    11.0.0.1%eth0 11.0.0.256 [2a00::1] example.com localhost`);
  const others = ['', ' 11.0.0.1', '11.0.0.1\n', undefined, null, 184549377, ['11.0.0.1'], {}];
  t.strictSame([...texts, ...others].filter(isPublicAddress), []);
});

t.test('a host-local target, however it is spelled', async (t) => {
  const isLocal = (host) => isHostLocal({ host, port: 80 });
  const local = words(`
    localhost LOCALHOST. db.localhost localhost.localdomain localhost6 ip6-localhost 127.0.0.1 127.9.9.9 127.1
    0x7f000001 2130706433 0177.0.0.1 0 0.0.0.0 ::1 0:0:0:0:0:0:0:1 ::1%lo :: ::ffff:127.0.0.1 ::ffff:7f00:1`);
  t.strictSame(local.filter(isLocal), local);
  t.ok(isHostLocal({ path: '/run/docker.sock' }));
  const others = words(
    'db localhost.example.com notlocalhost 127.example.com 128.0.0.1 10.0.0.1 1abc 999.1.1.1 ::2',
  );
  t.strictSame(others.filter(isLocal), []);
});
