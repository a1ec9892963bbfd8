"""The fault matrix: each fault, on rank 0 and on another, wherever the others wait."""

import pytest

from tests.watchdog.faults import Case, assert_all_name_the_victim, concurrently, run_case, selected

pytestmark = pytest.mark.slow

FAULTS = ("raise", "exit", "leave", "kill", "freeze", "absent")
PLACES = ("collective", "subgroup", "ddp", "fsdp")

# Every fault meets every place, and each of those meets both victims and both transports.
CASES = [
    Case(fault, place, victim=2 * ((f + p) % 2), transport=("torch", "shared")[(f // 2 + p) % 2])
    for f, fault in enumerate(FAULTS)
    for p, place in enumerate(PLACES)
]
CASES += [
    *(Case(fault, "ddp", 1, "torch") for fault in ("leave", "kill")),
    *(Case(fault, "ddp", 1, "shared") for fault in ("raise", "absent")),
    *(Case(fault, "main_first", 0, "shared") for fault in ("raise", "kill", "leave")),
    *(Case(fault, "main_first", 0, "torch") for fault in ("exit", "freeze")),
    Case("raise", "main_first", 1),
    Case("hard_exit", "collective", 1),
    Case("kill", "fresh_subgroup", 1, "torch"),
    Case("absent", "fresh_subgroup", 0),
    Case("raise", "ddp", 0, "torch", adopted=True),
    Case("freeze", "ddp", 1, "torch", adopted=True),
    Case("absent", "ddp", 1, "torch", adopted=True),
    Case("kill", "collective", 0, adopted=True),
    # Torch's recorder sees none of these waits.
    *(
        Case(fault, "ddp", 1, "torch", True, recorder=False)
        for fault in ("leave", "freeze", "absent")
    ),
    Case("leave", "recv", 1),
    Case("freeze", "recv", 1, adopted=True),
    Case("kill", "new_group", 1, nproc=2),  # A third could be left dialling, and have to exit.
    # Ranks 9 and 10 hear of the others through rank 1.
    Case("raise", "collective", 10, "torch", nproc=11),
    Case("kill", "collective", 1, nproc=11),
]


@pytest.fixture(scope="module")
def jobs(request, ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("faults")
    return concurrently(lambda case: run_case(ranks, case, folder), selected(request))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_every_rank_names_the_victim_and_ends(jobs, case):
    outcomes = jobs[case].result()
    assert_all_name_the_victim(outcomes, case)
    if case.place in ("ddp", "fsdp") and case.transport == "torch":
        for outcome in outcomes[: case.victim] + outcomes[case.victim + 1 :]:
            cause = outcome.traceback.rpartition("direct cause")[0]
            assert "\nRuntimeError: " in cause, outcome.traceback
