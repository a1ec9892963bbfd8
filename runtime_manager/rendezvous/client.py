"""The rendezvous at start.

The leader puts the address of a fresh listener in the store, and the others report there. Only a
live listener knows its token, so nothing left in the store by an earlier run can mislead.

A *twin* is a second process that claims a rank, and the *roll call* is the leader's listener.
"""

from __future__ import annotations

import contextlib
import errno
import os
import secrets
import socket
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from itertools import islice

import torch.distributed as dist

from runtime_manager.cluster import Endpoint
from runtime_manager.errors import StartupError, lacks_descriptors
from runtime_manager.rank_info import RankInfo
from runtime_manager.rendezvous import membership, messages, network, store
from runtime_manager.rendezvous.link import Link
from runtime_manager.rendezvous.listener import Listener
from runtime_manager.rendezvous.membership import Membership
from runtime_manager.rendezvous.messages import Message
from runtime_manager.rendezvous.server import LINKING_TIME, RendezvousServer
from runtime_manager.rendezvous.tree import FAN_OUT, Tree

_GRACE = 2.0  # For an answer from a process that is known to be there.
_TWIN_TIME = 1.0  # For a process that has just taken the port to open its rendezvous.


def rendezvous(
    me: RankInfo, place: Endpoint | dist.Store, timeout: float, *, one_host: bool = False
) -> Membership:
    """Meet at `place`: an address, or the store of an existing group, where rank 0 leads.

    With `one_host`, or an endpoint that says so, only loopback is listened on. Call it inside
    `leaving_nothing`.
    """
    return RendezvousClient(me, place, timeout, one_host).run()


@contextlib.contextmanager
def leaving_nothing() -> Iterator[None]:
    """If the block fails, close the store that it began to serve, and its connections."""
    was_serving, handled = store.server() is not None, sys.exc_info()[1]
    try:
        yield
    except BaseException as error:
        if not was_serving:
            store.stop_serving()
        # Torch's stores and groups close with their last reference, and tracebacks hold some.
        link: BaseException | None = error
        while link is not None and link is not handled:
            traceback.clear_frames(link.__traceback__)
            link = link.__context__
        raise


