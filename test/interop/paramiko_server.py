"""A paramiko server that forwards to loopback, and prints its port.

Arguments: the host key, a certificate that it does not use, the user's public key, and the bytes after which to rekey.
"""

import socket
import sys
import threading

import paramiko

host_key, _, user_key, rekey_bytes = sys.argv[1:]
with open(user_key) as file:
    user_base64 = file.read().split()[1]


class Server(paramiko.ServerInterface):
    def __init__(self):
        self.targets = {}

    def get_allowed_auths(self, username):
        return "publickey"

    def check_auth_publickey(self, username, key):
        return paramiko.AUTH_SUCCESSFUL if key.get_base64() == user_base64 else paramiko.AUTH_FAILED

    def check_channel_direct_tcpip_request(self, chanid, origin, destination):
        if destination[0] != "127.0.0.1":
            return paramiko.OPEN_FAILED_ADMINISTRATIVELY_PROHIBITED
        self.targets[chanid] = destination
        return paramiko.OPEN_SUCCEEDED


def start(work, *args):
    threading.Thread(target=work, args=args, daemon=True).start()


def copy(source, sink):
    while data := source.recv(65536):
        sink.sendall(data)
    sink.shutdown(socket.SHUT_WR)


def serve(connection):
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    transport = paramiko.Transport(connection)
    transport.packetizer.REKEY_BYTES = int(rekey_bytes)
    transport.add_server_key(paramiko.Ed25519Key(filename=host_key))
    server = Server()
    transport.start_server(server=server)
    while channel := transport.accept():
        target = socket.create_connection(server.targets.pop(channel.get_id()))
        start(copy, channel, target)
        start(copy, target, channel)


listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    start(serve, listener.accept()[0])
