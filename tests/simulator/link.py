"""Sockets between all members of a communicator. Their names are abstract, so no file is made."""

import contextlib
import os
import pickle
import select
import socket
import struct
import time

_LENGTH = struct.Struct("=Q")


class Aborted(Exception):
    """The link was aborted while it waited."""


class _Inbox:
    """One message on its way in. It never reads into the next."""

    def __init__(self):
        self.data, self._filled, self._sized = bytearray(_LENGTH.size), 0, False

    @property
    def full(self):
        return self._sized and self._filled == len(self.data)

    def read(self, source):
        if not (count := source.recv_into(memoryview(self.data)[self._filled :])):
            raise ConnectionResetError
        self._filled += count
        if not self._sized and self._filled == len(self.data):
            self.data, self._filled, self._sized = bytearray(*_LENGTH.unpack(self.data)), 0, True


class Link:
    """Constructing it waits, without limit, until all `size` members have done so."""

    def __init__(self, name, rank, size):
        self.rank, self.size = rank, size
        self._peers = {}
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(f"\0{name}/{rank}")
            listener.listen(size)
            for peer in range(rank):
                self._peers[peer] = _dial(f"\0{name}/{peer}")
                self._peers[peer].sendall(bytes([rank]))
            while len(self._peers) < size - 1:
                caller, _ = listener.accept()
                self._peers[caller.recv(1)[0]] = caller
        for peer in self._peers.values():
            peer.setblocking(False)
        self._abort_flag = os.eventfd(0)

    def exchange(self, messages, sources):
        """Send each peer its entry of `messages`, and return what `sources` sent, by rank.

        A peer that has gone is waited for like one that is late, until `abort`.
        """
        unsent = {peer: _frame(value) for peer, value in messages.items() if peer != self.rank}
        inboxes = {peer: _Inbox() for peer in sources if peer != self.rank}
        gone = set()
        while unsent or not all(inbox.full for inbox in inboxes.values()):
            reading = {peer for peer, inbox in inboxes.items() if not inbox.full}
            for peer, events in self._poll(reading - gone, unsent.keys() - gone):
                try:
                    if peer in reading and events != select.POLLOUT:
                        inboxes[peer].read(self._peers[peer])
                    elif rest := unsent[peer][self._peers[peer].send(unsent[peer]) :]:
                        unsent[peer] = rest
                    else:
                        del unsent[peer]
                except ConnectionError:
                    gone.add(peer)
        return {
            peer: messages[peer] if peer == self.rank else pickle.loads(inboxes[peer].data)
            for peer in sources
        }

    def all_gather(self, value):
        everyone = range(self.size)
        return list(self.exchange(dict.fromkeys(everyone, value), everyone).values())

    def hang_up(self):
        for peer in self._peers.values():
            peer.shutdown(socket.SHUT_WR)

    def await_hang_ups(self):
        """Wait until each peer has hung up or died."""
        for peer in self._peers.values():
            peer.setblocking(True)
            with contextlib.suppress(ConnectionError):
                while peer.recv(4096):
                    pass

    def abort(self):
        os.eventfd_write(self._abort_flag, 1)

    def close(self):
        for peer in self._peers.values():
            peer.close()
        os.close(self._abort_flag)

    def _poll(self, reading, writing):
        poller, ranks = select.poll(), {}
        poller.register(self._abort_flag, select.POLLIN)
        for peer in reading | writing:
            ranks[self._peers[peer].fileno()] = peer
            events = select.POLLIN * (peer in reading) | select.POLLOUT * (peer in writing)
            poller.register(self._peers[peer], events)
        ready = dict(poller.poll())
        if self._abort_flag in ready:
            raise Aborted
        return [(ranks[descriptor], events) for descriptor, events in ready.items()]


def _dial(address):
    connection = socket.socket(socket.AF_UNIX)
    while connection.connect_ex(address):
        time.sleep(0.002)
    return connection


def _frame(value):
    data = pickle.dumps(value)
    return memoryview(_LENGTH.pack(len(data)) + data)
