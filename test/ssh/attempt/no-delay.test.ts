import t from 'tap';
import { needs } from '../../fixtures/needs.js';
import { NEVER_MS, own, poolOf, tunnelTo } from '../../fixtures/scene.js';
import { startSshd } from '../../fixtures/sshd.js';
import { roundTrip, startEcho } from '../../fixtures/targets.js';
import { until, within } from '../../fixtures/waits.js';

const echo = await own(t, startEcho());
const commandsOn = (sshd) => sshd.log().match(/Starting session/g)?.length ?? 0;
const sshdWith = (t, ...config) => own(t, startSshd({ flavour: 'openssh', config }));

const system = await sshdWith(t);
const { serverVersion } = (await tunnelTo(t, system)).info;
const old = { skip: !/OpenSSH_\d\./.test(serverVersion) && "this machine's OpenSSH is 10 or later" };

t.test('hostNoDelay runs one command on each tunnel, and none is run without it', old, async (t) => {
  await (await tunnelTo(t, system)).exec('exit');
  t.equal(commandsOn(system), 1, "only the test's own");
  const pool = poolOf(t, system, { hostNoDelay: true, tunnels: { min: 2 } });
  await until(() => commandsOn(system) === 3);
  t.has(pool.status()[0], { tunnels: 2, sockets: 0 });
});

t.test('its outcome is ignored: a refusal, a flood, or a command that never ends', old, async (t) => {
  for (const line of ['MaxSessions 0', 'ForceCommand head -c 10000000 /dev/zero', 'ForceCommand sleep 600']) {
    const sshd = await sshdWith(t, line);
    const tunnel = await tunnelTo(t, sshd, { hostNoDelay: true });
    await sshd.waitForLog(/Starting session|no more sessions/);
    t.equal(await roundTrip(await tunnel.dial(echo.address)), 'hello', line);
    await within(tunnel.close({ drainMs: NEVER_MS }), 'the drain', 8000);
  }
});

t.test('it runs nothing on OpenSSH 10', needs.openssh10, async (t) => {
  const sshd = await own(t, startSshd({ flavour: 'openssh-10' }));
  await (await tunnelTo(t, sshd, { hostNoDelay: true })).exec('exit');
  t.equal(commandsOn(sshd), 1, "only the test's own");
});
