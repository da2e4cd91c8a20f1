"""The keeper: holds one connection to this host's sshd while the carriers to its client come and go.

tunnelpool sends this file, and then one line of orders, on the stdin of a command. The command starts a keeper or
finds its own again, hands it stdin and stdout, and waits until those are no longer needed.

A frame in either direction is the count of bytes received so far, a length, and that many bytes. Each side keeps what
the other has not counted, and sends it again on the next carrier. The bytes are SSH's ciphertext.
"""

import array
import os
import select
import signal
import socket
import struct
import sys
import time
from contextlib import suppress
from typing import List, Optional

HEADER = struct.Struct(">QI")
# In place of a length: the stream is over; or its login has succeeded, so it is worth waiting for.
END = 0xFFFFFFFF
STAY = 0xFFFFFFFE
# Comes with a carrier's descriptors: its number, and how many bytes the client has received.
HANDOVER = struct.Struct(">QQ")
# The most that is read at once, that waits to be written, or that goes unacknowledged by the keeper.
CHUNK_BYTES = 256 * 1024
MAX_KEPT_BYTES = 16 * 1024 * 1024


class Carrier:
    """The stdin and stdout of the latest command."""

    def __init__(self, command: socket.socket, reader: int, writer: int, sent: int) -> None:
        self.command = command
        self.reader = reader
        self.writer = writer
        self.sent = sent
        # The count in the latest frame. A new carrier owes one at once.
        self.told = -CHUNK_BYTES
        self.unwritten = memoryview(b"")
        self.header = b""
        self.payload_left = 0
        self.ended = False
        for descriptor in (reader, writer):
            os.set_blocking(descriptor, False)

    def close(self) -> None:
        os.close(self.reader)
        os.close(self.writer)
        self.command.close()


class Keeper:
    def __init__(self, listener: socket.socket, sshd: socket.socket, wait: float, heartbeat: float) -> None:
        self.listener = listener
        self.sshd = sshd
        self.sshd_open = True
        self.wait = wait
        self.heartbeat = heartbeat
        self.stays = False
        self.deadline = time.monotonic() + 5
        self.carrier: Optional[Carrier] = None
        self.number = 0
        # What sshd has sent from the byte `acknowledged` on, and what is yet to be written to it.
        self.kept = bytearray()
        self.acknowledged = 0
        self.inbox = bytearray()
        self.received = 0

    def run(self) -> None:
        while time.monotonic() < self.deadline and (self.sshd_open or self.carrier):
            carrier, sshd = self.carrier, self.sshd.fileno()
            readers, writers = [self.listener.fileno()], [sshd] if self.inbox else []
            if carrier:
                if self.sshd_open and self.unsent(carrier) < CHUNK_BYTES and len(self.kept) < MAX_KEPT_BYTES:
                    readers.append(sshd)
                if len(self.inbox) < CHUNK_BYTES:
                    readers.append(carrier.reader)
                if carrier.unwritten:
                    writers.append(carrier.writer)
            ready = select.select(readers, writers, [], max(0.0, self.deadline - time.monotonic()))[0]
            if sshd in ready:
                self.read_sshd()
            if carrier:
                self.serve(carrier, carrier.reader in ready)
            self.write_sshd()
            if self.listener.fileno() in ready:
                with suppress(OSError, ValueError, struct.error):
                    self.accept()

    def unsent(self, carrier: Carrier) -> int:
        return self.acknowledged + len(self.kept) - carrier.sent

    def read_sshd(self) -> None:
        try:
            data = self.sshd.recv(CHUNK_BYTES)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        self.kept += data
        self.sshd_open = bool(data)
        # sshd leaves Nagle's algorithm on, so its next packet would wait for a delayed ACK.
        with suppress(AttributeError, OSError):
            self.sshd.setsockopt(socket.IPPROTO_TCP, socket.TCP_QUICKACK, 1)

    def write_sshd(self) -> None:
        try:
            if self.inbox:
                del self.inbox[: self.sshd.send(self.inbox)]
        except BlockingIOError:
            pass
        except OSError:
            self.inbox.clear()

    def serve(self, carrier: Carrier, readable: bool) -> None:
        try:
            if readable:
                self.take(carrier, memoryview(os.read(carrier.reader, CHUNK_BYTES)))
            while carrier.unwritten or self.next_frame(carrier):
                carrier.unwritten = carrier.unwritten[os.write(carrier.writer, carrier.unwritten) :]
        except BlockingIOError:
            pass
        except (OSError, EOFError):
            carrier.close()
            self.carrier = None
            self.deadline = min(self.deadline, time.monotonic() + self.wait) if self.stays else 0

    def take(self, carrier: Carrier, data: memoryview) -> None:
        if not data:
            raise EOFError
        # Behind a NAT, sshd never learns that a carrier has died. Its client's heartbeat stops, though.
        self.deadline = time.monotonic() + self.heartbeat + self.wait
        while data:
            piece = data[: carrier.payload_left or HEADER.size - len(carrier.header)]
            data = data[len(piece) :]
            if carrier.payload_left:
                carrier.payload_left -= len(piece)
                self.received += len(piece)
                self.inbox += piece
                continue
            carrier.header += piece
            if len(carrier.header) == HEADER.size:
                count, carrier.payload_left = HEADER.unpack(carrier.header)
                carrier.header = b""
                if carrier.payload_left == END:
                    self.deadline = 0
                    return
                if carrier.payload_left == STAY:
                    self.stays, carrier.payload_left = True, 0
                self.acknowledge(count)

    def acknowledge(self, count: int) -> None:
        del self.kept[: count - self.acknowledged]
        self.acknowledged = count

    def next_frame(self, carrier: Carrier) -> bool:
        start, length = carrier.sent - self.acknowledged, self.unsent(carrier)
        ends = length == 0 and not self.sshd_open and not carrier.ended
        if length == 0 and not ends and self.received - carrier.told < CHUNK_BYTES:
            return False
        length = min(length, CHUNK_BYTES)
        header = HEADER.pack(self.received, END if ends else length)
        carrier.unwritten = memoryview(header + memoryview(self.kept)[start : start + length])
        carrier.sent += length
        carrier.told = self.received
        carrier.ended |= ends
        return True

    def accept(self) -> None:
        """A new carrier displaces the old one, unless its command was held up and a newer one has come first."""
        command = self.listener.accept()[0]
        command.settimeout(5)
        descriptors = array.array("i")
        message, attachments, _, _ = command.recvmsg(HANDOVER.size, socket.CMSG_SPACE(2 * descriptors.itemsize))
        for _, _, data in attachments:
            descriptors.frombytes(data)
        number, count = HANDOVER.unpack(message)
        reader, writer = descriptors
        carrier = Carrier(command, reader, writer, count)
        if number <= self.number:
            carrier.close()
            return
        if self.carrier:
            self.carrier.close()
        self.carrier, self.number = carrier, number
        self.stays = number > 1
        self.deadline = time.monotonic() + self.heartbeat + self.wait
        self.acknowledge(count)
        self.serve(carrier, False)

    def finish(self) -> None:
        """Lets sshd read the client's last words. Closing at once could reset them away."""
        self.sshd.settimeout(1)
        self.sshd.sendall(self.inbox)
        self.sshd.shutdown(socket.SHUT_WR)
        until = time.monotonic() + 1
        while self.sshd.recv(CHUNK_BYTES) and time.monotonic() < until:
            pass


