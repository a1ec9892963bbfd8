"""The fault matrix on NCCL, where a call returns at once and the rank waits somewhere later."""

import pytest

from tests.devices import GPU, SIM, parameters
from tests.watchdog.faults import Case, assert_all_name_the_victim, concurrently, run_case, selected

FAULTS = ("raise", "exit", "leave", "kill", "freeze", "absent")
PLACES = ("collective", "subgroup", "ddp", "fsdp")
ENDINGS = ("item", "barrier", "shutdown")

# Every fault meets every place and every ending, and every place meets every ending.
CASES = [
    Case(fault, place, victim=2 * ((f + p) % 2), then=ENDINGS[(f + p) % 3])
    for f, fault in enumerate(FAULTS)
    for p, place in enumerate(PLACES)
]
CASES += [
    Case("kill", "fresh_subgroup", 1, then="item"),
    Case("raise", "ddp", 0, adopted=True, then="item"),
    Case("absent", "ddp", 1, adopted=True, then="item"),
    Case("kill", "ddp", 3, nproc=4, hosts=2, then="item"),
    Case("raise", "fsdp", 5, nproc=8, hosts=2, then="shutdown"),
]


@pytest.fixture(scope="module", params=parameters(SIM, GPU))
def jobs(request, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    cases = selected(request)
    return concurrently(lambda case: run_case(ranks, case, folder, request.param), cases)


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rank_names_the_victim_and_ends(jobs, case):
    assert_all_name_the_victim(jobs[case].result(), case)