class RendezvousClient:
    """One rank's way into the job: it finds the store, and then leads or follows."""

    def __init__(
        self, me: RankInfo, place: Endpoint | dist.Store, timeout: float, one_host: bool
    ) -> None:
        self._me = me
        self._endpoint = place if isinstance(place, Endpoint) else None
        self._where = f" ({self._endpoint.origin})" if self._endpoint else ""
        self._timeout = timeout
        self._began = time.monotonic()
        self._deadline = self._began + timeout
        self._finder = store.Finder(place, me.rank, self._deadline)
        self._one_host = one_host or bool(self._endpoint and self._endpoint.loopback)
        self._cleanup = ExitStack()
        self._key = f"runtime_manager/{self._endpoint.job if self._endpoint else ''}/rendezvous"
        self._leads = self._endpoint.leads if self._endpoint else me.rank == 0
        self._serves = bool(self._endpoint and self._endpoint.serves)
        self._links: dict[int, Link] = {}
        self._refusal: str | None = None
        self._listener: socket.socket | None = None

    def run(self) -> Membership:
        network.require_store_descriptors()  # Each rank opens one, now or for its watchdog.
        with self._cleanup:
            try:
                return self._search()
            except BaseException:
                for link in self._links.values():
                    link.close()
                raise
            finally:
                self._finder.forget()

    def _search(self) -> Membership:
        if self._endpoint and self._serves:
            self._serve(self._endpoint)
        cutting = network.cutting_after(self._deadline + _GRACE, lambda: self._finder.in_use)
        self._cleanup.enter_context(cutting)
        while True:
            late, left_out = time.monotonic() > self._deadline, None
            try:
                for found in self._finder.stores():
                    if formed := self._attend(found):
                        return formed
                    if late and not left_out:
                        left_out = self._left_out(found)
            except StartupError:
                raise
            except (RuntimeError, OSError) as error:
                self._finder.forget()
                self._finder.note(str(error))
                if time.monotonic() > self._deadline + _GRACE:
                    self._finder.note("the store has stopped answering: frozen, or cut off")
            if lacks_descriptors(self._finder.problem):
                raise membership.descriptors_error(self._me.rank)
            now = time.monotonic()
            if late or now > self._deadline + _GRACE / 2:
                if self._serves:  # Without descriptors, its store turns even it away in silence.
                    network.require_store_descriptors()
                raise self._not_found(left_out)
            time.sleep(min(0.002 + (now - self._began) / 10, 0.25))

    def _serve(self, endpoint: Endpoint) -> None:
        try:
            endpoint = store.serve(endpoint, self._deadline)
        except dist.DistNetworkError as error:
            raise StartupError(
                f"rank {self._me.rank} ({self._me.process}) cannot connect to the store that it "
                f"serves{self._where}: {str(error).splitlines()[0]} Check that this host's DNS "
                "answers and that no firewall blocks loopback, or raise start_timeout.",
                [self._me.rank],
            ) from None
        except OSError as error:
            if lacks_descriptors(error):
                raise
            advice = "Check MASTER_ADDR, and set MASTER_PORT to a free port above 1023."
            if error.errno == errno.EADDRINUSE:
                advice = (
                    "The port is taken by another program or job, or another process claims this "
                    "rank. Set MASTER_PORT to a free port."
                )
            self._refusal = (
                f"rank {self._me.rank} ({self._me.process}) cannot listen on port "
                f"{endpoint.ports[-1]}{self._where}: {os.strerror(error.errno or 0)}. {advice}"
            )
            # If a twin of this rank has the port, reporting to it lets every rank name the fault.
            self._leads = False
            self._deadline = min(self._deadline, time.monotonic() + _TWIN_TIME)
        self._finder = store.Finder(endpoint, self._me.rank, self._deadline)

    def _left_out(self, found: dist.Store) -> StartupError | None:
        """The error for a job that has formed without this process, if one has.

        Ask only at the deadline: until then, that job may end and start again with this process.
        """
        formed = messages.decode(_read(found, f"{self._key}/formed"))
        if not isinstance(formed, messages.Formed):
            return None
        return membership.left_out_error(self._me, formed.processes, self._where)

    def _not_found(self, left_out: StartupError | None) -> StartupError:
        rank, waited = self._me.rank, f"within {self._timeout:.3g} s"
        if self._refusal:
            return StartupError(self._refusal, [rank])
        seen = self._finder.problem or (
            "the store answers, but no roll call is open in it, so it may be another job's"
        )
        if self._leads:
            return StartupError(
                f"rank {rank} could not open the roll call{self._where} {waited}: {seen}. "
                "Check MASTER_ADDR and MASTER_PORT, and that the launcher still runs.",
                [rank],
            )
        # Where the launcher picks the leader, rank 0 knows only that it is not itself.
        leader, blamed = ("rank 0", [0]) if rank else ("the first task of the first host", [])
        return left_out or StartupError(
            f"{leader} did not start {waited}, or rank {rank} cannot reach it{self._where}: "
            f"{seen}. Look in its log, check MASTER_ADDR, MASTER_PORT and the firewall, check "
            "that no other process has this rank, or raise start_timeout.",
            blamed,
        )

    def _attend(self, found: dist.Store) -> Membership | None:
        posted = _read(found, self._key)
        if isinstance(invitation := messages.decode(posted), messages.Invitation):
            with self._finder.idle():
                if link := self._greet(found, invitation):
                    return self._follow(found, link, invitation)
        return self._lead(found, posted) if self._leads else None

    def _listen(self, loopback: bool) -> socket.socket:
        if self._listener is None:
            listener = network.listen(network.LOOPBACK if loopback else None)
            self._listener = self._cleanup.enter_context(listener)
        return self._listener

    def _own_hosts(self, found: dist.Store) -> list[str]:
        """The addresses under which the others may find the leader."""
        if self._one_host:
            return [network.LOOPBACK]
        if (address := store.address_of(found)) is None:
            return [*network.outward_addresses(), network.LOOPBACK]
        # Others may reach the store through a proxy, such as a service that forwards one port.
        route = network.route_to(address.host) or self._me.host
        return [route, *network.outward_addresses(), self._me.host]

    def _membership(
        self, found: dist.Store, token: str, infos: list[RankInfo], tree: Tree
    ) -> Membership:
        address = store.address_of(found)
        if self._endpoint:
            names = list(islice(self._endpoint.hosts, 2))
        else:
            names = [address.host] if address else []
        host = names[0] if len(names) == 1 else infos[tree.root].address
        port = address.port if address else None
        return Membership(infos, tree, self._links, dist.PrefixStore(token, found), host, port)

    def _lead(self, found: dist.Store, stale: bytes) -> Membership | None:
        listener, hosts = self._listen(self._one_host), self._own_hosts(found)
        token = secrets.token_hex(16)
        port = listener.getsockname()[1]
        invitation = messages.encode(messages.Invitation(hosts, port, token, self._me))
        # torch takes bytes too, and junk need not be text.
        posted = found.compare_set(self._key, stale, invitation)  # type: ignore[arg-type]
        if posted != invitation.encode():
            return None
        place = f"on any port{self._where}"
        if hosts == [network.LOOPBACK]:
            place = (
                f"on loopback, which other hosts cannot{self._where}. If the job has several, "
                "set LOCAL_WORLD_SIZE to the number of ranks on each"
            )
        try:
            with self._finder.idle():
                server = RendezvousServer(self._me, listener, token, place, self._deadline)
                members, self._links = server.gather(self._timeout)
        finally:
            with contextlib.suppress(RuntimeError):
                found.compare_set(self._key, invitation, "{}")
        infos = members.infos
        if self._serves:  # Any other store may outlive this job, and the record would mislead.
            formed = messages.Formed([info.process for info in infos])
            found.set(f"{self._key}/formed", messages.encode(formed))
        tree = Tree(len(infos), self._me.rank)
        for rank in self._links.keys() - tree.children(self._me.rank):
            self._links.pop(rank).close()
        return self._membership(found, token, infos, tree)

    def _greet(self, found: dist.Store, invitation: messages.Invitation) -> Link | None:
        # The leader is usually on the store's host, and this rank knows that it can reach that.
        address = store.address_of(found)
        near = [address.host] if address and invitation.hosts != [network.LOOPBACK] else []
        problems: list[str] = []
        for host in dict.fromkeys(near + invitation.hosts):
            if problems and time.monotonic() > self._deadline + _GRACE:
                break
            try:
                link = Link(network.dial(host, invitation.port))
            except (OSError, ValueError, OverflowError) as error:  # Or the address is junk.
                problems.append(f"{host}:{invitation.port}: {error}")
                continue
            hello = link.receive(time.monotonic() + _GRACE, messages.LONGEST_HELLO)
            if hello == messages.Hello(invitation.token[:16]):
                return link
            problems.append(f"{host}:{invitation.port} does not answer")
            link.close()
        if problems:
            self._finder.note(f"its roll call at {problems[0]}")
        return None

    def _follow(
        self, found: dist.Store, link: Link, invitation: messages.Invitation
    ) -> Membership | None:
        leader, token = invitation.leader, invitation.token
        self._links[leader.rank] = link
        me = replace(self._me, address=network.plain_address(link.socket.getsockname()[0]))
        if me.world_size > FAN_OUT + 1:
            listener = self._listen(self._one_host or invitation.hosts == [network.LOOPBACK])
            me = replace(me, port=listener.getsockname()[1])
        link.send(messages.Hello(token, me))
        # Not `_deadline`, which is only a second away for a twin that lost the port: the leader
        # waits a little for other ranks before it reports a conflict.
        answer = self._await(leader, self._began + self._timeout)
        if not isinstance(answer, messages.Members):
            # That rendezvous is over, and this is a retry.
            self._links.pop(leader.rank).close()
            return None
        infos = answer.infos
        tree = Tree(len(infos), leader.rank)
        self._join_tree(tree, infos, answer.token)
        return self._membership(found, token, infos, tree)

    def _await(self, leader: RankInfo, deadline: float, linking: bool = False) -> Message:
        """The leader's next message. At `deadline`, ask it who is missing."""
        link = self._links[leader.rank]
        answer = link.receive(deadline)
        if answer is None and not link.ended:
            # Should the job form this instant, the leader's watchdog takes it for a heartbeat.
            link.send(messages.Overdue(self._timeout, linking))
            answer = link.receive(time.monotonic() + _GRACE)
        if answer is None:
            raise membership.lost_error(leader) if link.ended else membership.silent_error([leader])
        if isinstance(answer, messages.Refusal):
            raise StartupError(answer.text, answer.ranks)
        return answer

    def _join_tree(self, tree: Tree, infos: list[RankInfo], token: str) -> None:
        """The leader's children keep their link to it. Deeper ranks connect to their parents."""
        if tree.size <= FAN_OUT + 1:
            return
        rank, parent = self._me.rank, tree.parent(self._me.rank)
        assert parent is not None and self._listener is not None
        deadline = max(self._deadline, time.monotonic() + LINKING_TIME)
        if parent != tree.root:
            self._links[tree.root].send(self._call_parent(infos[parent], token))
        self._await(infos[tree.root], deadline, linking=True)
        if parent != tree.root:
            self._links.pop(tree.root).close()
        # Every child has called by now, so nothing that befalls one can hold this up.
        deadline = time.monotonic() + LINKING_TIME
        with contextlib.closing(Listener(self._listener, token, FAN_OUT)) as listener:
            while awaited := set(tree.children(rank)) - self._links.keys():
                if (left := deadline - time.monotonic()) <= 0:
                    raise membership.lost_error(infos[min(awaited)])
                for link, info in listener.poll(left):
                    if info and info.rank in awaited:
                        listener.release(link)
                        self._links[info.rank] = link

    def _call_parent(self, parent: RankInfo, token: str) -> Message:
        """Connect to this rank's parent, and return the report of that for the leader."""
        try:
            link = Link(network.dial(parent.address, parent.port, LINKING_TIME - 1))
        except OSError as error:
            fault = membership.unreachable_error(self._me, parent, str(error))
            return messages.Refusal(str(fault), fault.ranks)
        self._links[parent.rank] = link
        link.send(messages.Hello(token, self._me))
        return messages.Linked()


def _read(found: dist.Store, key: str) -> bytes:
    # We never delete a key, so it cannot vanish between the calls, which would block the second.
    return found.get(key) if found.check([key]) else b""
