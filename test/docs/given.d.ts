// The names that a block in the docs may take for granted. It imports or declares every other.
declare const pool: import('tunnelpool').TunnelPool;
declare const tunnel: import('tunnelpool').Tunnel;
declare const hosts: import('tunnelpool').Host[];
declare const createPool: typeof import('tunnelpool').createPool;
declare const connect: typeof import('tunnelpool').connect;
