"""The `distributed` marker: used directly, and in a suite of failures that is run from outside."""

import os
import subprocess
import sys
import textwrap
from xml.etree import ElementTree

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.slow


@pytest.mark.distributed(world_size=[1, 2, 3])
@pytest.mark.parametrize("scale", [2, 5])
def test_each_rank_runs_each_parameter(manager, scale, tmp_path):
    size = manager.world_size
    assert f"world_size={size}" in os.environ["PYTEST_CURRENT_TEST"]
    (tmp_path / str(manager.rank)).touch()
    assert manager.all_reduce(scale) == scale * size
    assert len(list(tmp_path.iterdir())) == size


@pytest.fixture
def weights(monkeypatch):
    monkeypatch.setenv("FROM_FIXTURE", "yes")
    return torch.ones(3)


class TestInAClass:
    def setup_method(self):
        self.expected = 6

    @pytest.mark.distributed(world_size=2, config={"seed": 3}, timeout="1m")
    def test_fixtures_and_config_arrive(self, manager, weights):
        assert manager.all_reduce(weights).sum() == self.expected
        assert (os.environ["FROM_FIXTURE"], manager.config.seed) == ("yes", 3)
        with pytest.raises(ValueError, match="avg"):
            raise ValueError("avg")


@pytest.mark.distributed(world_size=2)
@settings(max_examples=20)
@given(numbers=st.lists(st.integers()))
def test_hypothesis_gives_all_ranks_the_same_examples(manager, numbers):
    assert manager.all_gather_object(numbers) == [numbers, numbers]


SUITE = """
    import sys, threading, time, unittest
    import pytest
    from hypothesis import given, strategies as st

    two = pytest.mark.distributed(world_size=2)

    class Local:
        value = 7

    def test_plain():
        assert "torch" not in sys.modules

    @two
    @pytest.mark.parametrize("thing", [Local()], ids=["local"])
    def test_assertion(manager, thing):
        assert isinstance(thing, Local)
        print("said by", manager.rank)
        assert manager.rank * thing.value == 0
        manager.barrier()

    @two
    def test_fixture_class(manager, shared):
        shared.check(manager.rank + 40)

    @two
    def test_skip(manager):
        if manager.rank == 1:
            pytest.skip("not today")
        manager.barrier()

    @two
    def test_skip_hides_nothing(manager):
        if manager.rank == 0:
            pytest.skip("not today")
        time.sleep(0.2)
        assert "real" == "failure"

    @two
    def test_xfail(manager):
        pytest.xfail("known")

    @two
    @pytest.mark.xfail(raises=KeyError, strict=True)
    def test_xfail_marker(manager):
        raise KeyError

    @two
    def test_did_not_raise(manager):
        with pytest.raises(KeyError):
            pass

    @two
    def test_exit():
        sys.exit(0)

    @two
    @pytest.mark.filterwarnings("error:beware")
    def test_warning(manager):
        __import__("warnings").warn("beware")

    @two
    @given(n=st.integers(0, 1000))
    def test_example(manager, n):
        assert manager.rank == 0 or n < 5
        manager.barrier()

    @pytest.mark.distributed(world_size=2, timeout=3)
    def test_deadline(manager):
        time.sleep(600 * manager.rank)

    @pytest.fixture
    def lock():
        return threading.Lock()

    @two
    def test_unpicklable(manager, lock): pass

    def test_unmarked(manager): pass

    @pytest.mark.distributed(worldsize=2)
    def test_misspelt(manager): pass

    @pytest.mark.distributed(world_size=0)
    def test_no_ranks(manager): pass

    @two
    class TestOld(unittest.TestCase):
        def test_unittest(self): pass
"""

CONFTEST = """
    import pytest

    class Shared:
        def check(self, number):
            assert number == 40

    @pytest.fixture
    def shared():
        return Shared()
"""


def run_suite(directory, *options):
    """Return each test's verdict and the text that goes with it."""
    (directory / "checks").mkdir()
    (directory / "checks" / "test_suite.py").write_text(textwrap.dedent(SUITE))
    (directory / "checks" / "conftest.py").write_text(textwrap.dedent(CONFTEST))
    command = [sys.executable, "-m", "pytest", "--strict-markers", "--junitxml=report.xml"]
    command += ["-o", "junit_logging=all", f"--basetemp={directory / 'temp'}", *options]
    subprocess.run(command, cwd=directory, capture_output=True, timeout=170)
    return {
        case.get("name"): (
            next((child.tag for child in case if not child.tag.startswith("system")), "passed"),
            ElementTree.tostring(case, "unicode"),
        )
        for case in ElementTree.parse(directory / "report.xml").iter("testcase")
    }


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    return run_suite(tmp_path_factory.mktemp("suite"), "--import-mode=prepend")


EXPECTED = {
    "test_plain": ["passed"],
    "test_assertion[local]": ["failure", "rank 1 raised", "assert (1 * 7) == 0", "said by 1"],
    "test_fixture_class": ["failure", "assert 41 == 40"],
    "test_skip": ["skipped", "not today"],
    "test_skip_hides_nothing": ["failure", "'real' == 'failure'"],
    "test_xfail": ["skipped", "pytest.xfail", "known"],
    "test_xfail_marker": ["skipped", "pytest.xfail"],
    "test_did_not_raise": ["failure", "DID NOT RAISE"],
    "test_exit": ["failure", "SystemExit"],
    "test_warning": ["failure", "UserWarning: beware"],
    "test_example": ["failure", "rank 1 raised AssertionError", "Falsifying example on rank 1: n="],
    "test_deadline": ["failure", "rank 1 did not finish in 3 s", "in test_deadline"],
    "test_unpicklable": ["failure", "argument `lock` cannot be pickled"],
    "test_unmarked": ["failure", "marked @pytest.mark.distributed"],
    "test_misspelt": ["failure", "not distributed(worldsize=2)"],
    "test_no_ranks": ["failure", "world_size must be"],
    "test_unittest": ["error", "unittest.TestCase"],
}


def check(results, name):
    verdict, *parts = EXPECTED[name]
    assert results[name][0] == verdict, results[name][1]
    for part in parts:
        assert part in results[name][1]


@pytest.mark.parametrize("name", EXPECTED)
def test_verdict(suite, name):
    check(suite, name)


def test_modules_that_only_pytest_can_import(tmp_path):
    results = run_suite(tmp_path, "--import-mode=importlib", "-k", "assertion or fixture_class")
    check(results, "test_assertion[local]")
    check(results, "test_fixture_class")
