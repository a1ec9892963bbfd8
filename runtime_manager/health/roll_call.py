"""The roll call at start.

The leader puts the address of a fresh listener in the store, and the others report there. Only a
live listener knows its token, so nothing left in the store by an earlier run can mislead.
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import threading
import time
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

import torch.distributed as dist

from runtime_manager.errors import StartupError
from runtime_manager.health import network, store
from runtime_manager.health.leader import Leader
from runtime_manager.health.link import Link, Message
from runtime_manager.health.roster import Entry, lost_error
from runtime_manager.health.tree import FAN_OUT, Tree
from runtime_manager.topology import MeetingPoint

_GRACE = 2.0  # For an answer from a process that is known to be there.
_LINK_TIMEOUT = 30.0


@dataclass
class Assembly:
    """A job that has formed. `store` has a prefix that no other run has used."""

    entries: list[Entry]
    tree: Tree
    links: dict[int, Link]
    store: dist.Store


def call_roll(
    me: Entry, place: MeetingPoint | dist.Store, timeout: float, *, one_host: bool = False
) -> Assembly:
    """Meet at `place`: an address, or the store of an existing group, where rank 0 leads."""
    with ExitStack() as cleanup:
        roll_call = _RollCall(me, place, timeout, one_host, cleanup)
        try:
            return roll_call.run()
        except BaseException:
            roll_call.abandon()
            raise


class _RollCall:
    def __init__(
        self,
        me: Entry,
        place: MeetingPoint | dist.Store,
        timeout: float,
        one_host: bool,
        cleanup: ExitStack,
    ) -> None:
        self._me = me
        self._meeting = place if isinstance(place, MeetingPoint) else None
        self._finder = store.Finder(place)
        self._timeout = timeout
        self._deadline = time.monotonic() + timeout
        self._one_host = one_host or bool(self._meeting and self._meeting.loopback)
        self._cleanup = cleanup
        self._key = f"runtime_manager/{self._meeting.job if self._meeting else ''}/roll_call"
        self._leads = self._meeting.leads if self._meeting else me.rank == 0
        self._was_serving = store.server() is not None
        self._links: dict[int, Link] = {}
        self._refusal: StartupError | None = None
        self._listener: socket.socket | None = None

    def abandon(self) -> None:
        for link in self._links.values():
            link.close()
        self._finder.forget()
        if not self._was_serving:
            store.stop_serving()

    def run(self) -> Assembly:
        if self._meeting and self._meeting.serves and self._meeting.file is None:
            self._serve(self._meeting)
        timer = threading.Timer(min(self._timeout + _GRACE, threading.TIMEOUT_MAX), self._unblock)
        timer.daemon = True
        timer.start()
        self._cleanup.callback(timer.join)
        self._cleanup.callback(timer.cancel)
        began = time.monotonic()
        while True:
            try:
                for found in self._finder.stores():
                    if assembly := self._attend(found):
                        return assembly
            except (dist.DistError, OSError) as error:
                self._finder.forget()
                self._finder.problem = str(error).partition("\n")[0]
            now = time.monotonic()
            if now > self._deadline:
                raise self._refusal or self._absent_leader()
            time.sleep(min(0.002 + (now - began) / 10, 0.25))

    def _unblock(self) -> None:
        if self._finder.port_in_use is not None:
            network.cut_connections_to(self._finder.port_in_use)

    def _serve(self, meeting: MeetingPoint) -> None:
        try:
            self._finder.look_only_at(store.serve(meeting))
        except OSError as error:
            self._refusal = StartupError(
                f"rank {self._me.rank} ({self._me.process}) cannot listen on port "
                f"{meeting.ports[-1]} ({meeting.origin}): {os.strerror(error.errno or 0)}. "
                "The port is taken by another program or job, or another process claims this "
                "rank. Set MASTER_PORT to a free port.",
                [self._me.rank],
            )
            # If a twin of this rank has the port, reporting to it lets every rank name the fault.
            self._leads = False
            self._deadline = min(self._deadline, time.monotonic() + 0.5)

    def _absent_leader(self) -> StartupError:
        where = f" ({self._meeting.origin})" if self._meeting else ""
        seen = self._finder.problem or "the store answers, but no roll call is open in it"
        if self._leads:
            return StartupError(
                f"rank {self._me.rank} could not reach the launcher's store{where} within "
                f"{self._timeout:.3g} s: {seen}. Check MASTER_ADDR and MASTER_PORT.",
                [self._me.rank],
            )
        return StartupError(
            f"rank 0 did not start within {self._timeout:.3g} s, or rank {self._me.rank} cannot "
            f"reach it{where}: {seen}. Look in rank 0's log, check MASTER_ADDR, MASTER_PORT and "
            "the firewall, check that no other process has this rank, or raise start_timeout.",
            [0],
        )

    def _attend(self, found: dist.Store) -> Assembly | None:
        posted = found.get(self._key).decode() if found.check([self._key]) else ""
        if posted and (link := self._greet(found, json.loads(posted))):
            return self._follow(found, link, json.loads(posted))
        return self._lead(found, posted) if self._leads else None

    def _listen(self, found: dist.Store) -> tuple[socket.socket, list[str]]:
        """This rank's listener, and the addresses under which others may find it."""
        address = store.address_of(found)
        bound: str | None
        if self._one_host or (not self._meeting and address and network.is_loopback(address[0])):
            bound, hosts = network.LOOPBACK, [network.LOOPBACK]
        elif address:
            bound, hosts = None, [network.route_to(address[0]) or self._me.host, self._me.host]
        else:
            chosen = os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]
            bound = network.interfaces().get(chosen) or network.host_name_address()
            hosts = [bound]
        if self._listener is None:
            self._listener = self._cleanup.enter_context(network.listen(bound))
        return self._listener, hosts

    def _lead(self, found: dist.Store, stale: str) -> Assembly | None:
        listener, hosts = self._listen(found)
        token = secrets.token_hex(16)
        port = listener.getsockname()[1]
        notice = json.dumps({"hosts": hosts, "port": port, "token": token, "by": asdict(self._me)})
        if found.compare_set(self._key, stale, notice).decode() != notice:
            return None
        try:
            entries, self._links = Leader(self._me, listener, token).gather(self._deadline)
        finally:
            with contextlib.suppress(RuntimeError):
                found.delete_key(self._key)
        tree = Tree(len(entries), self._me.rank)
        for rank in self._links.keys() - tree.children(self._me.rank):
            self._links.pop(rank).close()
        return Assembly(entries, tree, self._links, dist.PrefixStore(token, found))

    def _greet(self, found: dist.Store, notice: Message) -> Link | None:
        # The leader is usually on the store's host, and this rank knows that it can reach that.
        address = store.address_of(found)
        near = [address[0]] if address and notice["hosts"] != [network.LOOPBACK] else []
        for host in dict.fromkeys(near + notice["hosts"]):
            try:
                link = Link(network.dial(host, notice["port"]))
            except OSError as error:
                self._finder.problem = f"its roll call at {host}:{notice['port']}: {error}"
                continue
            if link.receive(time.monotonic() + _GRACE) == {"token": notice["token"][:16]}:
                return link
            link.close()
        return None

    def _follow(self, found: dist.Store, link: Link, notice: Message) -> Assembly | None:
        leader, token = Entry(**notice["by"]), notice["token"]
        self._links[leader.rank] = link
        me = replace(self._me, address=network.plain_address(link.socket.getsockname()[0]))
        if me.world_size > FAN_OUT + 1:
            me.port = self._listen(found)[0].getsockname()[1]
        link.send({"token": token, "entry": asdict(me)})
        answer = link.receive(self._deadline)
        if answer is None and not link.ended:
            link.send({"waited": self._timeout})
            answer = link.receive(time.monotonic() + _GRACE)
        if answer is None:
            if link.ended:
                raise lost_error(leader)
            raise StartupError(
                f"rank {leader.rank} ({leader.process}) stopped answering while the ranks were "
                "joining: it is frozen, or its host is cut off.",
                [leader.rank],
            )
        if "error" in answer:
            raise StartupError(answer["error"], answer["ranks"])
        if "entries" not in answer:  # That roll call has failed, and this is a retry.
            self._links.pop(leader.rank).close()
            return None
        entries = [Entry(**entry) for entry in answer["entries"]]
        tree = Tree(len(entries), leader.rank)
        self._join_tree(tree, entries, token)
        return Assembly(entries, tree, self._links, dist.PrefixStore(token, found))

    def _join_tree(self, tree: Tree, entries: list[Entry], token: str) -> None:
        """The leader's children keep their link to it. Deeper ranks connect to their parents."""
        rank = self._me.rank
        parent = tree.parent(rank)
        if parent is not None and parent != tree.root:
            self._links.pop(tree.root).close()
            try:
                connection = network.dial(
                    entries[parent].address, entries[parent].port, _LINK_TIMEOUT
                )
            except OSError as error:
                raise lost_error(entries[parent]) from error
            self._links[parent] = Link(connection)
            self._links[parent].send({"token": token, "rank": rank})
        deadline = time.monotonic() + _LINK_TIMEOUT
        while awaited := set(tree.children(rank)) - self._links.keys():
            assert self._listener is not None
            self._listener.settimeout(max(deadline - time.monotonic(), 0.001))
            try:
                link = Link(self._listener.accept()[0])
            except OSError as error:
                raise lost_error(entries[min(awaited)]) from error
            hello = link.receive(time.monotonic() + _GRACE) or {}
            if hello.get("token") == token and hello.get("rank") in awaited:
                self._links[hello["rank"]] = link
            else:
                link.close()
