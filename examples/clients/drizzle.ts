import pg from 'pg';
import { createSocket, type Dialer } from 'tunnelpool';

/**
 * A pg pool to give to `drizzle()`. With a plain one, a transaction that loses its tunnel crashes the process, or keeps
 * its connection until every query hangs.
 *
 * A failed query has the `TunnelError` in `error.cause`. In a transaction, only `onError` sees it.
 */
export function createPgPool(
  dialer: Dialer,
  config: pg.PoolConfig,
  onError: (error: Error) => void = console.error,
): pg.Pool {
  const db = new pg.Pool({ ...config, stream: () => createSocket(dialer) });
  return db.on('error', onError).on('connect', (connection) =>
    connection.on('error', (error) => {
      onError(error);
      try {
        connection.release(error);
      } catch {
        // It was not in use.
      }
      // Drizzle may release it too, and a second release would throw.
      connection.release = () => undefined;
    }),
  );
}
