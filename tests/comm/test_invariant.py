import pytest

from tests import invariant

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("jobs", "match", "sample"),
    [
        pytest.param(("shared", "gloo"), "", 300, id="any"),
        # These make several exchanges, with local work between them.
        pytest.param(("shared",), "wrap_fsdp", 40, id="fsdp"),
        pytest.param(("gloo",), "backward of max", 40, id="backward"),
        pytest.param(("sim",), "", 30, id="sim", marks=pytest.mark.simulator),
    ],
)
def test_an_exception_on_one_rank_reaches_all_or_fails_the_job(ranks, jobs, match, sample):
    counts = invariant.run(ranks, seed=0, sample=sample, jobs=jobs, match=match)
    assert counts.keys() <= set(invariant.GOOD), counts
    assert counts["all raised"] and counts["job failed"]
    assert counts["not reached"] < sample / 10
