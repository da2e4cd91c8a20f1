// What -f waits for before it goes to the background.
import type { TunnelError, TunnelPool } from '../../index.js';
import { outlastsRefusal } from '../autossh-environment.js';
import type { RemoteForward } from '../forwards/remote-forward.js';
import { report } from '../output/report.js';

/** Gives the error of a host's first attempt, or nothing once it is ready. */
function firstAttempt(pool: TunnelPool, host: string): Promise<TunnelError | undefined> {
  return new Promise((resolve) => {
    const look = (): void => {
      const { state, lastError } = pool.status().find(({ name }) => name === host) ?? {};
      if (state === 'connecting' && !lastError) return;
      pool.off('state', look);
      resolve(state === 'ready' ? undefined : lastError);
    };
    pool.on('state', look);
    look();
  });
}

/**
 * Waits until each destination has been tried once, and each that is up has answered for every -R. As with ssh, a
 * refused login is a failure. As with autossh, which is often started before the network, an outage is none.
 */
export async function awaitFirstAttempts(pool: TunnelPool, remote: RemoteForward[]): Promise<void> {
  const errors = await Promise.all(
    pool.status().map(async ({ name }) => {
      const error = await firstAttempt(pool, name);
      if (!error) await Promise.all(remote.map((forward) => forward.answered(name)));
      return error;
    }),
  );
  if (errors.every((error) => error?.retryable === false) && !outlastsRefusal()) {
    throw new Error(
      'could not log in to any destination. To keep trying in the background, set AUTOSSH_GATETIME=0',
    );
  }
  if (errors.every(Boolean)) report.warn('no destination is connected yet. tunnelpool keeps trying');
}
