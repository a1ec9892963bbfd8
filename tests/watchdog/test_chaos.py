import pytest

from tests import chaos

pytestmark = pytest.mark.slow


def test_a_short_chaos_run_finds_nothing(ranks):
    plans = [chaos.make_plan(seed) for seed in range(200)]
    by_fault = [[plan.seed for plan in plans if plan.fault == fault] for fault in chaos.FAULTS]
    counts = chaos.run(ranks, [seed for seeds in by_fault for seed in seeds[:2]], at_once=8)
    assert all(counts[fault] == 2 for fault in chaos.FAULTS)
    assert counts["answers"] > 100
    assert {problem: counts[problem] for problem in chaos.PROBLEMS if counts[problem]} == {}
