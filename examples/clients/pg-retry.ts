import { setTimeout } from 'node:timers/promises';
import type pg from 'pg';
import { TunnelError } from 'tunnelpool';

/**
 * Runs a query, and once more if its tunnel is lost. A lost query may have run, so pass only harmless ones.
 *
 * If a NAT has dropped the tunnel, the first try fails only after about 10 s. To shorten that, give the tunnel pool
 * `keepalive: { replacedMs: 500 }`.
 */
export async function read(db: pg.Pool, sql: string, values?: unknown[]): Promise<pg.QueryResult> {
  try {
    return await db.query(sql, values);
  } catch (error) {
    if (!(error instanceof TunnelError && error.reason === 'lost')) throw error;
    // This lets pg drop its other connections on that tunnel.
    await setTimeout(50);
    return db.query(sql, values);
  }
}
