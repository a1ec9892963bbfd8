import pytest

from tests import chaos

pytestmark = pytest.mark.slow


def test_a_short_chaos_run_finds_nothing(ranks):
    counts = chaos.run(ranks, range(5, 35), at_once=8)
    assert all(counts[fault] for fault in chaos.FAULTS), "these seeds no longer try every fault"
    assert {problem: counts[problem] for problem in chaos.PROBLEMS if counts[problem]} == {}