def remove(folder: str) -> None:
    with suppress(OSError):
        os.unlink(folder + "/socket")
    with suppress(OSError):
        os.rmdir(folder)


def start(name: str, wait: float, heartbeat: float) -> str:
    """Leaves a keeper running in a session of its own, and gives its folder."""
    address, port = os.environ["SSH_CONNECTION"].split()[2:]
    sshd = socket.create_connection((address, int(port)), 5)
    sshd.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    sshd.setblocking(False)
    # The path of a unix socket has about 100 bytes at most.
    parents = [os.environ.get("TMPDIR", ""), "/tmp", "/dev/shm"]
    parent = next((each for each in parents if len(each) < 60 and os.access(each, os.W_OK)), "/tmp")
    folder = os.path.join(os.path.abspath(parent), "tunnelpool-" + name)
    listener = socket.socket(socket.AF_UNIX)
    os.mkdir(folder, 0o700)
    try:
        listener.bind(folder + "/socket")
        listener.listen(4)
        if os.fork():
            sshd.close()
            listener.close()
            return folder
    except OSError:
        remove(folder)
        raise
    try:
        os.setsid()
        os.chdir("/")
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
        null = os.open(os.devnull, os.O_RDWR)
        for descriptor in (0, 1, 2):
            os.dup2(null, descriptor)
        keeper = Keeper(listener, sshd, wait, heartbeat)
        keeper.run()
        keeper.finish()
    finally:
        remove(folder)
        os._exit(0)


def main(orders: List[str]) -> None:
    """The orders are a name, the carrier's number, the count received, two times in ms, and the first answer."""
    name, (number, count, wait, heartbeat) = orders[0], map(int, orders[1:5])
    machine = " ".join([socket.gethostname(), *os.environ.get("SSH_CONNECTION", "").split()[2:]])

    def answer(verdict: str, detail: str) -> None:
        words = [name, verdict, os.fsencode(detail).hex(), os.fsencode(machine).hex()]
        os.write(1, (":".join(words) + "\n").encode())

    try:
        folder = os.fsdecode(bytes.fromhex(orders[5])) if number > 1 else start(name, wait / 1000, heartbeat / 1000)
    except (OSError, KeyError, ValueError) as error:
        return answer("failed", f"{type(error).__name__}: {error}")
    keeper = socket.socket(socket.AF_UNIX)
    try:
        # Once a keeper has gone, another account could make a folder of that name.
        if os.lstat(folder).st_uid != os.geteuid():
            return answer("gone", folder)
        keeper.connect(folder + "/socket")
    except (FileNotFoundError, ConnectionRefusedError):
        # On a shared disk, the socket of a keeper on another machine refuses too.
        if orders[6:] == [os.fsencode(machine).hex()]:
            remove(folder)
        return answer("gone", folder)
    answer("ready", folder)
    keeper.sendmsg([HANDOVER.pack(number, count)], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", [0, 1]))])
    # sshd closes a command's stdin when the command exits.
    keeper.recv(1)


if __name__ == "__main__":
    main(sys.stdin.buffer.readline().decode().split())
