"""Finding this user's jobs on this host, and putting a question to one."""

from __future__ import annotations

import contextlib
import secrets
import selectors
import socket
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from runtime_manager.rendezvous.link import Link
from runtime_manager.watchdog.local_sockets import Address, addresses, peer_of
from runtime_manager.watchdog.messages import Answer, Processes, Question

_SILENCE = 1.0  # Seconds without any answer, after which the other ranks count as silent.

Job = list[Address]  # Its ranks on this host.


class Answers(NamedTuple):
    """What one question has brought.

    Attributes:
        silent: The ranks that it was meant for and that have not answered. Any other rank without
            an answer is cut off behind one of these, or the job has no watchdog.
        stopped: Those of them that this host's system shows to be stopped.
    """

    job: Job
    by_rank: dict[int, Answer]
    processes: Processes | None
    silent: list[int]
    stopped: list[int]


def find_jobs(pid: int | None = None) -> list[Job]:
    """All, or those with a rank that is the process `pid`, or else its launcher or its worker."""
    jobs: dict[str, Job] = {}
    for each in addresses():
        jobs.setdefault(each.job, []).append(each)
    found = list(jobs.values())
    if pid is not None:
        owners = set(_ancestors(pid))
        found = (
            [job for job in found if any(each.pid == pid for each in job)]
            or [job for job in found if any(pid in _ancestors(each.pid) for each in job)]
            or [job for job in found if any(each.pid in owners for each in job)]
        )
    return [job for job in found if any(map(_is_alive, job))]


def ask(job: Job, seconds: float) -> Answers | None:
    """Wait at most that long for the answers. None if the job has no process here any more."""
    question, deadline = Question(secrets.randbits(63)), time.monotonic() + seconds
    with contextlib.ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        here, stopped = set(), set()
        for address in job:
            with contextlib.suppress(OSError):
                link, pid = stack.enter_context(_connected(address))
                here.add(address.rank)
                if _stat(pid)[:1] in (["T"], ["t"]):
                    stopped.add(address.rank)
                elif link:
                    link.send(question)
                    selector.register(link.socket, selectors.EVENT_READ, link)
        by_rank: dict[int, Answer] = {}
        processes, heard = None, time.monotonic()
        while selector.get_map() and _awaited(here, by_rank) - stopped:
            if (left := min(deadline, heard + _SILENCE) - time.monotonic()) <= 0:
                break
            for key, _ in selector.select(left):
                while message := key.data.receive():
                    heard = time.monotonic()
                    if isinstance(message, Answer):
                        by_rank[message.status.rank] = message
                    elif isinstance(message, Processes):
                        processes = message
                if key.data.ended:
                    selector.unregister(key.fileobj)
    if not by_rank and not any(map(_is_alive, job)):
        return None
    silent = here.union(*(each.neighbours for each in by_rank.values())) - by_rank.keys()
    return Answers(job, by_rank, processes, sorted(silent), sorted(stopped & silent))


def _awaited(here: Collection[int], by_rank: dict[int, Answer]) -> set[int]:
    asked = set(here).union(*(each.neighbours for each in by_rank.values()))
    return asked.difference(by_rank, *(each.overdue for each in by_rank.values()))


@contextlib.contextmanager
def _connected(address: Address) -> Iterator[tuple[Link | None, int]]:
    """A link and the rank's process. There is no link if the rank has long taken no calls."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(address.name)
        except BlockingIOError:
            found: tuple[Link | None, int] = None, address.pid
        else:
            found = Link(connection), peer_of(connection)
        yield found


def _is_alive(address: Address) -> bool:
    with contextlib.suppress(OSError), _connected(address):
        return True
    return False


def _stat(pid: int) -> list[str]:
    """A process's state, its parent and so on. Empty if it has ended."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(") ")[2].split()
    return []


def _ancestors(pid: int) -> Iterator[int]:
    while fields := _stat(pid):
        yield (pid := int(fields[1]))
