// When an upload asks an old OpenSSH for a segment's worth of replies. What that gains is shown in bench/.
import t from 'tap';
import { WindowNudge } from '../../../dist/ssh/flow/host-delay.js';
import { isOpenSshBefore10 } from '../../../dist/ssh/quirks.js';
import { startRelay } from '../../fixtures/relay.js';
import { MiB, own, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { digestOf, seededDigest, seededStream, startEcho } from '../../fixtures/targets.js';

/** How many pings have been sent after each time that an upload is blocked, with so many MiB sent in all. */
function pingsAfter(baseRttMs, sentMib) {
  let pings = 0;
  const nudge = new WindowNudge({ ping: () => pings++ }, { baseRttMs });
  return sentMib.map((mib) => (nudge.blocked(mib * MiB), pings));
}

t.test('it asks once for each half MiB, and only on a long link', async (t) => {
  t.same(pingsAfter(50, [0.1, 2, 2, 2.4, 2.5]), [0, 53, 53, 53, 106]);
  t.same(pingsAfter(1, [2, 4]), [0, 0]);
});

t.test('only OpenSSH before 10 needs it', async (t) => {
  const servers = ['OpenSSH_9.2p1 Debian-2', 'OpenSSH_for_Windows_9.5', 'OpenSSH_10.5', 'dropbear_2022.83'];
  t.same(
    servers.map((name) => isOpenSshBefore10(`SSH-2.0-${name}`)),
    [true, true, false, false],
  );
});

t.test('an upload that outruns its window on a long link arrives whole, across rekeys', async (t) => {
  const [sshd, echo] = [await own(t, startSshd({ flavour: 'openssh' })), await own(t, startEcho())];
  const relay = await own(t, startRelay(sshd, { delayMs: 15 }));
  const tunnel = await tunnelTo(t, sshd, { address: relay.address, rekey: { bytes: 5 * MiB } });
  const socket = await tunnel.dial(echo.address);
  seededStream(12 * MiB).pipe(socket);
  t.strictSame(await digestOf(socket), seededDigest(12 * MiB));
  t.ok(relay.connections[0].up.received > 12 * MiB, 'through the relay');
});
