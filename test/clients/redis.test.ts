import { Redis } from 'ioredis';
import t from 'tap';
import { forwardLocal } from 'tunnelpool/proxy';
import { startBastion } from '../fixtures/bastion.js';
import { startRedis } from '../fixtures/databases.js';
import { nextEvent, record, until } from '../fixtures/waits.js';

const [bastion, server] = await Promise.all([startBastion(), startRedis()]);
t.teardown(() => Promise.all([bastion.close(), server.close()]));

for (const [name, to] of Object.entries({ TCP: `127.0.0.1:${server.port}`, 'a unix socket': server.path })) {
  t.test(`ioredis, forwarded to ${name}, rides out a restart of sshd`, async (t) => {
    const listener = await forwardLocal(bastion.pool, { listen: 0, to });
    const [redis, subscriber] = [new Redis({ ...listener.address }), new Redis({ ...listener.address })];
    const errors = record(redis, 'error');
    const messages = record(
      subscriber.on('error', () => {}),
      'message',
    );
    await subscriber.subscribe(name);
    t.equal(await redis.incr(name), 1);

    await Promise.all([nextEvent(redis, 'close'), bastion.sshd.stop()]);
    t.match(errors, [{ code: 'ECONNRESET' }]);
    const duringOutage = redis.incr(name);
    await bastion.sshd.start();
    t.equal(await duringOutage, 2);
    await until(() => redis.publish(name, 'back'), 'the subscriber to return');
    t.equal(await until(() => messages[0]), name);

    await Promise.all([redis.quit(), subscriber.quit()]);
    await listener.close({ drainMs: 60_000 });
    await bastion.noOpenSockets();
  });
}
