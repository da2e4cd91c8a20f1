"""An asyncssh server that forwards to loopback, and prints its port.

Arguments: the host key, its certificate, the user's public key, and the bytes after which to rekey.
"""

import asyncio
import sys

import asyncssh

host_key, certificate, user_key, rekey_bytes = sys.argv[1:]


class Server(asyncssh.SSHServer):
    def connection_requested(self, dest_host, dest_port, orig_host, orig_port):
        return dest_host == "127.0.0.1"


async def main():
    server = await asyncssh.listen(
        "127.0.0.1",
        0,
        config=None,
        server_factory=Server,
        server_host_keys=[(host_key, certificate)],
        authorized_client_keys=user_key,
        rekey_bytes=int(rekey_bytes),
    )
    print(server.get_port(), flush=True)
    await server.wait_closed()


asyncio.run(main())
